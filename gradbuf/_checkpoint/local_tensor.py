"""What one rank holds of a tensor in a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from gradbuf._buffers.shard import Shard


@dataclass(frozen=True)
class LocalTensor:
    tensor: torch.Tensor
    shard: Shard | None = None

    @property
    def shape(self) -> torch.Size:
        """Of the whole."""
        return self.tensor.shape if self.shard is None else torch.Size(self.shard.shape)

    def boxes(self) -> dict[torch.Size, torch.Tensor]:
        """Views of the values, by their corners in the whole."""
        if self.shard is None or 0 in self.shape:
            return {torch.Size([0] * len(self.shape)): self.tensor.reshape(self.shape)}
        return {torch.Size(corner): box for corner, box in self.shard.boxes(self.tensor)}

"""Writes and reads parts of tensors, and bytes, with torch.distributed.checkpoint."""

import io
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata, planner, planner_helpers

from gradbuf._buffers import LocalTensor

_Items = dict[str, LocalTensor | bytes]
# The default planners would take the items for nested state.
_FLAT = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


def _chunk(corner: torch.Size, box: torch.Tensor) -> metadata.ChunkStorageMetadata:
    return metadata.ChunkStorageMetadata(corner, box.shape)


class _SavePlanner(dcp.DefaultSavePlanner):
    """Boxes that several ranks hold are written by one of them."""

    def __init__(self, items: _Items) -> None:
        super().__init__(**_FLAT)
        self._items = items
        self._boxes = {k: item.boxes() for k, item in items.items() if not isinstance(item, bytes)}

    def create_local_plan(self) -> planner.SavePlan:
        writes, kinds = [], planner.WriteItemType
        for key, item in self._items.items():
            if isinstance(item, bytes):
                index = metadata.MetadataIndex(key)
                writes.append(planner.WriteItem(index, kinds.BYTE_IO))
                continue
            properties = metadata.TensorProperties(dtype=item.tensor.dtype)
            for corner, box in self._boxes[key].items():
                data = planner.TensorWriteData(_chunk(corner, box), properties, item.shape)
                index = metadata.MetadataIndex(key, corner)
                writes.append(planner.WriteItem(index, kinds.SHARD, tensor_data=data))
        self.plan = planner.SavePlan(writes)
        return self.plan

    def resolve_data(self, write_item: planner.WriteItem) -> torch.Tensor | io.BytesIO:
        item = self._items[write_item.index.fqn]
        if isinstance(item, bytes):
            return io.BytesIO(item)
        assert write_item.index.offset is not None
        return self._boxes[write_item.index.fqn][write_item.index.offset]


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, tensors: dict[str, LocalTensor]) -> None:
        super().__init__(**_FLAT)
        self._boxes = {key: local.boxes() for key, local in tensors.items()}
        self.bytes = b""

    def lookup_tensor(self, index: metadata.MetadataIndex) -> torch.Tensor:
        assert index.offset is not None
        return self._boxes[index.fqn][index.offset]

    def load_bytes(self, read_item: planner.ReadItem, value: io.BytesIO) -> None:
        self.bytes = value.read()


def write(data: Path, items: _Items, group: dist.ProcessGroup | None) -> None:
    alone, plan = group is None or group.size() == 1, _SavePlanner(items)
    # Copying ahead waits for the current device only, and pins the memory for good.
    writer = dcp.FileSystemWriter(data, per_thread_copy_ahead=0)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.save({}, storage_writer=writer, planner=plan, process_group=group, no_dist=alone)
    except dcp.CheckpointException as error:
        # It is no Exception, so callers' handlers would miss it.
        rank, (cause, _) = min(error.failures.items())
        if not isinstance(cause, Exception):
            raise cause from None
        raise RuntimeError(f"rank {rank} could not write its part: {cause!r}") from None


class Reader:
    """Not collective."""

    def __init__(self, data: Path) -> None:
        self._files = dcp.FileSystemReader(data)
        self._metadata = self._files.read_metadata()
        self._files.set_up_storage_reader(self._metadata, is_coordinator=True)

    def _stored(self, key: str) -> Any:
        return self._metadata.state_dict_metadata[key]

    def describe(self, key: str) -> tuple[torch.Size, torch.dtype]:
        return self._stored(key).size, self._stored(key).properties.dtype

    def _run(self, reads: list[planner.ReadItem], destination: _LoadPlanner) -> None:
        self._files.read_data(planner.LoadPlan(reads), destination).wait()

    def is_bytes(self, key: str) -> bool:
        return isinstance(self._stored(key), metadata.BytesStorageMetadata)

    def read_if_in_one_piece(self, key: str) -> bytes | None:
        """What torch.save() made of the tensor."""
        stored = self._stored(key)
        if [chunk.sizes for chunk in stored.chunks] == [stored.size]:
            return self.read_bytes(key, stored.chunks[0].offsets)
        return None

    def read_bytes(self, key: str, corner: torch.Size | None = None) -> bytes:
        destination = _LoadPlanner({})
        index, nowhere = metadata.MetadataIndex(key, corner), torch.Size([0])
        kind = planner.LoadItemType.BYTE_IO
        self._run([planner.ReadItem(kind, index, nowhere, index, nowhere, nowhere)], destination)
        return destination.bytes

    def fill(self, tensors: dict[str, LocalTensor]) -> None:
        reads = []
        for key, local in tensors.items():
            chunks = [_chunk(corner, box) for corner, box in local.boxes().items() if box.numel()]
            found = planner_helpers.create_read_items_for_chunk_list(key, self._stored(key), chunks)
            if sum(read.lengths.numel() for read in found) != local.tensor.numel():
                raise RuntimeError(f"the checkpoint has only part of '{key}'")
            reads += found
        self._run(reads, _LoadPlanner(tensors))

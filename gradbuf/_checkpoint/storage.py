"""Writes and reads parts of tensors, and bytes, with torch.distributed.checkpoint."""

import io
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata, planner, planner_helpers
from torch.distributed.checkpoint.storage import WriteResult

from gradbuf._buffers import LocalTensor, Region, Shard
from gradbuf._checkpoint import host_copies
from gradbuf._torch import dtensors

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
        self._bytes = {key: item for key, item in items.items() if isinstance(item, bytes)}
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

    def stage(self, plan: planner.SavePlan) -> None:
        """Replaces the plan's boxes with copies on the host, and forgets all others."""
        own: list[Any] = [write.index for write in plan.items if write.index.fqn in self._boxes]
        copies = host_copies.stage([self._boxes[index.fqn][index.offset] for index in own])
        self._items, self._boxes = {}, {}
        for index, copy in zip(own, copies, strict=True):
            self._boxes.setdefault(index.fqn, {})[index.offset] = copy

    def release(self) -> None:
        self._items, self._bytes, self._boxes = {}, {}, {}

    def resolve_data(self, write_item: planner.WriteItem) -> torch.Tensor | io.BytesIO:
        if (key := write_item.index.fqn) in self._bytes:
            return io.BytesIO(self._bytes[key])
        assert write_item.index.offset is not None
        return self._boxes[key][write_item.index.offset]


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


class Writer:
    """The steps of torch's save(), in order, without the collectives between them.

    A rank thus learns its share before it stages, and copies no replica that another will write.
    """

    def __init__(self, data: Path, items: _Items, rank: int) -> None:
        self._rank = rank
        self._planner = _SavePlanner(items)
        self._planner.set_up_planner({}, is_coordinator=rank == 0)
        # Copying ahead waits for the current device only, and pins the memory for good.
        self._files = dcp.FileSystemWriter(data, per_thread_copy_ahead=0)
        self._files.set_up_storage_writer(rank == 0)

    def offer(self) -> planner.SavePlan:
        """All that this rank could write."""
        return self._files.prepare_local_plan(self._planner.create_local_plan())

    def divide(self, offers: list[planner.SavePlan]) -> list[planner.SavePlan]:
        """On rank 0. Returns each rank's share."""
        shares, self._metadata = self._planner.create_global_plan(offers)
        return self._files.prepare_global_plan(shares)

    def accept(self, share: planner.SavePlan, staged: bool) -> None:
        self._share = self._planner.finish_plan(share)
        if staged:
            self._planner.stage(self._share)

    def write(self) -> list[WriteResult]:
        try:
            return self._files.write_data(self._share, self._planner).wait()
        except Exception as error:
            raise RuntimeError(f"rank {self._rank} could not write its part: {error!r}") from error
        finally:
            self._planner.release()

    def write_metadata(self, written: list[list[WriteResult]]) -> None:
        """On rank 0."""
        self._files.finish(self._metadata, written)


class Reader:
    """Not collective."""

    def __init__(self, data: Path) -> None:
        self._data = data
        self._readable: set[str] = set()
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

    def _reads(self, key: str, local: LocalTensor) -> list[planner.ReadItem]:
        chunks = [_chunk(corner, box) for corner, box in local.boxes().items() if box.numel()]
        found = planner_helpers.create_read_items_for_chunk_list(key, self._stored(key), chunks)
        if sum(read.lengths.numel() for read in found) != local.tensor.numel():
            raise RuntimeError(f"the checkpoint has only part of '{key}'")
        return found

    def fill(self, tensors: dict[str, LocalTensor]) -> None:
        reads = [read for key, local in tensors.items() for read in self._reads(key, local)]
        self._run(reads, _LoadPlanner(tensors))

    def _room_for(self, key: str, like: torch.Tensor | None, wanted: Shard | None) -> LocalTensor:
        shape, dtype = self.describe(key)
        if like is not None and wanted is None:
            # torch's fused optimizers pair a parameter's elements with its state's by memory.
            tensor = torch.empty_like(dtensors.local_of(like), dtype=dtype, device="cpu")
        else:
            shape = shape if wanted is None else torch.Size([wanted.numel])
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        return LocalTensor(tensor, wanted, None if like is None else Region.of(f"'{key}'", like))

    def read(
        self, key: str, like: torch.Tensor | None = None, wanted: Shard | None = None
    ) -> torch.Tensor:
        """Into host memory: this rank's part of `like`, or the `wanted` shard of that."""
        local = self._room_for(key, like, wanted)
        self.fill({key: local})
        return local.tensor

    def check(
        self, key: str, like: torch.Tensor | None = None, wanted: Shard | None = None
    ) -> None:
        """Raises if read() would lack a piece, or could not open its file from this node."""
        for read in self._reads(key, self._room_for(key, like, wanted)):
            name = self._metadata.storage_data[read.storage_index].relative_path
            if name not in self._readable:
                (self._data / name).open("rb").close()
                self._readable.add(name)

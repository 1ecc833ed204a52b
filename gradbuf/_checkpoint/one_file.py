"""Writes a sharded optimizer's whole state into a file of torch.save()'s, a piece at a time.

Frameworks and their users copy, link, upload and torch.load() such a file, so it cannot become a
folder of shards. The object that is saved has a blank in place of each scattered tensor. The file
is first written with gaps for those, and the ranks then pass their elements to the writer.
"""

import contextlib
import mmap
import os
import secrets
import struct
import warnings
import zipfile
import zlib
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from gradbuf import _devices
from gradbuf._comm import Rendezvous
from gradbuf._torch import archives
from gradbuf.optim._outline import ScatteredTensor

PIECE_BYTES = 1 << 22

# Of the zip format: the sizes of a record's two headers without their variable fields, and where
# each has the lengths of those fields, and the CRC-32.
_LOCAL_SIZE, _LOCAL_LENGTHS, _LOCAL_CRC = 30, 26, 14
_CENTRAL_SIZE, _CENTRAL_LENGTHS, _CENTRAL_CRC = 46, 28, 16
# If a record has this flag, its CRC-32 follows its data and a signature, and is not in the header.
_CRC_FOLLOWS, _SIGNATURE_SIZE = 0x8, 4


def blank_like(outline: torch.Tensor) -> torch.Tensor:
    """For a dense tensor that is not empty. It takes addresses, and no memory."""
    pages = mmap.mmap(-1, outline.nbytes, mmap.MAP_PRIVATE, mmap.PROT_READ)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        flat = torch.frombuffer(pages, dtype=outline.dtype)
    return flat.as_strided(outline.shape, outline.stride())


class _Draft:
    """The file, under a hidden name until it is whole."""

    def __init__(self, path: Path) -> None:
        self._target = path
        # Writers on several nodes may share a folder.
        rank = dist.get_rank() if dist.is_initialized() else 0
        # Frameworks find checkpoints by parts of their names, so this has none of the target's.
        stem = f".gradbuf-draft-{zlib.crc32(os.fsencode(path.name)):08x}-{rank}-"
        path.parent.mkdir(parents=True, exist_ok=True)
        for left_by_a_kill in path.parent.glob(stem + "[0-9a-f]" * 16):
            left_by_a_kill.unlink(missing_ok=True)
        self._path = path.with_name(stem + secrets.token_hex(8))
        self._file = self._path.open("x+b")
        # By the address of its blank: where a gap starts, and where its CRC-32 belongs.
        self.gaps: dict[int, tuple[int, list[int]]] = {}
        self._crc = 0

    def _lengths(self, offset: int, count: int) -> int:
        self._file.seek(offset)
        return sum(struct.unpack(f"<{count}H", self._file.read(2 * count)))

    def begin(self, value: object, blanks: Container[int]) -> None:
        addresses = {n: a for a, n in archives.save_with_gaps(value, self._file, blanks).items()}
        with zipfile.ZipFile(self._file) as archive:
            records, central = archive.infolist(), archive.start_dir
        for record in records:
            if (address := addresses.get(record.filename.partition("/")[2])) is not None:
                local = record.header_offset
                start = local + _LOCAL_SIZE + self._lengths(local + _LOCAL_LENGTHS, 2)
                follows = record.flag_bits & _CRC_FOLLOWS
                crc = start + record.file_size + _SIGNATURE_SIZE if follows else local + _LOCAL_CRC
                self.gaps[address] = start, [crc, central + _CENTRAL_CRC]
            central += _CENTRAL_SIZE + self._lengths(central + _CENTRAL_LENGTHS, 3)
        # A gap that nobody fills would load as zeros.
        assert len(self.gaps) == len(addresses)

    def fill(self, blank: torch.Tensor, offset: int, piece: torch.Tensor) -> None:
        """Each blank's pieces come in order."""
        if blank.data_ptr() not in self.gaps:
            return
        start, crcs = self.gaps[blank.data_ptr()]
        data = piece.cpu().numpy().data
        self._crc = zlib.crc32(data, self._crc if offset else 0)
        self._file.seek(start + offset)
        self._file.write(data)
        for place in crcs if offset + len(data) == blank.nbytes else ():
            self._file.seek(place)
            self._file.write(struct.pack("<I", self._crc))

    def finish(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()

    def commit(self) -> None:
        os.replace(self._path, self._target)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):
            self._path.unlink()


def _pass_on(tensors: Sequence[ScatteredTensor], draft: _Draft | None) -> OSError | None:
    """Collective. If a writer fails, all ranks stop, and that one returns its error."""
    error = None
    for tensor in tensors:
        blank, engine = tensor.blank, tensor.engine
        device, step = engine.inventory.device, PIECE_BYTES // blank.itemsize
        with _devices.made_current(device):
            room = min(PIECE_BYTES, blank.nbytes) + 1
            buffer = torch.empty(room, dtype=torch.uint8, device=device)
            for first in range(0, blank.numel(), step):
                size = min(step, blank.numel() - first) * blank.itemsize
                message = buffer[: size + 1].zero_()
                tensor.put_own(first, message[:size].view(blank.dtype))
                message[size:].fill_(error is not None)
                # Adding zeros to the bits changes none of them. Reading the last byte also keeps
                # a rank from queueing collectives, which time out, far ahead of the disk.
                if engine.comm.sum(message)[size].item():
                    return error
                try:
                    if draft is not None and error is None:
                        draft.fill(blank, first * blank.itemsize, message[:size])
                except OSError as failure:
                    error = failure
    return error


@contextlib.contextmanager
def writing(
    value: object,
    path: Path | None,
    states: Sequence[Sequence[ScatteredTensor]],
    rendezvous: Rendezvous,
) -> Iterator[None]:
    """Collective. The file is written before the block, and replaces `path` after it.

    `path` is None on the ranks that write nothing. `states` has the tensors of each optimizer whose
    blanks `value` may hold. If any rank fails, all raise, and the earlier file stays.
    """
    draft = None
    try:
        with rendezvous.raising_together():
            if path is not None:
                draft = _Draft(path)
                draft.begin(value, {tensor.blank.data_ptr() for own in states for tensor in own})
        wanted: list[ScatteredTensor] = []
        for own in states:
            saved = draft is not None and any(t.blank.data_ptr() in draft.gaps for t in own)
            wanted += own if rendezvous.first_problem("saved" if saved else None) else ()
        error = _pass_on(wanted, draft)
        with rendezvous.raising_together():
            if error is not None:
                raise error
            if draft is not None:
                draft.finish()
        with rendezvous.raising_together():
            yield
        with rendezvous.raising_together():
            if draft is not None:
                draft.commit()
    finally:
        if draft is not None:
            draft.discard()

"""torch.save()'s file, with room left in it for storages that are written later."""

import pickle
from collections.abc import Container
from typing import IO, Any

from torch import serialization


class _WriterWithGaps:
    """If torch wrote storages in another way, this must fail, and not let it read the gaps'."""

    def __init__(self, writer: Any, addresses: Container[int]) -> None:
        self._writer = writer
        self._addresses = addresses
        self.gaps: dict[int, str] = {}

    def write_record(self, name: str, data: Any, size: int) -> None:
        if not isinstance(data, (str, bytes)) and data.data_ptr() in self._addresses:
            self.gaps[data.data_ptr()] = name
            self._writer.write_record_metadata(name, size)
        else:
            self._writer.write_record(name, data, size)


def save_with_gaps(value: object, stream: IO[bytes], addresses: Container[int]) -> dict[int, str]:
    """Reads none of the CPU storages at `addresses`. Returns the records of those that it met.

    torch's own skip_data() would leave every storage out, and not say which record is whose.
    """
    with serialization._open_zipfile_writer(stream) as archive:
        writer = _WriterWithGaps(archive, addresses)
        serialization._save(value, writer, pickle, serialization.DEFAULT_PROTOCOL, False)
    return writer.gaps

"""One save, in two halves.

The first is collective, and settles what each rank writes. The second writes and commits. It uses
no communicator and, after staging, no device, so it can run in a thread beside training.
"""

import contextlib
import pickle
from collections.abc import Iterator
from pathlib import Path

from gradbuf._checkpoint import folder, series, storage
from gradbuf._checkpoint.contents import Contents
from gradbuf._checkpoint.group import AgreedError, CheckpointGroup


class Save:
    def __init__(
        self, group: CheckpointGroup, root: Path, made: list[Path], keep: int | None
    ) -> None:
        """Collective. `made` has the folders that did not exist before."""
        self._group, self._root, self._made, self._keep = group, root, made, keep
        self._data = root / group.gather(folder.new_data_name())[0]

    @contextlib.contextmanager
    def _abandoned_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # After any other error, rank 0 may still be about to commit this data.
            if self._group.rank == 0 or isinstance(error, AgreedError):
                folder.abandon(self._data, self._made)
            raise

    def prepare(self, mine: Contents, staged: bool) -> None:
        """Collective. If `staged`, it copies this rank's part, and keeps no live tensor."""
        group = self._group
        with self._abandoned_on_error():
            checksums = group.gather(mine.checksums)
            with group.together():
                self._data.mkdir(parents=True, exist_ok=True)
                if group.rank == 0:
                    series.write_note(self._data, group.members[0], self._keep is not None)
                self._writer = storage.Writer(self._data, mine.items(checksums), group.rank)
                offer = self._writer.offer()
            offers = group.gather_on_first(offer)
            with group.together():
                shares = None if offers is None else self._writer.divide(offers)
            share = group.scatter(shares)
            # A rendezvous is numbered, and may give its number back, up to its first question. So
            # that comes here, in the order of the program's other calls.
            self._rendezvous = group.meet(own_connection=staged)
            with group.together(self._rendezvous):
                self._writer.accept(share, staged)

    def finish(self) -> None:
        """All ranks call it, from any thread."""
        group = self._group
        with self._abandoned_on_error():
            with group.together(self._rendezvous):
                written = self._writer.write()
                files = folder.describe_files(self._data, group.rank)
                report = pickle.dumps((group.coordinates, files, written))
                folder.report_of(self._data, group.rank).write_bytes(report)
            with group.together(self._rendezvous):
                if group.rank == 0:
                    self._commit()

    def _commit(self) -> None:
        group, data = self._group, self._data
        reports = (pickle.loads(folder.take_report(data, rank)) for rank in range(group.world))
        ranks, described, written = zip(*reports, strict=True)
        self._writer.write_metadata(list(written))
        files = {name: file for own in described for name, file in own.items()}
        files |= folder.describe_common_files(data)
        folder.commit(self._root, folder.Manifest(data.name, group.sizes, list(ranks), files))
        if self._keep is not None:
            series.prune(self._root, group.members[0], self._keep)

"""The upserts and deletes since a save was opened, which bring a restarted shard up to date."""

import array
import os
import pickle
import tempfile
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from numpy.typing import NDArray

from tierstore._base.files import explained
from tierstore._shards.bags import Ints


class Change(NamedTuple):
    """One shard's share of an upsert or, without `rows`, of a delete."""

    table: str
    keys: Ints
    rows: NDArray[Any] | None


class Journal:
    """Each shard's changes, numbered from 0. One thread at a time may add to it.

    They lie in a file without a name, which only this process writes, so they take no memory and
    leave nothing behind.
    """

    def __init__(self, parts: int) -> None:
        self._file: BinaryIO | None = None
        self._spans = [array.array("q") for _ in range(parts)]  # start, stop, start, ...

    def count(self, part: int) -> int:
        """Return how many changes a shard must have made."""
        return len(self._spans[part]) // 2

    def write(self, changes: Mapping[int, Change]) -> dict[int, tuple[int, int]]:
        """Store changes, and return for each what `commit` needs. Until then it does not count."""
        spans = {}
        with explained(f"cannot keep the change in {tempfile.gettempdir()}, so it was not made"):
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            for part, change in changes.items():
                start = self._file.tell()
                pickle.dump(change, self._file, pickle.HIGHEST_PROTOCOL)
                spans[part] = start, self._file.tell()
            self._file.flush()
        return spans

    def commit(self, part: int, span: tuple[int, int]) -> None:
        """Make a written change the shard's next."""
        self._spans[part].extend(span)

    def read(self, part: int, first: int, most_bytes: int) -> list[Change]:
        """Return a shard's changes from number `first`, until they pass `most_bytes`."""
        changes = []
        for number in range(first, self.count(part)):
            assert self._file is not None
            start, stop = self._spans[part][2 * number : 2 * number + 2]
            content = bytearray()
            while (position := start + len(content)) < stop:  # one read gives 2 GiB at most
                content += os.pread(self._file.fileno(), stop - position, position)
            changes.append(pickle.loads(content))
            if (most_bytes := most_bytes - len(content)) <= 0:
                break
        return changes

    def close(self) -> None:
        """Give the disk space back."""
        if self._file is not None:
            self._file.close()

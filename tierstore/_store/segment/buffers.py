"""The buffers in each slot, in which lookups count themselves and note sampled pages."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.raw import address_of
from tierstore._kernels.records import BUFFER, TALLY
from tierstore._kernels.sampling import BUFFER_PAGES
from tierstore._memory.slots import Slots
from tierstore._store.segment.manifest import Manifest

# Keeps two buffers' counters off each other's cache lines.
_GAP_TALLIES = 8


class Buffer(NamedTuple):
    """One buffer of any process."""

    record: Any
    address: int
    pages: NDArray[np.int64]


class Buffers:
    """Those of all slots. Counts stay in a slot when its process goes, so no total ever falls."""

    def __init__(self, slots: Slots, manifest: Manifest) -> None:
        self._slots, self._tables = slots, len(manifest.tables)
        self._dtype = _payload_dtype(manifest)
        own = self._payload(slots.own)
        self.own: NDArray[Any] = own["records"]
        """This process's ``BUFFER`` records."""
        # A process that was killed may have left a buffer locked.
        self.own["lock"] = 0
        self.own["rate"] = 1.0 if manifest.sample_rate is None else manifest.sample_rate
        for index, record in enumerate(self.own):
            address = address_of(self.own[index:])
            pages = own["pages"][index]
            record["pages"] = address_of(pages) - address if len(pages) else 0
            record["totals"] = address_of(own["totals"][index]) - address

    @staticmethod
    def payload_bytes(manifest: Manifest) -> int:
        """Return the room that one slot needs."""
        return _payload_dtype(manifest).itemsize

    @property
    def size_bytes(self) -> int:
        """The most that the buffers of all processes take."""
        return len(self._slots.used()) * self._dtype.itemsize

    def __iter__(self) -> Iterator[Buffer]:
        for slot in self._slots.used():
            # Of the bytes: NumPy drops a Ctrl-C that comes while it describes an array of records.
            payload, first = self._payload(slot), address_of(self._slots.payload(slot))
            for index, pages in enumerate(payload["pages"]):
                yield Buffer(payload["records"][index], first + index * BUFFER.itemsize, pages)

    def unlock_those_of_the_dead(self) -> None:
        """Free the buffers that processes were writing to when they were killed."""
        for slot in self._slots.used():
            records = self._payload(slot)["records"]
            if records["lock"].any() and not self._slots.is_held(slot):
                records["lock"] = 0

    def new_lookups(self) -> int:
        """Return the ids that were read since the buffers were last drained."""
        payloads = map(self._payload, self._slots.used())
        return sum(int(payload["records"]["lookups"].sum()) for payload in payloads)

    def totals(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return each table's lookups and skipped ids in this generation, holding nobody up."""
        read, skipped = np.zeros((2, self._tables), np.int64)
        for payload in map(self._payload, self._slots.used()):
            read += payload["totals"]["read"][:, : self._tables].sum(axis=0)
            skipped += payload["totals"]["skipped"][:, : self._tables].sum(axis=0)
        return read, skipped

    def _payload(self, slot: int) -> Any:
        return self._slots.payload(slot)[: self._dtype.itemsize].view(self._dtype)[0]


def has_pages(manifest: Manifest) -> bool:
    """Return whether sampled pages go to the buffers. A private store at a fixed rate keeps all."""
    return manifest.sample_rate is None or (manifest.is_shared and manifest.sample_rate > 0)


def _payload_dtype(manifest: Manifest) -> np.dtype[Any]:
    count = manifest.buffer_count
    return np.dtype(
        [
            ("records", BUFFER, (count,)),
            ("totals", TALLY, (count, len(manifest.tables) + _GAP_TALLIES)),
            ("pages", np.int64, (count, BUFFER_PAGES * has_pages(manifest))),
        ]
    )

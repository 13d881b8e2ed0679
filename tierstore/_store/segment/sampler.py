"""The buffers in which lookups count themselves and note pages, and an epoch's counts of those."""

import collections
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.raw import address_of
from tierstore._engine.counts import PageCounts, count_pages, merge_counts
from tierstore._kernels.records import BUFFER, TALLY
from tierstore._kernels.sampling import BUFFER_PAGES, drain_buffer
from tierstore._memory.slots import Slots
from tierstore._store.segment.manifest import Manifest

# Keeps two buffers' counters off each other's cache lines.
_GAP_TALLIES = 8
# An epoch on this many ids takes about 50 ms. With half as many, DRAM served 1.3 points less of
# drifting traffic on 4M pages. A thread can fill two buffers, so traffic may vary a little.
SAMPLED_IDS = 7 * BUFFER_PAGES // 4
_FOLD_BYTES = 16 << 20
_PEEKED_IDS = 1 << 15  # at a time, which bounds the memory that stats take
_BYTES_A_CALL = 128
_NO_PAGES = np.zeros(0, np.int64)


def _has_pages(manifest: Manifest) -> bool:
    """Return whether sampled pages go to the buffers. A private store at a fixed rate keeps all."""
    return manifest.sample_rate is None or (manifest.is_shared and manifest.sample_rate > 0)


def payload_dtype(manifest: Manifest) -> np.dtype[Any]:
    """Return the layout of one slot's buffers."""
    count = manifest.buffer_count
    return np.dtype(
        [
            ("records", BUFFER, (count,)),
            ("totals", TALLY, (count, len(manifest.tables) + _GAP_TALLIES)),
            ("pages", np.int64, (count, BUFFER_PAGES * _has_pages(manifest))),
        ]
    )


class Sampler:
    """Collects the counts and the sampled pages of the lookups of all processes.

    Each slot has buffers, whose counts stay when its process goes, so no total ever falls. They
    hold up to about `SAMPLED_IDS` ids, taken evenly over the epoch. A private store at a fixed rate
    drops nothing, so there each call hands its pages to `keep`.
    """

    def __init__(self, slots: Slots, manifest: Manifest) -> None:
        self._slots, self._tables, seed = slots, len(manifest.tables), manifest.seed
        self._dtype = payload_dtype(manifest)
        self._rng = np.random.default_rng([seed, slots.own] if slots.own else seed)
        self._rate = 1.0 if manifest.sample_rate is None else manifest.sample_rate
        self._adapts = _has_pages(manifest)
        self.keeps = self._rate > 0 and not self._adapts
        """Whether calls must use `keep`."""
        self._kept: collections.deque[NDArray[np.int64]] = collections.deque()
        self._kept_bytes, self._folded = 0, count_pages(_NO_PAGES)
        self._fold_lock = threading.Lock()
        own = self._payload(slots.own)
        self.buffers: NDArray[Any] = own["records"]
        """This process's ``BUFFER`` records."""
        # A process that was killed may have left a buffer locked.
        self.buffers["lock"], self.buffers["rate"] = 0, self._rate
        # One seed for all, so that a run does not depend on which buffer its thread hashes to.
        self.buffers["random"] = self._rng.integers(1, 1 << 63)
        for index, (record, pages) in enumerate(zip(self.buffers, own["pages"], strict=True)):
            address = address_of(self.buffers[index:])
            record["pages"] = address_of(pages) - address if len(pages) else 0
            record["totals"] = address_of(own["totals"][index]) - address

    @property
    def size_bytes(self) -> int:
        """The most that the buffers of all processes take."""
        return len(self._slots.used()) * self._dtype.itemsize

    def new_lookups(self) -> int:
        """Return the ids that were read since the last `drain`."""
        return sum(int(payload["records"]["lookups"].sum()) for payload in self._payloads())

    def totals(self) -> NDArray[np.int64]:
        """Return ``[2, tables]``: this generation's lookups and skipped ids, holding nobody up."""
        totals = np.zeros((2, self._tables), np.int64)
        for payload in self._payloads():
            tallies = payload["totals"][:, : self._tables]
            totals += tallies["read"].sum(axis=0), tallies["skipped"].sum(axis=0)
        return totals

    def keep(self, pages: NDArray[np.int64]) -> None:
        """Add the pages that one call sampled. Folding them into counts bounds their memory."""
        self._kept.append(pages.copy())
        self._kept_bytes += pages.nbytes + _BYTES_A_CALL
        is_due = self._kept_bytes > _FOLD_BYTES + self._folded.pages.nbytes
        if is_due and not self._fold_lock.locked():
            with self._fold_lock:
                self._fold()

    def drain(self) -> PageCounts:
        """Return what was sampled since the last call. One caller at a time."""
        next_rate = self._rate
        if self._adapts:
            next_rate = min(1 / max(self.new_lookups() / SAMPLED_IDS, 1), next_rate)
        lookups, parts = 0, []
        for slot in self._slots.used():
            # Of the bytes: NumPy drops a Ctrl-C that comes while it describes an array of records.
            payload, first = self._payload(slot), address_of(self._slots.payload(slot))
            if payload["records"]["lock"].any() and not self._slots.is_held(slot):
                payload["records"]["lock"] = 0  # its process was killed while it wrote there
            for index, pages in enumerate(map(np.empty_like, payload["pages"])):
                address = first + index * BUFFER.itemsize
                count, part_lookups, part_rate = drain_buffer(address, pages, next_rate)
                lookups += part_lookups
                if count:
                    parts.append((pages[:count], part_rate))
        # All buffers are thinned to one rate, so that no thread's ids weigh more than another's.
        rate = min((part_rate for _, part_rate in parts), default=next_rate)
        if lookups * rate > 2 * BUFFER_PAGES:
            rate = min(rate, next_rate)
        with self._fold_lock:
            while parts:
                pages, part_rate = parts.pop()
                if part_rate != rate:
                    pages = pages[self._rng.random(len(pages)) * part_rate < rate]
                self._kept.append(pages)
            self._fold()
            folded, self._folded = self._folded, count_pages(_NO_PAGES)
        return PageCounts(folded.pages, folded.counts, lookups, rate)

    def peek(self) -> Iterator[PageCounts]:
        """Yield what the next `drain` will count. Running lookups may blur it a little."""
        if not self._adapts:
            kept = count_pages(np.concatenate([_NO_PAGES, *self._kept.copy()]))
            for counts in (self._folded, kept):
                yield dataclasses.replace(counts, sample_rate=self._rate)
            return
        for payload in self._payloads():
            for record, pages in zip(payload["records"], payload["pages"], strict=True):
                pages, rate = pages[: record["count"]], float(record["rate"])
                for first in range(0, len(pages), _PEEKED_IDS):
                    yield count_pages(pages[first : first + _PEEKED_IDS], sample_rate=rate)

    def stop(self) -> None:
        """In a forked child: nothing will be drained, and a lock's holder did not come along."""
        self.keeps = False
        self.buffers["lock"] = self.buffers["rate"] = 0

    def _payloads(self) -> Iterator[Any]:
        return map(self._payload, self._slots.used())

    def _payload(self, slot: int) -> Any:
        return self._slots.payload(slot)[: self._dtype.itemsize].view(self._dtype)[0]

    def _fold(self) -> None:
        self._kept_bytes = 0
        if waiting := len(self._kept):
            counts = count_pages(np.concatenate([self._kept.popleft() for _ in range(waiting)]))
            self._folded = merge_counts([self._folded, counts]) if self._folded.lookups else counts

"""Asks for a batch's cold rows together, before pooling would fault on them one by one.

Asking costs about a microsecond a row even if the row is cached, many times what pooling it does.
So each call first reads a few of its rows itself, and asks for all only if one had to be waited
for. That keeps no state, and is right at once when the page cache is dropped or the traffic shifts.
"""

import mmap
import resource
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from tierstore._base.entries import IN_PLACE, load_entry, page_table_at
from tierstore._base.formats import Packed
from tierstore._base.jit import inline, jit
from tierstore._base.raw import (
    I32,
    address_of,
    call_named,
    load_i32,
    load_i64,
    primitive,
    stack_words,
)
from tierstore._base.readers import CLOSED, enter, leave
from tierstore._base.sizes import KIB
from tierstore._memory import linux
from tierstore._store.features import Features
from tierstore._store.requests import Request
from tierstore._store.view import View

# At most one id in so many is tried, so a call that seems cached has about as many cold rows left.
_WIDEST_STRIDE = 17
_LEAST_TRIED = 64
# Linux cuts a request short at the disk's readahead size, which is this by default.
_MOST_REQUEST_BYTES = 128 * KIB
_WHOSE_FAULTS = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_rusage, _MAJOR_FAULTS_OFFSET = stack_words(18), 72
_BYTE = np.dtype(np.uint8)


class Readahead:
    """A hook that runs before each lookup of a store with an in-place tier."""

    def __init__(self, memory: View, sources: Sequence[Packed]) -> None:
        self._memory = memory
        word, raw = types.int64, types.uint8[::1]
        # Compiled now, and called past Numba's dispatch, which would compile for read-only arrays.
        inputs = types.int64[:], raw, word, raw, word, word, word
        self._find = _find_cold_rows.compile((word, word, *inputs))
        _request(np.zeros((2, 0), np.int64), mmap.PAGESIZE)
        for source in sources:
            # Otherwise each fault would read far more than its own page.
            linux.advise(address_of(source), source.nbytes, "random")

    def __call__(self, features: Features, request: Request) -> None:
        """Request the distinct pages of the files that this call will read, if any is cold."""
        ids, offsets, bags, bag_size, *_ = request
        spans = self._find(
            self._memory.readers.address,
            self._memory.page_tables.address,
            features.records["table"],
            ids.view(_BYTE),
            ids.itemsize,
            offsets.view(_BYTE),
            offsets.itemsize,
            bags,
            bag_size,
        )
        if spans.size:
            # Starts and ends that are sorted apart still cover the same bytes.
            _request(np.sort(np.ascontiguousarray(spans)), mmap.PAGESIZE)


@primitive(types.int64(types.int64, types.int64))
def _getrusage(builder: Any, who: Any, address: Any) -> Any:
    call_named(builder, "getrusage", I32, [builder.trunc(who, I32), address])
    return address


@primitive(types.void(types.int64, types.int64))
def _will_need(builder: Any, address: Any, size_bytes: Any) -> None:
    call_named(builder, "madvise", I32, [address, size_bytes, I32(mmap.MADV_WILLNEED)])


@inline
def _major_faults() -> int:
    return load_i64(_getrusage(_WHOSE_FAULTS, _rusage()) + _MAJOR_FAULTS_OFFSET)


@inline
def _any_is_cold(addresses: NDArray[np.int64]) -> bool:
    """Read at each address, and stop soon after one of them has waited for the disk."""
    before, next_check = _major_faults(), 1
    for index in range(len(addresses)):
        load_i32(addresses[index] & -4)
        if index + 1 in (next_check, len(addresses)):
            if _major_faults() != before:
                return True
            next_check *= 8
    return False


@inline
def _load(array: NDArray[np.uint8], item_bytes: int, position: int) -> int:
    address = np.int64(array.ctypes.data) + item_bytes * position
    return load_i64(address) if item_bytes == 8 else load_i32(address)


@jit
def _in_place_rows(
    page_tables: int,
    tables: NDArray[np.int64],
    ends: NDArray[np.int64],
    ids: NDArray[np.uint8],
    id_bytes: int,
    stride: int,
    spans: NDArray[np.int64],
) -> int:
    """Note the first and last address of each `stride`-th id that is in place, and count them."""
    position = count = 0
    for feature in range(len(tables)):
        table = page_table_at(page_tables, tables[feature])
        while position < ends[feature]:
            row = _load(ids, id_bytes, position)
            position += stride
            if 0 <= row < table.rows:
                entry = load_entry(table.entries, table.entry_bytes, row >> table.page_shift)
                spans[0, count] = table.source + row * table.row_bytes
                spans[1, count] = spans[0, count] + table.row_bytes - 1
                count += entry == IN_PLACE
    return count


@jit
def _find_cold_rows(
    readers: int,
    page_tables: int,
    tables: NDArray[np.int64],
    ids: NDArray[np.uint8],
    id_bytes: int,
    offsets: NDArray[np.uint8],
    offset_bytes: int,
    bags: int,
    bag_size: int,
) -> NDArray[np.int64]:
    """Return ``[2, rows]`` spans, or none if all seem cached. Bad input is passed over."""
    id_count, ends = len(ids) // id_bytes, np.empty(len(tables), np.int64)
    for feature in range(len(tables)):
        bag = (feature + 1) * bags
        end = bag * bag_size if len(offsets) == 0 else id_count
        if bag < len(offsets) // offset_bytes:
            end = _load(offsets, offset_bytes, bag)
        ends[feature] = min(end, id_count)
    # Allocated first, since an exception would leave the writer waiting for this reader for ever.
    spans, count = np.empty((2, id_count), np.int64), 0
    ticket = enter(readers)  # keeps the page tables and the files mapped
    if ticket != CLOSED:
        stride = min(id_count // _LEAST_TRIED + 1, _WIDEST_STRIDE)
        tried = _in_place_rows(page_tables, tables, ends, ids, id_bytes, stride, spans)
        if tried and _any_is_cold(spans[0, :tried]):
            count = _in_place_rows(page_tables, tables, ends, ids, id_bytes, np.int64(1), spans)
        leave(ticket)
    return spans[:, :count]


@jit
def _request(spans: NDArray[np.int64], page_bytes: int) -> None:
    """Ask for the pages under ascending spans, adjacent ones together and each only once."""
    start = end = 0
    for index in range(spans.shape[1]):
        first = max(spans[0, index] & -page_bytes, end)
        if first > end or end - start >= _MOST_REQUEST_BYTES:
            _will_need(start, end - start)
            start = first
        end = (spans[1, index] | (page_bytes - 1)) + 1
    _will_need(start, end - start)

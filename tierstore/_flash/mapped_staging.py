"""Points a lookup at rows in a mapped file, having asked for the cold ones together.

Asking costs about a microsecond a row even if the row is cached, many times what pooling it does.
So each call first reads a few of its rows itself, and asks for all only if one had to be waited
for. That keeps no state, and is right at once when the page cache is dropped or the traffic shifts.

A row of a save is used where it lies only if its blocks have matched their checksums and the file
is as it was. Other rows go on to the ``stage`` of a direct tier, which reads and checks them.
"""

import functools
import mmap
import resource
from typing import Any

from numba import types

from tierstore._base.jit import c_function, inline
from tierstore._base.raw import (
    I32,
    allocate_bytes,
    call_named,
    caller,
    free_bytes,
    int_record,
    load_i32,
    load_i64,
    primitive,
    rarely,
    record_reader,
    stack_words,
    store_word,
)
from tierstore._base.sizes import KIB
from tierstore._flash.calls import load_word
from tierstore._flash.records import (
    OFFSET_MASK,
    ON_FLASH,
    SPAN_SHIFT,
    is_checked,
    reader_at,
    span_of,
)
from tierstore._flash.sorting import PAIR_BYTES, sort_pairs
from tierstore._flash.stamps import INTACT, state_at

# At most one row in so many is tried, so a call that seems cached has about as many cold ones left.
_WIDEST_STRIDE = 31
_LEAST_TRIED = 48
# Linux cuts a request short at the disk's readahead size, which is this by default.
_MOST_REQUEST_BYTES = 128 * KIB
_PAGE_BYTES = mmap.PAGESIZE
_WHOSE_FAULTS = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_rusage, _MAJOR_FAULTS_OFFSET = stack_words(18), 72

MAPPED_TABLE = int_record(
    "address row_bytes "
    "block_shift"  # of the blocks that have checksums; 0 for none, -1 for an odd size
)
MAPPED = int_record("tables table_count reader stage stager")
_table_at, _mapped_at = record_reader(MAPPED_TABLE), record_reader(MAPPED)
_call = caller(4)


@functools.cache
def compiled_mapped_stage() -> Any:
    """Return `stage_mapped` as a C function."""
    return c_function(stage_mapped)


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
def _address(mapped: Any, place: int) -> int:
    return _table_at(mapped.tables, place >> SPAN_SHIFT).address + (place & OFFSET_MASK)


@inline
def _is_usable(span: Any, offset: int, block_shift: int) -> bool:
    """Return whether a row of a save that is intact has been checked."""
    if block_shift < 0:
        return False
    block, last = offset >> block_shift, offset + span.row_bytes - 1 >> block_shift
    while block < last and is_checked(span, block):
        block += 1
    return is_checked(span, block)


@inline
def _saves_are_intact(mapped: Any) -> bool:
    reader, file = reader_at(mapped.reader, 0), -1
    for table in range(mapped.table_count):
        place = table << SPAN_SHIFT
        if _table_at(mapped.tables, table).block_shift and span_of(reader, place).file != file:
            file = span_of(reader, place).file
            if state_at(reader, place) != INTACT:
                return False
    return True


@inline
def _any_is_cold(mapped: Any, slots: int, count: int) -> bool:
    """Read a few of the rows, and stop soon after one of them has waited for the disk."""
    reader, stride = reader_at(mapped.reader, 0), min(count // _LEAST_TRIED + 1, _WIDEST_STRIDE)
    before, index, tried, next_check = _major_faults(), 0, 0, 1
    while index < count:
        slot = load_word(slots + 8 * index)
        index += stride if slot < 0 else 1
        if slot < 0:
            place = slot - ON_FLASH
            shift = _table_at(mapped.tables, place >> SPAN_SHIFT).block_shift
            if not shift or _is_usable(span_of(reader, place), place & OFFSET_MASK, shift):
                load_i32(_address(mapped, place) & -4)
                tried += 1
                if tried == next_check:
                    if _major_faults() != before:
                        return True
                    next_check *= 8
    return tried > 0 and _major_faults() != before


@inline
def _request(mapped: Any, places: int, count: int) -> None:
    """Ask for the pages under some rows, adjacent ones together and each only once."""
    scratch = allocate_bytes(2 * count * PAIR_BYTES)
    if not scratch:
        return
    for index in range(count):
        place = load_word(places + 8 * index)
        first, size = (
            _address(mapped, place),
            _table_at(mapped.tables, place >> SPAN_SHIFT).row_bytes,
        )
        store_word(scratch + index * PAIR_BYTES, first & -_PAGE_BYTES)
        store_word(scratch + index * PAIR_BYTES + 8, (first + size - 1 | _PAGE_BYTES - 1) + 1)
    pairs, start, end = sort_pairs(scratch, scratch + count * PAIR_BYTES, count), 0, 0
    for pair in range(pairs, pairs + count * PAIR_BYTES, PAIR_BYTES):
        first = max(load_word(pair), end)
        if first > end or end - start >= _MOST_REQUEST_BYTES:
            _will_need(start, end - start)
            start = first
        end = max(end, load_word(pair + 8))
    _will_need(start, end - start)
    free_bytes(scratch)


def stage_mapped(address: int, held: int, slots: int, count: int) -> int:
    """Do what a direct tier's ``stage`` does, with the rows where they are mapped."""
    mapped, cell, end = _mapped_at(address, 0), slots, slots + 8 * count
    free_bytes(load_word(held))
    store_word(held, 0)
    if not count:
        return 0
    is_intact = _saves_are_intact(mapped)
    is_cold = not is_intact or _any_is_cold(mapped, slots, count)
    places = wanted = others = 0  # the rows to request, for which a cached call allocates nothing
    while cell < end:
        first = load_word(cell) & ~OFFSET_MASK  # if negative, the slot of its table's row 0
        if first >= 0:
            cell += 8
            continue
        table = _table_at(mapped.tables, first - ON_FLASH >> SPAN_SHIFT)
        span = span_of(reader_at(mapped.reader, 0), first - ON_FLASH)
        origin, shift = table.address, table.block_shift
        while cell < end:
            slot = load_word(cell)
            if slot < 0:
                if slot & ~OFFSET_MASK != first:
                    break
                is_usable = not shift or (is_intact and _is_usable(span, slot - first, shift))
                if is_usable:
                    store_word(cell, origin + slot - first)
                # The others are requested too, since Linux AIO would read them one at a time.
                if rarely(is_cold or not is_usable):
                    places, others = places or allocate_bytes(8 * count), others + (not is_usable)
                    if places:
                        store_word(places + 8 * wanted, slot - ON_FLASH)
                        wanted += 1
            cell += 8
    if wanted:
        _request(mapped, places, wanted)
        free_bytes(places)
    return _call(mapped.stage, mapped.stager, held, slots, count) if others else count

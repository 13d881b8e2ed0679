"""The ids that a pooling loop is working on, checked and half turned into addresses.

The window lies on the loop's stack: a header, and two arrays with a *slot* in each for an id. One
holds the address of the id's page-table entry. The other holds the address that its row would have
in frame 0, until `locate` adds the real frame. An id is loaded and checked once, as it comes in,
and only the window is relied on afterwards: the caller may be changing its array.

Ids come in a block at a time, with vector instructions. That leaves the loop little to do for each,
and the fewer its instructions, the more cache misses the CPU has in flight.
"""

import functools
from typing import Any

from llvmlite import ir
from numba.core import types

from tierstore._base.entries import IN_PLACE, load_entry, page_table_at
from tierstore._base.jit import c_function, inline
from tierstore._base.raw import (
    I32,
    I64,
    atomic_add,
    int_record,
    load_i64,
    pointer,
    prefetch,
    primitive,
    record_reader,
    stack_words,
    store_i64,
)
from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._kernels.decoders import constant, splat

BLOCK_IDS = 128
# How many ids ahead of the row being added an entry is asked for, is asked for again, and is read.
# Measured: a third more or less on any of them changes little.
ENTRY_FAR, ENTRY_NEAR, LOCATE = 80, 64, 48
SLOT_BYTES = 8
# Of a longer row, the hardware prefetcher fetches the rest.
_MOST_PREFETCHED_BYTES = 1024
_FIRST_ROWS = 24

_HEADER = int_record(
    "no_entry "  # the entry of an id that has no row; first, so its address is the window's
    "page_tables table padding "
    "ids id_bytes waiting "  # the ids that have not come in yet
    "skipped"  # the address of the count of ids out of range
)
_NO_ENTRY = IN_PLACE + 1
_SLOTS = BLOCK_IDS + ENTRY_FAR
_ENTRIES = _HEADER.itemsize
_ROWS = _ENTRIES + _SLOTS * SLOT_BYTES
_LANES = 8
_STEP_BYTES = _LANES * SLOT_BYTES

header_at = record_reader(_HEADER)
new_window = stack_words(_ROWS // SLOT_BYTES + _SLOTS)
"""Returns the address of a window, which is also the name of its first slot."""


@functools.cache
def compiled_fill() -> Any:
    """Return `fill_window` as a C function, which all the loops share."""
    return c_function(fill_window)


@inline
def row_in(slot: int, ahead: int) -> int:
    """Return the address of a located row. An id that has no row gives that of the window."""
    return load_i64(slot + _ROWS + ahead * SLOT_BYTES)


@inline
def request_entry(slot: int, ahead: int) -> None:
    """Prefetch an id's page-table entry."""
    prefetch(load_i64(slot + _ENTRIES + ahead * SLOT_BYTES))


@inline
def request_row(row: int, row_bytes: int, is_aligned: bool) -> None:
    """Prefetch a row. Unless it `is_aligned` to cache lines, it may reach into one more."""
    prefetched_bytes = min(row_bytes, _MOST_PREFETCHED_BYTES)
    for line in range(0, prefetched_bytes, CACHE_LINE_BYTES):
        prefetch(row + line)
    if not is_aligned:
        prefetch(row + prefetched_bytes - 1)


@inline
def locate(slot: int, table: Any, entry_bytes: int, page_bytes: int, in_place: bool) -> None:
    """Read an id's entry, and complete the address of its row. Once for each slot."""
    entry_address = load_i64(slot + _ENTRIES)
    entry = load_entry(entry_address, entry_bytes, 0)
    frame_offset = entry * page_bytes
    if in_place and entry == IN_PLACE:
        page = (entry_address - table.entries) // entry_bytes
        frame_offset = table.source - table.base + page * page_bytes
    store_i64(slot + _ROWS, load_i64(slot + _ROWS) + frame_offset)


def _vector_at(builder: Any, address: Any, element: Any, lanes: int) -> Any:
    return pointer(builder, address, ir.VectorType(element, lanes))


def _admitter(lanes: int) -> Any:
    """Return a primitive that brings `lanes` ids into slots, and counts those out of range."""
    word = types.int64

    @primitive(word(word, word, word, types.UniTuple(word, 10)))
    def admit(builder: Any, source: Any, id_bytes: Any, slot: Any, constants: Any) -> Any:
        rows, padding, shift, mask, entries, entry_shift, base, row_bytes, no_entry, no_row = (
            splat(builder, builder.extract_value(constants, index), lanes) for index in range(10)
        )
        ids = _load_ids(builder, source, id_bytes, lanes)
        is_inside = builder.icmp_unsigned("<", ids, rows)
        has_row = builder.and_(is_inside, builder.icmp_unsigned("!=", ids, padding))
        entry = builder.add(entries, builder.shl(builder.lshr(ids, shift), entry_shift))
        # Both factors fit in 32 bits, and saying so gets a single multiply.
        low = constant(I64, lanes, 0xFFFFFFFF)
        factors = (builder.and_(factor, low) for factor in (builder.and_(ids, mask), row_bytes))
        row = builder.add(base, builder.mul(*factors))
        for array, value, otherwise in (_ENTRIES, entry, no_entry), (_ROWS, row, no_row):
            target = _vector_at(builder, builder.add(slot, I64(array)), I64, lanes)
            builder.store(builder.select(has_row, value, otherwise), target, align=SLOT_BYTES)
        outside = builder.bitcast(builder.not_(is_inside), ir.IntType(lanes))
        return builder.zext(builder.ctpop(outside), I64)

    return admit


def _load_ids(builder: Any, source: Any, id_bytes: Any, lanes: int) -> Any:
    """Emit `lanes` ids as int64s."""
    wide, loaded = ir.VectorType(I64, lanes), []
    with builder.if_else(builder.icmp_signed("==", id_bytes, I64(8))) as branches:
        for branch, element in zip(branches, (I64, I32), strict=True):
            with branch:
                ids = builder.load(_vector_at(builder, source, element, lanes), align=4)
                loaded.append((ids if element is I64 else builder.sext(ids, wide), builder.block))
    ids = builder.phi(wide)
    for value, block in loaded:
        ids.add_incoming(value, block)
    # No instruction, but LLVM may now never load again a value that was checked.
    builder.fence("seq_cst", "singlethread")
    return ids


_admit_several, _admit_one = _admitter(_LANES), _admitter(1)


@primitive(types.void(types.int64, types.int64))
def _set_slots(builder: Any, target: Any, value: Any) -> None:
    values = splat(builder, value, _LANES)
    builder.store(values, _vector_at(builder, target, I64, _LANES), align=SLOT_BYTES)


@primitive(types.void(types.int64, types.int64))
def _copy_slots(builder: Any, target: Any, source: Any) -> None:
    values = builder.load(_vector_at(builder, source, I64, _LANES), align=SLOT_BYTES)
    builder.store(values, _vector_at(builder, target, I64, _LANES), align=SLOT_BYTES)


@inline
def _admit(window: int, table: Any, first: int) -> int:
    """Bring ids in from slot number `first` on, and return how many there were."""
    header = header_at(window, 0)
    shift, entry_shift = table.page_shift & 63, 2 if table.entry_bytes == 4 else 3
    no_row = window - _NO_ENTRY * table.page_bytes
    constants = (
        *(table.rows, header.padding, shift, (1 << shift) - 1),
        *(table.entries, entry_shift, table.base, table.row_bytes, window, no_row),
    )
    count, id_bytes = min(header.waiting, _SLOTS - first), header.id_bytes
    source, slot, skipped = header.ids, window + first * SLOT_BYTES, 0
    for _ in range(count // _LANES):
        prefetch(source + BLOCK_IDS * id_bytes)
        skipped += _admit_several(source, id_bytes, slot, constants)
        source, slot = source + _LANES * id_bytes, slot + _STEP_BYTES
    # The loop looks ahead of the last id too, and must find slots without rows there.
    empty_end = min(slot + (_LANES + ENTRY_FAR) * SLOT_BYTES, window + _SLOTS * SLOT_BYTES)
    for empty in range(slot, empty_end, _STEP_BYTES):
        _set_slots(empty + _ENTRIES, window)
        _set_slots(empty + _ROWS, no_row)
    for _ in range(count % _LANES):
        skipped += _admit_one(source, id_bytes, slot, constants)
        source, slot = source + id_bytes, slot + SLOT_BYTES
    header.ids, header.waiting = source, header.waiting - count
    if skipped:
        atomic_add(header.skipped, skipped)
    return count


@inline
def _start_reading(window: int, table: Any, count: int) -> None:
    """Do for the first `count` ids what a running loop would have done by now."""
    for ahead in range(min(count, ENTRY_FAR)):
        request_entry(window, ahead)
    located = min(-(-count // _LANES) * _LANES, LOCATE)
    for ahead in range(located):
        locate(window + ahead * SLOT_BYTES, table, table.entry_bytes, table.page_bytes, True)
    for empty in range(located * SLOT_BYTES, LOCATE * SLOT_BYTES, _STEP_BYTES):
        _set_slots(window + _ROWS + empty, window)
    for ahead in range(min(count, _FIRST_ROWS)):
        request_row(row_in(window, ahead), table.row_bytes, table.row_bytes % CACHE_LINE_BYTES == 0)


def fill_window(window: int, is_new: int) -> int:
    """Fill a window whose header is set, or move one on by the block that has been pooled."""
    header = header_at(window, 0)
    table = page_table_at(header.page_tables, header.table)
    header.no_entry = _NO_ENTRY
    if not is_new:
        for slot in range(window, window + ENTRY_FAR * SLOT_BYTES, _STEP_BYTES):
            _copy_slots(slot + _ENTRIES, slot + _ENTRIES + BLOCK_IDS * SLOT_BYTES)
            _copy_slots(slot + _ROWS, slot + _ROWS + BLOCK_IDS * SLOT_BYTES)
    count = _admit(window, table, 0 if is_new else ENTRY_FAR)
    if is_new:
        _start_reading(window, table, count)
    return 0

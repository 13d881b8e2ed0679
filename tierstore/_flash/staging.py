"""Brings the rows that a lookup needs from a file into memory of its own, all together.

A kernel locates a row of the tier at a negative address, and hands an array of such *slots* to
`stage`. That finds the rows that are in memory, obtains the distinct pieces that the others lie in,
and points each slot at its row. All of it runs inside the kernel's announced read.
"""

from typing import Any

from tierstore._base.jit import inline
from tierstore._base.raw import (
    acquire_i64,
    allocate_bytes,
    atomic_add,
    free_bytes,
    prefetch,
    stack_words,
    store_i64,
    store_word,
)
from tierstore._base.sizes import CACHE_LINE_BYTES, MIB
from tierstore._flash.pieces import SCRATCH_BYTES
from tierstore._flash.records import (
    COPY_BYTES,
    LOOKUP,
    NO_MEMORY,
    OFFSET_MASK,
    ON_FLASH,
    TABLE_SHIFT,
    call_step,
    copy_at,
    load_word,
    table_at,
    table_of,
    tier_at,
)
from tierstore._memory.page_index import (
    ENTRY_BITS,
    ENTRY_MASK,
    divide,
    likely_way,
    place_of,
    set_of,
    sets_at,
)

STAGED_BYTES = 2 * MIB
"""The most memory that one thread takes to stage rows."""
MOST_MISSES = 1 << 17
"""The size of the ring of missed pages. With more misses than this, the sample has enough."""

_PAIR_BYTES = 16  # a place, and the address of its slot
_LIST_BYTES = 2 * _PAIR_BYTES + COPY_BYTES  # for each miss
_DIGIT_BITS, _DIGITS = 8, 256
# Each set is a cache miss. All of a run's are asked for before the first is read.
_RUN_SLOTS = 64
_new_counts, _new_run = stack_words(_DIGITS), stack_words(3 * _RUN_SLOTS)


def stage(address: int, held: int, slots: int, count: int) -> int:
    """Point the negative ones among the first slots at copies of their rows.

    Returns how many slots that covers, or a ``failure``. `held` is the address of a word, at first
    0, which owns the copies until the next call. A `count` of 0 only frees them.
    """
    free_bytes(load_word(held))
    store_word(held, 0)
    tier, covered, misses, staged_bytes = tier_at(address, 0), 0, 0, 0
    _find_resident(tier, slots, count)
    while covered < count:
        slot = load_word(slots + 8 * covered)
        if slot < 0:
            size = table_of(tier, slot - ON_FLASH).piece_bytes + 7 & -8
            if staged_bytes + size + misses * (_LIST_BYTES + SCRATCH_BYTES) > STAGED_BYTES:
                break
            misses, staged_bytes = misses + 1, staged_bytes + size
        covered += 1
    if not misses:
        return covered
    pairs = allocate_bytes(misses * _LIST_BYTES + staged_bytes + CACHE_LINE_BYTES)
    if not pairs:
        return -NO_MEMORY
    store_word(held, pairs)
    spare, pieces = pairs + misses * _PAIR_BYTES, pairs + 2 * misses * _PAIR_BYTES
    staged = pieces + misses * COPY_BYTES + CACHE_LINE_BYTES - 1 & -CACHE_LINE_BYTES
    pair = pairs
    for cell in range(slots, slots + 8 * covered, 8):
        if load_word(cell) < 0:
            store_word(pair, load_word(cell) - ON_FLASH)
            store_word(pair + 8, cell)
            pair += _PAIR_BYTES
    pairs = _sort_pairs(pairs, spare, misses)
    piece_count = _list_pieces(tier, pairs, misses, pieces, staged)
    status = call_step(tier.obtain, address, pieces, piece_count, LOOKUP)
    if tier.misses and not status:
        _note_misses(tier, pairs, misses)
    return status or covered


@inline
def _find_resident(tier: Any, slots: int, count: int) -> None:
    """Point each negative slot whose page is in memory at its row there, by the `PageIndex`."""
    index, run, slot, end = tier.index, _new_run(), slots, slots + 8 * count
    version = acquire_i64(index)
    while slot < end and not version & 1:
        if load_word(slot) >= 0:
            slot += 8
            continue
        # What follows is fixed for as long as the slots are of one table.
        upper = load_word(slot) >> TABLE_SHIFT
        table = load_word(slot) - ON_FLASH >> TABLE_SHIFT
        page_bytes, base = table_at(tier.tables, table).page_bytes, tier.frames
        first, sets = sets_at(place_of(index, table))
        cells = tier.cells + CACHE_LINE_BYTES * first
        over_bytes, over_sets = 1 / page_bytes, 1 / sets
        while slot < end and load_word(slot) >> TABLE_SHIFT == upper:
            start, found, stop = slot, run, min(slot + 8 * _RUN_SLOTS, end)
            while slot < stop and load_word(slot) >> TABLE_SHIFT == upper:
                page, inside = divide(load_word(slot) & OFFSET_MASK, page_bytes, over_bytes)
                own_set, tag = set_of(page, sets, over_sets)
                prefetch(cells + CACHE_LINE_BYTES * own_set)
                store_word(found, cells + CACHE_LINE_BYTES * own_set)
                store_word(found + 8, tag)
                store_word(found + 16, base + inside)
                slot, found = slot + 8, found + 24
            found = run
            for each in range(start, slot, 8):
                line, tag = load_word(found), load_word(found + 8)
                word = acquire_i64(line + 8 * likely_way(line, tag))
                entry = word & ENTRY_MASK
                is_hit = (
                    (word >> ENTRY_BITS == tag) & (entry != 0) & (acquire_i64(index) == version)
                )
                row = load_word(found + 16) + entry * page_bytes
                store_word(each, row if is_hit else load_word(each))
                found += 24


@inline
def _list_pieces(tier: Any, pairs: int, count: int, pieces: int, staged: int) -> int:
    """List the pieces that sorted pairs are in, point the slots there, and count the pieces."""
    piece_count = start = stop = address = 0
    for pair in range(pairs, pairs + count * _PAIR_BYTES, _PAIR_BYTES):
        place = load_word(pair)
        if place >= stop:
            table, offset = table_of(tier, place), place & OFFSET_MASK
            inside = offset % table.piece_bytes
            piece, start, address = copy_at(pieces, piece_count), place - inside, staged
            piece.place, piece.address = start, address
            piece.size = min(table.piece_bytes, table.size - offset + inside)
            stop, staged = start + piece.size, staged + (piece.size + 7 & -8)
            piece_count += 1
        store_word(load_word(pair + 8), address + place - start)
    return piece_count


@inline
def _note_misses(tier: Any, pairs: int, count: int) -> None:
    first = atomic_add(tier.miss_count, count)
    for index in range(count):
        place = load_word(pairs + index * _PAIR_BYTES)
        table = table_of(tier, place)
        page = table.first_page + (place & OFFSET_MASK) // table.page_bytes
        store_i64(tier.misses + 8 * (first + index & MOST_MISSES - 1), page)


@inline
def _sort_pairs(pairs: int, spare: int, count: int) -> int:
    """Sort by place, and return which of the two arrays has them. NumPy's sorts could raise."""
    counts, first, differing = _new_counts(), load_word(pairs), 0
    for index in range(count):
        differing |= load_word(pairs + index * _PAIR_BYTES) ^ first
    shift = 0
    while differing >> shift:
        if not differing >> shift & 1:
            shift += 1
            continue
        for digit in range(_DIGITS):
            store_word(counts + 8 * digit, 0)
        for index in range(count):
            cell = counts + 8 * (load_word(pairs + index * _PAIR_BYTES) >> shift & _DIGITS - 1)
            store_word(cell, load_word(cell) + _PAIR_BYTES)
        target = spare
        for digit in range(_DIGITS):
            size = load_word(counts + 8 * digit)
            store_word(counts + 8 * digit, target)
            target += size
        for pair in range(pairs, pairs + count * _PAIR_BYTES, _PAIR_BYTES):
            cell = counts + 8 * (load_word(pair) >> shift & _DIGITS - 1)
            target = load_word(cell)
            store_word(target, load_word(pair))
            store_word(target + 8, load_word(pair + 8))
            store_word(cell, target + _PAIR_BYTES)
        pairs, spare, shift = spare, pairs, min(shift + _DIGIT_BITS, 63)
    return pairs

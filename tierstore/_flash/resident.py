"""Finds which of a lookup's rows are in memory, through the store's `PageIndex`."""

from typing import Any

from tierstore._base.jit import inline
from tierstore._base.raw import acquire_i64, prefetch, stack_words, store_word
from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._flash.calls import load_word
from tierstore._flash.records import OFFSET_MASK, ON_FLASH, TABLE_SHIFT, table_at
from tierstore._memory.page_index import (
    ENTRY_BITS,
    ENTRY_MASK,
    divide,
    likely_way,
    place_of,
    set_of,
    sets_at,
)

# Each set is a cache miss. All of a run's are asked for before the first is read.
_RUN_SLOTS = 64
_new_run = stack_words(3 * _RUN_SLOTS)


@inline
def find_resident(tier: Any, slots: int, count: int) -> None:
    """Point each negative slot whose page is in memory at its row there."""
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
        cells, over_bytes, over_sets = (
            tier.cells + CACHE_LINE_BYTES * first,
            1 / page_bytes,
            1 / sets,
        )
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

"""The `Fetcher` of CPUs without AVX-512, tuned on Zen 3.

That CPU drops a prefetch that it has no room for, and overlaps TLB misses only within a short loop.
So each job gets a loop of its own, and each row is asked for more than once:

- A *window* of ids is located at a time, while the entries of later ids are asked for.
- Before a *burst* of rows is added, they are waited for together, and the next ones are asked for.
- The next ones are asked for again, one with each row that is added.
"""

from collections.abc import Callable
from typing import Any

from numba.core import types

from tierstore._base.entries import IN_PLACE
from tierstore._base.jit import inline, subroutine
from tierstore._base.raw import (
    I8,
    I64,
    acquire_u32,
    copy_bytes,
    emit_prefetch,
    load_i32,
    load_i64,
    pointer,
    prefetch_to_l2,
    primitive,
    rarely,
    stack_words,
    store_word,
)
from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._kernels.fetching import Fetcher, keep_rolled, request_entries
from tierstore._kernels.locating import BLOCK_IDS, Locator, locate_block
from tierstore._kernels.records import NO_PADDING, in_range

WINDOW_IDS, BURST_IDS, ENTRIES_AHEAD = 512, 32, 48
# Of a longer row, a burst touches only the start.
_MOST_BURST_BYTES = 512


def _on_each_line(emit: Callable[[Any, Any], object]) -> Any:
    """Return a primitive of ``(row, size)``. It is a ladder of branches: a loop is much slower."""

    @primitive(types.void(types.int64, types.int64))
    def on_each_line(builder: Any, row: Any, size: Any) -> None:
        done = builder.append_basic_block()
        emit(builder, row)
        for line in range(CACHE_LINE_BYTES, _MOST_BURST_BYTES - CACHE_LINE_BYTES, CACHE_LINE_BYTES):
            rung = builder.append_basic_block()
            builder.cbranch(builder.icmp_signed(">", size, I64(line)), rung, done)
            builder.position_at_end(rung)
            emit(builder, builder.add(row, I64(line)))
        builder.branch(done)
        builder.position_at_end(done)
        emit(builder, builder.add(row, builder.sub(size, I64(1))))

    return on_each_line


_request = _on_each_line(lambda builder, line: emit_prefetch(builder, line, cache_level=2))
# Unlike a prefetch, a load is never dropped. It is atomic so that LLVM keeps it.
_await = _on_each_line(
    lambda builder, line: builder.load_atomic(pointer(builder, line, I8), "monotonic", 1)
)


@inline
def _locate_each(
    locator: Locator, first: int, stop: int, slots: int, id_bytes: int, is_plain: bool
) -> int:
    """Do as `locate_block` through 4-byte entries, one id at a time, since AVX2 would spill.

    `is_plain` rules out padding and pages in place.
    """
    skipped, shift = 0, locator.page_shift & 63

    def id_at(at: int) -> int:
        return load_i64(locator.ids + 8 * at) if id_bytes == 8 else load_i32(locator.ids + 4 * at)

    for position in range(first, stop):
        keep_rolled()
        prefetch_to_l2(locator.entries + 4 * (id_at(position + ENTRIES_AHEAD) >> shift))
        row_id, row = id_at(position), locator.no_row
        if rarely(not in_range(row_id, locator.rows)):
            skipped += 1
        elif is_plain or not rarely(row_id == locator.padding):
            page = row_id >> shift
            entry = acquire_u32(locator.entries + 4 * page)
            is_in_place = not is_plain and entry == IN_PLACE
            start, frame = (locator.source, page) if is_in_place else (locator.base, entry)
            in_page = row_id & (1 << shift) - 1
            row = start + frame * locator.page_bytes + in_page * locator.row_bytes
        store_word(slots + 8 * position, row)
    return skipped


@subroutine
def _locate(locator: Locator, first: int, count: int, target: int) -> int:
    """Write addresses for whole blocks from `first`, and return the ids found out of range."""
    slots, stop = target - 8 * first, min(first + count, locator.stop + BURST_IDS)
    skipped, usual = 0, min(count, locator.stop - ENTRIES_AHEAD - first) & -BLOCK_IDS
    if usual > 0 and locator.entries and locator.entry_bytes == 4:
        # Constants give the commonest cases loops with fewer instructions.
        if locator.padding != NO_PADDING or locator.source:
            skipped = _locate_each(locator, first, first + usual, slots, locator.id_bytes, False)
        elif locator.id_bytes == 8:
            skipped = _locate_each(locator, first, first + usual, slots, 8, True)
        else:
            skipped = _locate_each(locator, first, first + usual, slots, 4, True)
        first += usual
    for position in range(first, stop, BLOCK_IDS):
        keep_rolled()
        if position < locator.stop:
            request_entries(locator, position + ENTRIES_AHEAD, position + ENTRIES_AHEAD + 1)
            skipped += locate_block(locator, position, slots + 8 * position)
        else:
            for lane in range(BLOCK_IDS):
                store_word(slots + 8 * (position + lane), locator.no_row)
    return skipped


@inline
def _begin(locator: Locator, queue: int, first: int) -> int:
    request_entries(locator, first, first + ENTRIES_AHEAD)
    return 0


@inline
def _advance(locator: Locator, queue: int, position: int, slot: int) -> tuple[int, int]:
    skipped, size = 0, min(locator.row_bytes, _MOST_BURST_BYTES)
    if rarely(slot == queue or slot == queue + 8 * WINDOW_IDS):
        kept = 0 if slot == queue else BURST_IDS
        if kept:
            copy_bytes(queue, slot, 8 * BURST_IDS)
        count, slot = WINDOW_IDS + BURST_IDS - kept, queue
        skipped = _locate(locator, position + kept, count, queue + 8 * kept)
    for coming in range(slot, slot + 8 * min(locator.stop - position, BURST_IDS), 8):
        keep_rolled()
        _request(load_i64(coming + 8 * BURST_IDS), size)
        _await(load_i64(coming), size)
    return skipped, slot


@inline
def _request_ahead(slot: int) -> None:
    prefetch_to_l2(load_i64(slot + 8 * BURST_IDS))


IN_BURSTS = Fetcher(
    step_ids=BURST_IDS,
    rest_ids=BURST_IDS,
    new_queue=stack_words(WINDOW_IDS + BURST_IDS),
    begin=_begin,
    advance=_advance,
    request_ahead=_request_ahead,
)

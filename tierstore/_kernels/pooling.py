"""The pooling loop, written once and compiled for each row format and width.

It takes the addresses of rows from a window, and fetches later rows as it adds each, across bag
boundaries.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tierstore._base.entries import page_table_at
from tierstore._base.formats import FORMATS
from tierstore._base.jit import c_function
from tierstore._base.raw import atomic_add, caller, fence, load_f32, load_i64, rarely
from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._kernels.fetching import SLOT_BYTES, are_aligned, fetch_in_bursts, fetch_steadily
from tierstore._kernels.records import (
    BAD_INPUT,
    MAX,
    MEAN,
    OK,
    TALLY,
    bag_start,
    call_at,
    feature_at,
    store_at,
)
from tierstore._kernels.vectors import primitives
from tierstore._kernels.window import close_window, new_window, open_window, window_at

_TALLY_BYTES, _READ, _SKIPPED = TALLY.itemsize, 0, 8
_call_fill = caller(1)


class Variant(NamedTuple):
    """What a compiled loop takes as fixed."""

    dtype: str
    dim: int
    """Or ``ANY_DIM``."""
    in_place: bool = False


@functools.cache
def compiled_loop(variant: Variant) -> Any:
    """Return the loop as a C function, from the disk cache if it is there."""
    return c_function(pooling_loop(variant))


def pooling_loop(variant: Variant) -> Callable[[int, int, int, int], int]:
    """Return the loop's source for one variant. Its caller must have announced itself."""
    dtype, fixed_dim, in_place = variant
    fixed_row_bytes = FORMATS[dtype].row_bytes(fixed_dim)
    clear, add, take, keep_maximum, divide, write, stream = primitives(dtype, fixed_dim)
    fetch_ahead = fetch_steadily if dtype == "fp32" else fetch_in_bursts

    def pool(call_address: int, feature_index: int, first_bag: int, last_bag: int) -> int:
        call = call_at(call_address, 0)
        store = store_at(call.store, 0)
        feature = feature_at(call.features, feature_index)
        table = page_table_at(store.page_tables, feature.table)
        bags_before = feature_index * call.bags
        position = bag_start(call, bags_before + first_bag)
        stop = bag_start(call, bags_before + last_bag)
        if not 0 <= position <= stop <= call.id_count:
            return BAD_INPUT
        window = new_window()
        open_window(window, call, feature_index, position, stop)
        dim, mode, streams = table.dim, feature.mode, call.streams
        row_bytes = fixed_row_bytes if fixed_dim else table.row_bytes
        is_aligned = not in_place and are_aligned(row_bytes)
        is_plain = mode != MAX and not call.weights

        slot = window_end = read = 0
        out = call.out + first_bag * call.out_stride + 4 * feature.column
        for bag in range(bags_before + first_bag, bags_before + last_bag):
            end = bag_start(call, bag + 1)
            if not position <= end <= stop:
                close_window(window)
                return BAD_INPUT
            accumulator = clear(out, dim)
            first = position  # moves up by one for each id that has no row
            while position < end:
                if rarely(slot == window_end):
                    window_end = _call_fill(store.fill_window, window)
                    slot = window_at(window, 0).slots
                run_end = min(slot + (end - position) * SLOT_BYTES, window_end)
                # Plain sums, the usual case, have a loop with nothing else in it.
                if is_plain:
                    position += (run_end - slot) // SLOT_BYTES
                    while slot < run_end:
                        fetch_ahead(slot, row_bytes, is_aligned)
                        row = load_i64(slot)
                        if rarely(row == window):
                            first += 1
                        else:
                            accumulator = add(accumulator, out, dim, row, np.float32(1))
                        slot += SLOT_BYTES
                while slot < run_end:
                    fetch_ahead(slot, row_bytes, is_aligned)
                    row = load_i64(slot)
                    if row == window:
                        first += 1
                    elif mode == MAX and position == first:
                        accumulator = take(accumulator, out, dim, row)
                    elif mode == MAX:
                        accumulator = keep_maximum(accumulator, out, dim, row)
                    else:
                        weight = load_f32(call.weights + 4 * position)
                        accumulator = add(accumulator, out, dim, row, weight)
                    slot += SLOT_BYTES
                    position += 1
            count = end - first
            if mode == MEAN and count > 1:
                accumulator = divide(accumulator, out, dim, np.float32(count))
            if streams and out % CACHE_LINE_BYTES == 0:
                stream(accumulator, out)
            else:
                write(accumulator, out)
            read += count
            out += call.out_stride

        if streams:
            fence()
        close_window(window)
        tally, skipped = call.tallies + feature_index * _TALLY_BYTES, window_at(window, 0).skipped
        atomic_add(tally + _READ, read)
        if skipped:
            atomic_add(tally + _SKIPPED, skipped)
        return BAD_INPUT if skipped and not store.skip_out_of_range else OK

    # The name tells variants apart in the disk cache, and in a profiler.
    pool.__name__ = pool.__qualname__ = (
        f"pool_{dtype}_x{fixed_dim or 'any'}{'_in_place' if in_place else ''}"
    )
    return pool

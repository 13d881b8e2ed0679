"""The pooling loop, written once and compiled for each row format and width."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tierstore._base.entries import page_table_at
from tierstore._base.formats import FORMATS
from tierstore._base.jit import c_function, inline
from tierstore._base.raw import (
    atomic_add,
    caller,
    clear_bytes,
    copy_bytes,
    fence,
    load_f32,
    load_i64,
    rarely,
    stack_words,
)
from tierstore._base.sizes import CACHE_LINE_BYTES, MAX_BYTES
from tierstore._kernels.bursts import IN_BURSTS
from tierstore._kernels.decoders import has_feature
from tierstore._kernels.fetching import Fetcher, request_row, rest_ahead
from tierstore._kernels.locating import BLOCK_IDS, locate_block, new_locator
from tierstore._kernels.records import (
    BAD_INPUT,
    MAX,
    MEAN,
    OK,
    TALLY,
    bag_start,
    call_at,
    feature_at,
    span_at,
    store_at,
)
from tierstore._kernels.steady import STEADY
from tierstore._kernels.vectors import Width, primitives

_TALLY_BYTES, _READ, _SKIPPED = TALLY.itemsize, 0, 8
_call, _new_block = caller(5), stack_words(BLOCK_IDS)
FETCHER = STEADY if has_feature("avx512f") else IN_BURSTS


class Variant(NamedTuple):
    """What a compiled loop takes as fixed."""

    dtype: str
    width: Width


@functools.cache
def compiled_loop(variant: Variant) -> Any:
    """Return the loop as a C function, from the disk cache if it is there."""
    return c_function(pooling_loop(variant))


@inline
def call_loop(call_address: int, index: int, first_bag: int, last_bag: int, span: int) -> int:
    """Pool some bags of the feature at `index`, as an announced reader, and return the status.

    With the address of a ``SPAN``, only its ids are pooled, from its rows. If it ends inside a bag,
    that bag's result holds the sum so far, and the next span goes on from it.
    """
    call = call_at(call_address, 0)
    store, feature = store_at(call.store, 0), feature_at(call.features, index)
    loop = store.copy if feature.copies else load_i64(store.kernels + 8 * feature.table)
    return _call(loop, call_address, index, first_bag, last_bag, span)


@functools.cache
def compiled_copy() -> Any:
    """Return `copy_rows` as a C function."""
    return c_function(copy_rows)


def copy_rows(call_address: int, index: int, first: int, stop: int, span_address: int) -> int:
    """Do as a pooling loop for a gather, but copy each row as it is stored."""
    call, located = call_at(call_address, 0), 0
    store, feature = store_at(call.store, 0), feature_at(call.features, index)
    if span_address:
        span = span_at(span_address, 0)
        first, stop = span.position, span.position + span.count
        located, span.bag = span.addresses - 8 * first, stop
    block, skipped = _new_block(), 0
    locator = new_locator(call, feature, stop, block, located, (0, MAX_BYTES))
    for position in range(first, stop, BLOCK_IDS):
        skipped += locate_block(locator, position, block)
        for lane in range(BLOCK_IDS):
            request_row(load_i64(block + 8 * lane), locator.row_bytes)
        for lane in range(min(BLOCK_IDS, stop - position)):
            row, out = load_i64(block + 8 * lane), call.out + (position + lane) * call.out_stride
            if row == block:
                clear_bytes(out, locator.row_bytes)
            else:
                copy_bytes(out, row, locator.row_bytes)
    atomic_add(call.tallies + _READ, stop - first - skipped)
    atomic_add(call.tallies + _SKIPPED, skipped)
    return BAD_INPUT if skipped and not (store.skip_out_of_range or feature.is_keyed) else OK


def pooling_loop(
    variant: Variant, fetcher: Fetcher = FETCHER
) -> Callable[[int, int, int, int, int], int]:
    """Return the source of one variant of the loop, which `call_loop` describes."""
    dtype, width = variant
    least_dim, most_dim, _ = width
    least_bytes, most_bytes = map(FORMATS[dtype].row_bytes, (least_dim, most_dim))
    clear, resume, add, take, keep_maximum, divide, write, stream = primitives(dtype, width)
    step_ids, rest_ids, new_queue, begin, advance, request_ahead = fetcher

    def pool(
        call_address: int, index: int, first_bag: int, last_bag: int, span_address: int
    ) -> int:
        call = call_at(call_address, 0)
        store, feature = store_at(call.store, 0), feature_at(call.features, index)
        table = page_table_at(store.page_tables, feature.table)
        bags_before = index * call.bags
        span, located, carried = span_at(span_address, 0), 0, 0
        if span_address:
            position, stop, carried = span.position, span.position + span.count, span.rows
            located, span.bag = span.addresses - 8 * position, last_bag
        else:
            position = bag_start(call, bags_before + first_bag)
            stop = bag_start(call, bags_before + last_bag)
        if not 0 <= position <= stop <= call.id_count:
            return BAD_INPUT
        queue = new_queue()
        locator = new_locator(call, feature, stop, queue, located, (least_bytes, most_bytes))
        skipped = begin(locator, queue, position)
        step_end, slots = position, queue - 8 * position
        # The bounds change nothing, but LLVM folds what follows from them.
        dim, row_bytes = min(max(table.dim, least_dim), most_dim), locator.row_bytes
        mode, weights, rest_slot = feature.mode, call.weights, 8 * rest_ahead(rest_ids, row_bytes)
        is_plain = mode != MAX and not weights
        out, out_stride = (
            call.out + first_bag * call.out_stride + 4 * feature.column,
            call.out_stride,
        )
        streams = call.streams and (out | out_stride | 4 * dim) % CACHE_LINE_BYTES == 0

        read = 0
        for bag in range(bags_before + first_bag, bags_before + last_bag):
            end, is_cut = bag_start(call, bag + 1), False
            if rarely(not position <= end <= stop):
                if end < position or not span_address or span.is_last:
                    return BAD_INPUT
                end, is_cut = stop, True
            first = position  # moves up by one for each id that has no row
            if rarely(carried != 0):
                accumulator, first, carried = resume(out, dim), position - carried, 0
            else:
                # A maximum begins as its first row, which spares a gather a pass over the result.
                accumulator = clear(out, 0 if mode == MAX else dim)
            while position < end:
                if position == step_end:
                    found, slot = advance(locator, queue, position, slots + 8 * position)
                    skipped += found
                    step_end, slots = position + step_ids, slot - 8 * position
                slot, stop_slot = slots + 8 * position, slots + 8 * min(end, step_end)
                # A plain sum has a loop of its own, with the fewest instructions.
                while is_plain and slot < stop_slot:
                    row = load_i64(slot)
                    if rarely(row == queue):
                        break
                    request_ahead(slot)
                    later = load_i64(slot + rest_slot)
                    accumulator = add(accumulator, out, dim, row, later, np.float32(1))
                    slot += 8
                position = (slot - slots) >> 3
                if slot == stop_slot:
                    continue
                request_ahead(slot)
                row, later = load_i64(slot), load_i64(slot + rest_slot)
                if rarely(row == queue):
                    request_row(later, row_bytes)
                    first += 1
                elif mode != MAX:
                    weight = load_f32(weights + 4 * position)
                    accumulator = add(accumulator, out, dim, row, later, weight)
                elif position == first:
                    accumulator = take(accumulator, out, dim, row, later)
                else:
                    accumulator = keep_maximum(accumulator, out, dim, row, later)
                position += 1
            rows = end - first
            if rarely(is_cut):
                write(accumulator, out, dim)
                span.bag, span.rows = bag - bags_before, rows
                break
            if mode == MEAN and rows > 1:
                accumulator = divide(accumulator, out, dim, np.float32(rows))
            elif rarely(rows == 0):
                accumulator = clear(out, dim)
            if streams:
                stream(accumulator, out, dim)
            else:
                write(accumulator, out, dim)
            read += rows
            out += out_stride

        if streams:
            fence()
        tally = call.tallies + index * _TALLY_BYTES
        atomic_add(tally + _READ, read)
        if skipped:
            atomic_add(tally + _SKIPPED, skipped)
        return BAD_INPUT if skipped and not (store.skip_out_of_range or feature.is_keyed) else OK

    # The name tells variants apart in the disk cache, and in a profiler.
    pool.__name__ = pool.__qualname__ = f"pool_{dtype}_{width.least}_to_{width.most}"
    return pool

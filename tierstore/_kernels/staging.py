"""Pools the part of a call some of whose rows must first be brought into memory, or *staged*.

Such a table's ``source`` is negative, so a row that is in no frame is located at a negative
address. The ids of a part are located a window at a time, across features, and handed to the
store's ``stage(stager, held, addresses, count)``. That function

- replaces the negative ones among the first n addresses by those of staged rows, and returns n,
  from 1 to `count`. The rows stay until it is called again with the same `held`, the address of a
  word that is 0 at first;
- or returns a negative number, which becomes the call's status;
- and is called with a `count` of 0 when the part ends, however it ends.

The usual loop then pools from those addresses, so that the bits are the same. A call that has no
``out`` is only staged.
"""

import functools
from typing import Any

from tierstore._base.jit import c_function, inline
from tierstore._base.raw import (
    allocate_bytes,
    caller,
    free_bytes,
    int_record,
    record_reader,
    stack_words,
    store_word,
)
from tierstore._base.sizes import MAX_BYTES
from tierstore._kernels.fetching import locate_all
from tierstore._kernels.locating import BLOCK_IDS, new_locator
from tierstore._kernels.pooling import call_loop
from tierstore._kernels.records import (
    BAD_INPUT,
    NO_MEMORY,
    OK,
    SPAN,
    bag_start,
    bags_of_part,
    call_at,
    feature_at,
    span_at,
    store_at,
)

WINDOW_IDS = 1 << 16

# A feature's ids in this part. They are read once: if the caller changed its offsets between
# locating and pooling, one table's rows would otherwise be read as another's.
_SHARE = int_record("position stop")
_SHARE_BYTES, _share_at = _SHARE.itemsize, record_reader(_SHARE)
_new_span, _new_word = stack_words(SPAN.itemsize // 8), stack_words(1)
_call_stage = caller(4)


@functools.cache
def compiled_staging() -> Any:
    """Return `pool_staged` as a C function."""
    return c_function(pool_staged)


@inline
def _locate_window(call: Any, shares: int, first_feature: int, window: int, room: int) -> int:
    """Locate the ids that are next to be pooled, and return their count."""
    count = 0
    for index in range(first_feature, call.feature_count):
        share, feature = _share_at(shares, index), feature_at(call.features, index)
        stop = min(share.stop, share.position + room - count)
        locator = new_locator(call, feature, stop, 0, 0, (0, MAX_BYTES))
        locate_all(locator, share.position, window + 8 * count)
        count += stop - share.position
    return count


@inline
def _pool_shares(address: int, part: int, shares: int, window: int, room: int, held: int) -> int:
    call, span_address = call_at(address, 0), _new_span()
    store, span = store_at(call.store, 0), span_at(span_address, 0)
    for index in range(call.feature_count):
        first_bag, last_bag = bags_of_part(call, part, index)
        share = _share_at(shares, index)
        share.position = bag_start(call, index * call.bags + first_bag)
        share.stop = bag_start(call, index * call.bags + last_bag)
        if not 0 <= share.position <= share.stop <= call.id_count:
            return BAD_INPUT
    pooled = staged = located = 0  # ids of the window
    for index in range(call.feature_count):
        share = _share_at(shares, index)
        span.bag, last_bag = bags_of_part(call, part, index)
        span.rows = 0
        while span.bag < last_bag:
            if pooled == staged and share.position < share.stop:
                if pooled == located:
                    pooled, located = 0, _locate_window(call, shares, index, window, room)
                waiting = window + 8 * pooled
                count = _call_stage(store.stage, store.stager, held, waiting, located - pooled)
                if count < 0:
                    return count
                staged = pooled + count
            span.addresses, span.position = window + 8 * pooled, share.position
            span.count = min(staged - pooled, share.stop - share.position)
            pooled += span.count
            share.position += span.count
            span.is_last = share.position == share.stop
            if call.out:
                status = call_loop(address, index, span.bag, last_bag, span_address)
                if status != OK:
                    return status
            elif span.is_last:
                break
        if share.position != share.stop:
            return BAD_INPUT
    return OK


def pool_staged(address: int, part: int) -> int:
    """Pool a part of the call at `address`, as an announced reader, and return the status."""
    call = call_at(address, 0)
    room, shares_bytes = min(call.id_count, WINDOW_IDS), call.feature_count * _SHARE_BYTES
    shares = allocate_bytes(shares_bytes + 8 * (room + BLOCK_IDS))
    if not shares:
        return NO_MEMORY
    store, held = store_at(call.store, 0), _new_word()
    store_word(held, 0)
    status = _pool_shares(address, part, shares, shares + shares_bytes, room, held)
    _call_stage(store.stage, store.stager, held, 0, 0)
    free_bytes(shares)
    return status

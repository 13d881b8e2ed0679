"""Turns the keys of a call into rows, ahead of pooling and within the same read.

In a call with a keyed table, ``call.keys`` has what the caller gave, and ``call.ids`` is room for
the rows, which all later steps use. A key that is to be skipped becomes a row that is out of range.
"""

from typing import Any

from tierstore._base.jit import inline
from tierstore._base.raw import caller, store_word
from tierstore._kernels.records import (
    BAD_INPUT,
    OK,
    bag_start,
    feature_at,
    keyed_at,
    load_index,
    store_at,
)

_call_probe = caller(6)


@inline
def find_rows(call: Any, feature: int, first_bag: int, last_bag: int) -> int:
    """Write the rows of some bags of a feature, as an announced reader, and return the status."""
    first = bag_start(call, feature * call.bags + first_bag)
    stop = bag_start(call, feature * call.bags + last_bag)
    if not 0 <= first <= stop <= call.id_count:
        return BAD_INPUT
    store, keys, key_bytes = store_at(call.store, 0), call.keys, call.key_bytes
    table = keyed_at(store.keyed, feature_at(call.features, feature).table)
    if not table.index:
        for position in range(first, stop):
            store_word(call.ids + 8 * position, load_index(keys, key_bytes, position))
        return OK
    keys, rows, count = keys + first * key_bytes, call.ids + 8 * first, stop - first
    unknown = _call_probe(store.probe, table.index, keys, key_bytes, count, rows, table.stand_in)
    return BAD_INPUT if unknown and table.raises and call.out else OK

"""The flat records through which the parts of the read path speak to each other."""

from typing import Any

import numpy as np

from tierstore._base.jit import inline
from tierstore._base.raw import int_record, load_i32, load_i64, load_u32, record_reader

SUM, MEAN, MAX = range(3)
MODES = {"sum": SUM, "mean": MEAN, "max": MAX}
NO_PADDING = -1

# How a call ends. Details of bad input are worked out afterwards, off the hot path.
# A negative status is a stager's own.
OK, BAD_INPUT, STORE_CLOSED, NO_MEMORY = range(4)

STORE = int_record(
    "readers page_tables "
    "kernels "  # for each table, the address of its pooling loop
    "copy "  # the address of the loop that copies stored rows
    "skip_out_of_range "
    "buffers buffer_count "
    "keyed probe "  # a KEYED for each table, and the address of the function that probes an index
    "pool_staged stage stager"  # see staging.py; 0 if all rows are in memory
)
KEYED = int_record(
    "index "  # 0 for a table that has no keys
    "stand_in raises"  # the row of an unknown key, or a negative one; and whether it is an error
)
FEATURE = int_record("table mode padding column is_keyed copies")
CALL = int_record(
    "status parts_done "  # first, since atomics find them by address
    "store features feature_count "
    "ids id_count id_bytes "
    "keys key_bytes "  # see keys.py; 0 if no table of the call is keyed
    "offsets offset_count offset_bytes "
    "bags bag_size "  # bags of each feature; and their size, where there are no offsets
    "weights out out_stride "
    "streams "  # whether results should bypass the CPU cache
    "parts threads owners "  # owners: each table's thread, or 0 under batch threading
    "tallies claims "  # a TALLY for each feature; a word for each part
    "kept kept_count"  # where sampled pages go at a fixed sample rate
)
SPAN = int_record(
    "addresses position count "  # the rows of so many ids from a position on; 0 for no row
    "is_last "  # whether the bags end with these ids
    "bag rows"  # the first bag that is not done, and the rows that its result holds so far
)
TALLY = int_record("read skipped")
BUFFER = int_record(
    "lock count skip lookups random "
    "pages "  # like totals, counted from this record; 0 at a fixed sample rate
    "totals",  # a TALLY for each table, since the store was built
    rate=np.float64,
    padding=(np.int64, 16),  # keeps other buffers' fields two cache lines away
)

store_at, feature_at, call_at = map(record_reader, (STORE, FEATURE, CALL))
span_at, tally_at, buffer_at, keyed_at = map(record_reader, (SPAN, TALLY, BUFFER, KEYED))


@inline
def load_index(address: int, item_bytes: int, position: int) -> int:
    """Load an int32 or an int64 from one of the caller's arrays, without a branch."""
    first = address + position * item_bytes
    # For an int32 both loads read the same word, and the second adds only its sign.
    return load_u32(first) | load_i32(first + item_bytes - 4) << (8 * item_bytes - 32 & 63)


@inline
def bag_start(call: Any, bag: int) -> int:
    """Return the position of a bag's first id, unchecked. Bags are numbered across features."""
    if call.offset_count == 0:
        return bag * call.bag_size
    if bag >= call.offset_count:
        return call.id_count
    return load_index(call.offsets, call.offset_bytes, bag)


@inline
def bags_of_part(call: Any, part: int, feature: int) -> tuple[int, int]:
    """Return the first of a feature's bags that a part pools, and the one after the last."""
    if call.owners:
        owner = load_i64(call.owners + 8 * feature_at(call.features, feature).table)
        return 0, call.bags if owner == part else 0
    if not call.threads:
        return 0, call.bags
    own_parts = call.parts // call.threads
    thread, step = part // own_parts, part % own_parts
    first = call.bags * thread // call.threads
    bags = call.bags * (thread + 1) // call.threads - first
    # A thread's parts cut its bags of all features evenly.
    total, before = bags * call.feature_count, bags * feature
    start, stop = total * step // own_parts - before, total * (step + 1) // own_parts - before
    return first + min(max(start, 0), bags), first + min(max(stop, 0), bags)


@inline
def in_range(value: int, limit: int) -> bool:
    """Return whether ``0 <= value < limit``, in one comparison."""
    return np.uint64(value) < np.uint64(limit)  # type: ignore[return-value]

"""The flat records through which the parts of the read path speak to each other."""

from typing import Any

import numpy as np

from tierstore._base.jit import inline
from tierstore._base.raw import int_record, load_i32, load_i64, record_reader, same_bytes

# The last two are for a gather: its rows as float32, or as they are stored.
SUM, MEAN, MAX, WIDENED, STORED = range(5)
MODES = {"sum": SUM, "mean": MEAN, "max": MAX}
NO_PADDING = -1
ROWS_AHEAD = 64
"""The furthest that the pooling loop reads past its last row's address, to prefetch."""

# How a call ends. Details of bad input are worked out afterwards, off the hot path.
# A negative status is a stager's own.
OK, BAD_INPUT, STORE_CLOSED, NO_MEMORY = range(4)

STORE = int_record(
    "readers page_tables "
    "loops "  # for each table, the address of its pooling loop
    "pool_part observe "  # the addresses of those functions
    "skip_out_of_range "
    "always_splits "  # whether calls are shared between threads however small they are
    "mailboxes pins "  # of the store's own threads: see threads.py
    "shareable_at "  # when the last call ended that they might have shared
    "buffers buffer_count "
    "keyed probe "  # a KEYED for each table, and the address of the function that probes an index
    "stage stager"  # see staging.py; 0 if all rows are in memory
)
KEYED = int_record(
    "index "  # 0 for a table that has no keys
    "stand_in raises"  # the row of an unknown key, or a negative one; and whether it is an error
)
FEATURE = int_record("table mode padding column")
CALL = int_record(
    "status "  # first, since threads find it by address
    "store features feature_count "
    "ids id_count id_bytes "
    "rows "  # room for the int64 row of each id, if a table of the call is keyed
    "offsets offset_count offset_bytes "
    "bags bag_size "  # bags of each feature; and their size, where there are no offsets
    "sample_bags "  # in a gather of [batch, length] ids, the length; otherwise 1
    "weights out out_stride "
    "parts threads owners "  # owners: each table's thread, or 0 under batch threading
    "team "  # a TEAM, or 0 for the store's own threads
    "done "  # a semaphore, which each worker that took the call posts
    "tallies claims "  # a TALLY for each feature; a word for each part
    "repeats "  # a byte for each bag: whether it has the ids of the bag before it
    "kept"  # at a fixed sample rate, room for the number of sampled pages, and then for those
)
WINDOW = int_record(
    "rows weights room count "  # the address and the weight of each of `count` rows
    "ends bag_count "  # for each bag, the row after its last
    "runs run_count "
    "held"  # see staging.py
)
RUN = int_record(
    "feature bag bags "  # so many bags of a feature from that one on, which are next in the window
    "copies"  # the bags after them that repeat the last
)
TASK = int_record(
    "rows weights first ends bags "  # as in the window, from the row `first` on
    "mode out out_stride "
    "carried "  # the rows that the first bag's result holds already
    "is_cold "  # whether nothing has prefetched the first rows
    "streams"  # whether results should bypass the CPU cache
)
TALLY = int_record("read skipped unrepeated")  # the last leaves out the reads of repeated bags
BUFFER = int_record(
    "lock count skip lookups random "
    "pages "  # like totals, counted from this record; 0 at a fixed sample rate
    "totals",  # a TALLY for each table, since the store was built
    rate=np.float64,
    padding=(np.int64, 16),  # keeps other buffers' fields two cache lines away
)

store_at, feature_at, call_at = map(record_reader, (STORE, FEATURE, CALL))
window_at, run_at, task_at = map(record_reader, (WINDOW, RUN, TASK))
tally_at, buffer_at, keyed_at = map(record_reader, (TALLY, BUFFER, KEYED))


@inline
def load_index(address: int, item_bytes: int, position: int) -> int:
    """Load an int32 or an int64 from one of the caller's arrays."""
    return load_i64(address + 8 * position) if item_bytes == 8 else load_i32(address + 4 * position)


@inline
def bag_start(call: Any, bag: int) -> int:
    """Return the position of a bag's first id, unchecked. Bags are numbered across features."""
    if bag < call.offset_count:
        return load_index(call.offsets, call.offset_bytes, bag)
    return call.id_count if call.offset_count else bag * call.bag_size


@inline
def follows_itself(array: int, item_bytes: int, first: int, count: int) -> bool:
    """Return whether `count` items from `first` on come again right after."""
    start, size = array + first * item_bytes, count * item_bytes
    return same_bytes(start, start + size, size)

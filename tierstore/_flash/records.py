"""The flat records that the compiled parts of a file tier share, and how they name bytes.

A *place* is a table's number and a byte of its rows, in one integer. An *extent* is a run of places
that lie together in one file. A *copy* is a run of places and an address to copy them to. A *piece*
is what a lookup reads for one row: its page, or about 4 KiB of a larger one.
"""

from typing import Any

from numba import types

from tierstore._base.jit import inline
from tierstore._base.raw import I64, caller, int_record, load_i64, pointer, primitive, record_reader

TABLE_SHIFT = 44
MAX_TABLES, MAX_TABLE_BYTES, MAX_EXTENTS = 1 << 18, 1 << TABLE_SHIFT, 1 << 20
OFFSET_MASK = MAX_TABLE_BYTES - 1
ON_FLASH = -(1 << 63)
"""Added to a place, it makes the negative address by which a kernel names a row of the tier."""
SIDE = 1 << 62
"""Added to a place, it names a byte of the other data that a table may have: the scales of a
checkpoint, the hot pages of a save, or the tier's own file with its checksums."""

# Why copies are carried out.
LOOKUP = 0  # takes pieces from those read lately, and adds to them
PROMOTE = 1  # only takes from them
BULK = 2  # leaves them alone, and reads through short gaps, which costs less than another request
WRITE = 3

# How that fails.
READ_ERROR, WRITE_ERROR, TRUNCATED, CHANGED, DAMAGED, FORKED, NO_MEMORY = range(1, 8)

COPY = int_record("place size address")
FILE = int_record(
    "descriptor is_direct "
    "alignment "  # of offsets, sizes and buffers
    "stamp"  # the address of a STAMP, or 0 for a file that needs none
)
STAMP = int_record("size modified_ns changed_ns is_overwritten is_unjudged")
EXTENT = int_record(
    "place size file offset "
    "file_bytes "  # with padding and trailers
    "block_bytes "  # that one checksum covers; 1 if there are none
    "trailer_bytes "  # 4 if each block is followed by its checksum
    "checksums"  # or else the address of a uint32 for each block, or 0
)
TABLE = int_record(
    "size row_bytes page_bytes piece_bytes first_page "
    "lacks_scales "  # its extents hold FP8 values alone
    "scale scale_bytes "  # the bits of the scale of all rows, or the size of each row's own
    "version "  # the address of a count of the writes to it
    "forked_version"  # the only count that a forked child accepts, or -1
)
COUNTERS = int_record("reads read_bytes wait_ns latency_ns errors written_bytes reused")
TIER = int_record(
    "address "  # its own
    "obtain fetch "  # the addresses of `pieces.obtain` and `fetching.fetch`
    "fetch_rows "  # of `fetch` or, if some rows lie without their scales, `pieces.fetch_scaled`
    "check "  # of `files.check_stamps` or, if the file is the tier's own, `pieces.check_versions`
    "modify "  # of `fetching.modify`, if the file is the tier's own
    "tables extents extent_count files counters "
    "index cells frames "  # see `staging`
    "queues queue_count buffers buffer_bytes "  # a buffer for each queue
    "alignment least_slot_bytes "
    "log log_words log_head log_index set_mask "  # see `recent`
    "patch_serial patch_count patch_places patches "  # see `pieces`
    "misses miss_count"  # a ring of the pages that were missed, or 0 to note none
)

copy_at, file_at, extent_at = map(record_reader, (COPY, FILE, EXTENT))
table_at, tier_at = map(record_reader, (TABLE, TIER))
COPY_BYTES = COPY.itemsize
READS, READ_BYTES, WAIT_NS, LATENCY_NS, ERRORS, WRITTEN_BYTES, REUSED = range(
    0, COUNTERS.itemsize, 8
)
_EXTENT_BYTES = EXTENT.itemsize
call_step = caller(4)
"""Calls a step by its address. Each takes its tier's address, some copies, and two more."""


@primitive(types.int64(types.int64))
def load_word(builder: Any, address: Any) -> Any:
    """Load an int64 that no other thread writes, from any address."""
    return builder.load(pointer(builder, address, I64), align=1)


@inline
def table_of(tier: Any, place: int) -> Any:
    """Return the record of the table that a place is in."""
    return table_at(tier.tables, (place & ~SIDE) >> TABLE_SHIFT)


@inline
def find_place(places: int, stride: int, count: int, place: int) -> int:
    """Return which of some ascending places, `stride` bytes apart, is the last up to `place`."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) >> 1
        if load_i64(places + stride * middle) <= place:
            low = middle
        else:
            high = middle
    return low


@inline
def find_extent(tier: Any, place: int) -> int:
    """Return the number of the extent that a place is in."""
    return find_place(tier.extents, _EXTENT_BYTES, tier.extent_count, place)


@inline
def failure(kind: int, extent: int, offset: int, error_number: int) -> int:
    """Return a negative status that holds all that a message needs, so that threads share none."""
    return -((offset >> 12 & 0xFFFFFFFF) << 31 | extent << 11 | error_number << 3 | kind)


def read_failure(status: int) -> tuple[int, int, int, int]:
    """Return the arguments of a `failure`, with the offset in the file rounded down to 4 KiB."""
    return -status & 7, -status >> 11 & MAX_EXTENTS - 1, -status >> 31 << 12, -status >> 3 & 0xFF

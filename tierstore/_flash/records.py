"""The flat records that the compiled parts of a flash tier share, and how they name bytes.

A *span* is a run of bytes in a file, such as one table's rows. A *place* names one byte of one
span, and places sort as bytes lie in a span. A *want* is a run of bytes to be copied from a place.
"""

from typing import Any

from tierstore._base.jit import inline
from tierstore._base.raw import int_record, load_i64, record_reader

SPAN_SHIFT = 44
MAX_SPANS, MAX_SPAN_BYTES = 1 << 18, 1 << SPAN_SHIFT
OFFSET_MASK = MAX_SPAN_BYTES - 1
ON_FLASH = -(1 << 63)
"""Added to a place, it makes the negative address by which a kernel names a row of the tier."""

# What a fetch does with its wants.
READ = 0
BULK = 1  # also reads through short gaps, which costs less than another request
VERIFY = 2  # as BULK, and checks even the blocks that have matched their checksums before
WRITE = 3

# How a fetch fails.
IO_ERROR, TRUNCATED, CHANGED, DAMAGED, NO_MEMORY, WRITE_ERROR = range(1, 7)
_KIND_BITS, _ERRNO_BITS, _BLOCK_SHIFT = 3, 8, 12

WANT = int_record("place size address")
FILE = int_record(
    "descriptor "
    "alignment "  # of offsets, sizes and buffers
    "has_checksums "
    "stamp"  # the address of a STAMP
)
STAMP = int_record("size modified_ns changed_ns links")
SPAN = int_record(
    "file offset size "
    "padded_size "  # with the zeros that its last block includes
    "block_bytes checksums "  # the address of a uint32 for each block, or 0
    "checked "  # the address of a bit for each block: it has matched its checksum
    "row_bytes page_bytes first_page "
    "piece_bytes"  # what a lookup reads for one row: its page, or a part of a large page
)
COUNTERS = int_record("reads read_bytes wait_ns latency_ns errors written_bytes reused")
READER = int_record(
    "queues queue_count buffer_bytes files spans counters fetch"  # the address of that function
)

want_at, file_at, span_at, reader_at = map(record_reader, (WANT, FILE, SPAN, READER))
WANT_BYTES = WANT.itemsize
READS, READ_BYTES, WAIT_NS, LATENCY_NS, ERRORS, WRITTEN_BYTES, REUSED = range(
    0, COUNTERS.itemsize, 8
)


@inline
def span_of(reader: Any, place: int) -> Any:
    """Return the record of the span that a place is in."""
    return span_at(reader.spans, place >> SPAN_SHIFT)


@inline
def is_checked(span: Any, block: int) -> bool:
    """Return whether a block of a span with checksums has matched its own."""
    return load_i64(span.checked + 8 * (block >> 6)) >> (block & 63) & 1 == 1


@inline
def failure(kind: int, place: int, error_number: int) -> int:
    """Return a negative status that holds all that a message needs, so that threads share none."""
    return -((place >> _BLOCK_SHIFT << _ERRNO_BITS | error_number) << _KIND_BITS | kind)


def read_failure(status: int) -> tuple[int, int, int]:
    """Return the kind, the place, rounded down to 4 KiB, and the errno of a `failure`."""
    rest, kind = divmod(-status, 1 << _KIND_BITS)
    block, error_number = divmod(rest, 1 << _ERRNO_BITS)
    return kind, block << _BLOCK_SHIFT, error_number

"""Page-table entries, and the record that tells compiled code where a table's are.

All arenas lie in one range of addresses. An entry is a frame number in units of its table's page
size, so a page starts at ``base + entry * page_bytes`` and no second table is needed to find it.
Entries take 4 bytes, or 8 for a table whose frame numbers could pass 32 bits.
"""

from typing import Any

from tierstore._base.jit import inline
from tierstore._base.raw import (
    acquire_i64,
    acquire_u32,
    int_record,
    record_reader,
    release_i64,
    release_u32,
)

IN_ORDER = -1
"""The entry before a table's first. It has page 0's frame while all others follow that in order,
so that they need no entry, and otherwise 0. Clear it before publishing a move."""

PAGE_TABLE = int_record(
    "rows dim row_bytes page_shift page_bytes first_page "
    "entries entry_bytes base "
    "origin"  # over a file, the negative address of row 0; otherwise 0
)
page_table_at = record_reader(PAGE_TABLE)


@inline
def load_entry(entries: int, entry_bytes: int, page: int) -> int:
    """Load an entry. The page's rows, written before it was published, are then visible."""
    return acquire_u32(entries + 4 * page) if entry_bytes == 4 else acquire_i64(entries + 8 * page)


@inline
def origin_of(table: Any) -> int:
    """Return where row 0 is if the rest follow it in order, or 0."""
    if table.origin:
        return table.origin
    first = load_entry(table.entries, table.entry_bytes, IN_ORDER)
    return first and table.base + first * table.page_bytes


@inline
def publish_entry(table: Any, page: int, entry: int) -> None:
    """Point a page at a frame whose rows are complete, in one atomic store."""
    if table.entry_bytes == 4:
        release_u32(table.entries + 4 * page, entry)
    else:
        release_i64(table.entries + 8 * page, entry)

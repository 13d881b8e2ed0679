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

IN_PLACE = 0
"""The entry of a page that is read from the table's own array. No frame has this number."""

PAGE_TABLE = int_record(
    "origin "  # see `origin_of`; first, since atomics find it by address
    "rows dim row_bytes page_shift page_bytes first_page "
    "entries entry_bytes base "
    "source"  # the address of the table's own rows, or 0 if no tier is in place
)
_PAGE_TABLE_BYTES = PAGE_TABLE.itemsize
page_table_at = record_reader(PAGE_TABLE)


@inline
def load_entry(entries: int, entry_bytes: int, page: int) -> int:
    """Load an entry. The page's rows, written before it was published, are then visible."""
    return acquire_u32(entries + 4 * page) if entry_bytes == 4 else acquire_i64(entries + 8 * page)


@inline
def origin_of(page_tables: int, table_index: int) -> int:
    """Return where row 0 is if the rest follow it in order, so that no entry need be read, or 0.

    That is noted only in a store of one tier, where no page moves until a row is updated.
    """
    return acquire_i64(page_tables + table_index * _PAGE_TABLE_BYTES)


@inline
def forget_origin(page_tables: int, table_index: int) -> None:
    """Have readers use a table's entries from now on. Call this before publishing a move."""
    if origin_of(page_tables, table_index):  # a store would take the line from every reader's cache
        release_i64(page_tables + table_index * _PAGE_TABLE_BYTES, 0)


@inline
def publish_entry(table: Any, page: int, entry: int) -> None:
    """Point a page at a frame whose rows are complete, in one atomic store."""
    if table.entry_bytes == 4:
        release_u32(table.entries + 4 * page, entry)
    else:
        release_i64(table.entries + 8 * page, entry)


@inline
def page_address(table: Any, page: int, entry: int) -> int:
    """Return where a page starts, given its entry."""
    if entry == IN_PLACE:
        return table.source + page * table.page_bytes
    return table.base + entry * table.page_bytes

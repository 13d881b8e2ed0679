"""The geometry of a table: its rows, their size, and how they are cut into pages."""

from dataclasses import dataclass, field, replace

from tierstore._base.checks import check_int
from tierstore._base.errors import InvalidValueError
from tierstore._base.formats import FORMATS, row_format
from tierstore._base.sizes import GIB, ceil_div, format_size, next_power_of_two

MAX_DIM = 1 << 16
MAX_PAGE_BYTES = GIB
MAX_PAGES = (1 << 32) - 1
"""Pages that have an entry in a page table. Their numbers are kept in 32 bits."""

# Smaller pages follow scattered hot rows more closely, but each page costs 13 bytes of metadata.
_LEAST_DEFAULT_PAGE_BYTES = 256
# Over a file only the pages in memory cost any, and these make the fewest reads in equal memory.
_LEAST_FILE_PAGE_BYTES = 32


@dataclass(frozen=True)
class TableShape:
    """All that placement needs to know of a table. Build one with `table_shape`."""

    rows: int
    dim: int
    dtype: str
    page_rows: int
    is_default: bool = field(default=False, compare=False)
    """Whether nobody chose `page_rows`."""

    def over_file(self) -> "TableShape":
        """Return the shape in a store over a file, where the default page is smaller."""
        rows = next_power_of_two(ceil_div(_LEAST_FILE_PAGE_BYTES, self.row_bytes))
        return replace(self, page_rows=rows) if self.is_default else self

    @property
    def row_bytes(self) -> int:
        """The size of one stored row."""
        return FORMATS[self.dtype].row_bytes(self.dim)

    @property
    def total_bytes(self) -> int:
        """The size of all rows."""
        return self.rows * self.row_bytes

    @property
    def pages(self) -> int:
        """The number of pages; the last may be partly empty."""
        return ceil_div(self.rows, self.page_rows)

    @property
    def page_shift(self) -> int:
        """Row ``r`` lies in the table's page ``r >> page_shift``."""
        return self.page_rows.bit_length() - 1

    @property
    def page_bytes(self) -> int:
        """What one page takes of a tier. A table smaller than a page gets a smaller page."""
        return min(self.page_rows, next_power_of_two(self.rows)) * self.row_bytes


def table_shape(rows: int, dim: int, dtype: str, page_rows: int | None = None) -> TableShape:
    """Return a checked shape, with the default page size if `page_rows` is None."""
    rows, dim = check_int("rows", rows, 0), check_int("dim", dim, 1, MAX_DIM)
    row_bytes = row_format(dtype).row_bytes(dim)
    if is_default := page_rows is None:
        page_rows = next_power_of_two(ceil_div(_LEAST_DEFAULT_PAGE_BYTES, row_bytes))
    page_rows = check_int("page_rows", page_rows, 1, 1 << 40)
    if page_rows != next_power_of_two(page_rows):
        raise InvalidValueError(f"page_rows must be a power of two, not {page_rows}")
    shape = TableShape(rows, dim, dtype, page_rows, is_default)
    if shape.page_bytes > MAX_PAGE_BYTES:
        raise InvalidValueError(
            f"page_rows={page_rows} makes pages of {format_size(shape.page_bytes)}; "
            f"the limit is {format_size(MAX_PAGE_BYTES)}"
        )
    return shape

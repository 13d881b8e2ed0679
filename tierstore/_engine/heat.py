"""Heat on its way from one policy to another, as through a save or a reload.

It is read a chunk at a time, and may list only some pages, so it needs no array for a whole model.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._engine.protocol import Layout

Ints = NDArray[np.int64]
CHUNK_PAGES = 1 << 15


@dataclass(frozen=True, eq=False)
class TableHeat:
    """The heat of `count` pages of one table. Any other page has none."""

    page_rows: int
    count: int
    dtype: np.dtype[Any]
    read: Callable[[int, int], tuple[Ints, NDArray[Any]]]
    """Returns a range of the listed pages, and their heat. If all are listed, they are in order."""

    @classmethod
    def of(cls, page_rows: int, values: NDArray[Any], pages: Ints | None = None) -> Self:
        """Take arrays. With no `pages`, the values are those of the first pages."""

        def read(start: int, stop: int) -> tuple[Ints, NDArray[Any]]:
            listed = np.arange(start, stop) if pages is None else pages[start:stop]
            return listed, values[start:stop]

        return cls(page_rows, len(values), values.dtype, read)

    def by_page(self, pages: int) -> NDArray[Any]:
        """Return the heat of each of the table's pages."""
        values = np.zeros(pages, self.dtype)
        for listed, chunk in self.chunks(self.page_rows, pages):
            values[listed] = chunk
        return values

    def chunks(self, page_rows: int, end: int) -> Iterator[tuple[Ints, NDArray[Any]]]:
        """Yield the heat of pages of another size, up to page `end`. Larger ones may repeat."""
        parts = min(max(self.page_rows // page_rows, 1), max(end, 1))
        step = max(CHUNK_PAGES // parts, 1)
        for start in range(0, self.count, step):
            pages, values = self.read(start, min(start + step, self.count))
            if page_rows != self.page_rows:
                firsts = pages * self.page_rows // page_rows
                pages, values = (firsts[:, None] + np.arange(parts)).ravel(), values.repeat(parts)
            if pages.max() >= end:
                pages, values = pages[pages < end], values[pages < end]
            yield pages, values


Heat = Mapping[str, TableHeat]


def heat_by_table(layout: Layout, values: NDArray[Any]) -> Heat:
    """Return the heat of all of a layout's pages, which `values` go on holding."""
    parts = np.split(values, layout.page_offsets[1:-1])
    page_rows = layout.page_rows.tolist()
    return dict(zip(layout.table_names, map(TableHeat.of, page_rows, parts), strict=True))


def heat_chunks(layout: Layout, heat: Heat) -> Iterator[tuple[int, Ints, NDArray[Any]]]:
    """Yield a table's number, some of its pages in a layout, and their heat."""
    page_rows, pages = layout.page_rows, layout.table_pages
    for table, name in enumerate(layout.table_names):
        if name in heat:
            for chunk in heat[name].chunks(int(page_rows[table]), int(pages[table])):
                yield table, *chunk


def heat_dtype(heat: Heat) -> np.dtype[Any]:
    """Return one of four types that loses nothing: heat may be a count, or a time of last use."""
    dtype = np.result_type(*{table.dtype for table in heat.values()} or [np.float32])
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)


def heat_by_page(layout: Layout, heat: Heat) -> NDArray[Any]:
    """Return `Layout.heat`. A page that is larger than before is as hot as its hottest part."""
    values = np.zeros(layout.page_count, heat_dtype(heat))
    for table, pages, chunk in heat_chunks(layout, heat):
        own = values[layout.page_offsets[table] :]
        if layout.page_rows[table] > heat[layout.table_names[table]].page_rows:
            np.maximum.at(own, pages, chunk)
        else:
            own[pages] = chunk
    return values

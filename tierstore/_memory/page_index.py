"""The page table of a store over a file, whose size follows the memory and not the model.

Each table has some *sets*, and a set is one cache line of eight *cells*. A cell names a page by a
tag, and holds that page's entry, which is 0 unless the page is in memory. A page that no cell names
is read from the file. Page ``p`` has the tag ``p // sets``, and its set follows from the tag and
the remainder, so tag and set give the page back.

Tag and entry share a word, so a reader never sees one page's tag with another's frame. A tag is
changed only while its entry is 0. To lay the sets out anew, the owner makes a version word odd,
and a reader that sees it change takes the page to be in the file, which has every row.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError
from tierstore._base.jit import inline, jit
from tierstore._base.raw import (
    I64,
    acquire_i64,
    address_of,
    atomic_add,
    pointer,
    primitive,
    store_i64,
)
from tierstore._base.sizes import CACHE_LINE_BYTES, ceil_div, round_up

Ints = NDArray[np.int64]

WAYS = 8
ENTRY_BITS = 44
ENTRY_MASK = (1 << ENTRY_BITS) - 1
NO_CELL = -1
MOST_PAGES_A_SET = 1 << (63 - ENTRY_BITS)
"""Or a tag would not fit in its cell."""
_HALF_WORD = 0xFFFF_FFFF
_CELLS = ir.VectorType(I64, WAYS)


def index_bytes(tables: int, sets: int) -> int:
    """Return the size of an index: the version, a word for each table, and the sets."""
    return round_up(8 * (1 + tables), CACHE_LINE_BYTES) + sets * CACHE_LINE_BYTES


def sets_for(pages: Any) -> Any:
    """Return the sets that name so many pages. An odd number spreads ids of an even stride."""
    return ceil_div(pages, WAYS) | 1


class PageIndex:
    """An index in some memory that starts as zeros. Pages are numbered within their tables.

    `allocate` is told how many bytes of `words` are to be used from now on.
    """

    def __init__(self, words: Ints, tables: int, allocate: Callable[[int], object] = int) -> None:
        self._allocate = allocate
        first_cell = index_bytes(tables, 0) // 8
        self.address, self.cells = address_of(words), words[first_cell:]
        self._places = words[1 : 1 + tables]  # one word each, so that none is read half written

    @property
    def sets(self) -> Ints:
        """How many each table has."""
        return self._places & _HALF_WORD

    @property
    def cell_offsets(self) -> Ints:
        """Each table's first cell, and the end of the last table's."""
        return WAYS * np.append(0, self.sets.cumsum())

    def find(self, table: int, pages: Ints) -> Ints:
        """Return the cell that names each page, or `NO_CELL`."""
        cells = np.array(pages, np.int64)
        _find(address_of(self.cells), self._places[table], cells)
        return cells

    def pages_of(self, table: int, cells: Ints) -> Ints:
        """Return the page that each cell names."""
        pages = np.array(cells, np.int64)
        _name(address_of(self.cells), self._places[table], pages)
        return pages

    def place(self, table: int) -> int:
        """Return the word that says where a table's sets are, as `set_of` takes it."""
        return int(self._places[table])

    @contextlib.contextmanager
    def laid_out(self, sets: Ints) -> Iterator[None]:
        """Give the tables so many sets, which name their first pages and hold no entries.

        No reader believes the index until the block ends.
        """
        if WAYS * sets.sum() > len(self.cells):
            raise CapacityError("the index has no addresses for so many pages: a reload makes more")
        self._allocate(index_bytes(len(sets), int(sets.sum())))
        _next_version(self.address)
        try:
            self._places[:] = (sets.cumsum() - sets) << 32 | sets
            self.cells[: WAYS * sets.sum()].reshape(-1, WAYS)[:] = np.arange(WAYS) << ENTRY_BITS
            yield
        finally:
            _next_version(self.address)


@inline
def divide(value: int, divisor: int, inverse: float) -> tuple[int, int]:
    """Return ``divmod``, for values under 2^50. Some CPUs take 90 cycles to divide integers."""
    quotient = np.int64((value + 0.5) * inverse)
    return quotient, value - quotient * divisor  # type: ignore[return-value]


@inline
def place_of(index: int, table: int) -> int:
    """Return `PageIndex.place`, for the index at an address."""
    return acquire_i64(index + 8 * (1 + table))


@inline
def sets_at(place: int) -> tuple[int, int]:
    """Return a table's first set, and their number."""
    return place >> 32, place & _HALF_WORD


@inline
def _turn(tag: int, sets: int) -> int:
    """Return how far the pages of a tag are rotated among the sets. The first eight are not."""
    return ((tag >> 3) * 0x9E3779B1 & _HALF_WORD) * sets >> 32


@inline
def set_of(page: int, sets: int, inverse: float) -> tuple[int, int]:
    """Return a page's set among its table's, and its tag. `inverse` is ``1 / sets``."""
    tag, rest = divide(page, sets, inverse)
    rest += _turn(tag, sets)
    return rest - sets * (rest >= sets), tag


@primitive(types.int64(types.int64, types.int64))
def likely_way(builder: Any, address: Any, tag: Any) -> Any:
    """Return which cell of the set at `address` has a tag, or 0. The caller loads it to be sure."""
    cells = builder.load(pointer(builder, address, _CELLS), align=8)
    wanted = builder.insert_element(_CELLS(None), tag, I64(0))
    wanted = builder.shuffle_vector(wanted, wanted, ir.VectorType(ir.IntType(32), WAYS)(None))
    matches = builder.icmp_signed("==", builder.lshr(cells, _CELLS([ENTRY_BITS] * WAYS)), wanted)
    lanes = builder.zext(builder.bitcast(matches, ir.IntType(WAYS)), I64)
    return builder.and_(builder.cttz(lanes, ir.IntType(1)(0)), I64(WAYS - 1))


@inline
def cell_of(cells: int, own_set: int, tag: int) -> int:
    """Return the cell of a set that has a tag, or `NO_CELL`."""
    cell = WAYS * own_set + likely_way(cells + CACHE_LINE_BYTES * own_set, tag)
    return cell if acquire_i64(cells + 8 * cell) >> ENTRY_BITS == tag else NO_CELL


@inline
def rename(cells: int, cell: int, tag: int) -> None:
    """Have a cell whose page is not in memory name another."""
    store_i64(cells + 8 * cell, tag << ENTRY_BITS)


@jit
def _find(cells: int, place: int, pages: Ints) -> None:
    first, sets = sets_at(place)
    for index in range(len(pages)):
        own_set, tag = set_of(pages[index], sets, 1 / sets)
        pages[index] = cell_of(cells, first + own_set, tag)


@jit
def _name(cells: int, place: int, numbers: Ints) -> None:
    first, sets = sets_at(place)
    for index, cell in enumerate(numbers):
        tag = acquire_i64(cells + 8 * cell) >> ENTRY_BITS
        numbers[index] = tag * sets + (cell // WAYS - first - _turn(tag, sets)) % sets


@jit
def _next_version(address: int) -> None:
    atomic_add(address, 1)

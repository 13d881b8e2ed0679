"""Turns a *block* of ids into the addresses of their rows, in vector registers.

Each id is loaded and checked once, here, and only its address is relied on afterwards: the caller
may be changing its array.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from tierstore._base.entries import IN_PLACE, origin_of, page_table_at
from tierstore._base.jit import inline
from tierstore._base.raw import I32, I64, call_named, pointer, primitive
from tierstore._kernels.decoders import constant, splat
from tierstore._kernels.records import store_at

BLOCK_IDS = 16
_WORDS = ir.VectorType(I64, BLOCK_IDS)


class Locator(NamedTuple):
    """What it takes to find the rows of a feature's ids."""

    ids: int
    id_bytes: int
    stop: int
    """The position after the last id."""
    rows: int
    padding: int
    no_row: int
    """The address that an id gets if it is padding, out of range or past `stop`."""
    located: int
    """Where the address of the row at position 0 would be, if they were located beforehand."""
    entries: int
    """Or 0, if the rows are located, or lie in order from `source`."""
    entry_bytes: int
    page_shift: int
    page_bytes: int
    row_bytes: int
    base: int
    source: int


@inline
def new_locator(
    call: Any, feature: Any, stop: int, no_row: int, located: int, sizes: tuple[int, int]
) -> Locator:
    """Return the locator for a feature's ids, up to `stop`.

    `sizes` are the least and the most bytes that a row can have. LLVM folds what follows from them.
    """
    page_tables = store_at(call.store, 0).page_tables
    table, origin = page_table_at(page_tables, feature.table), origin_of(page_tables, feature.table)
    return Locator(
        call.ids,
        call.id_bytes,
        stop,
        table.rows,
        feature.padding,
        no_row,
        located,
        0 if origin or located else table.entries,
        table.entry_bytes,
        table.page_shift & 63,
        table.page_bytes,
        min(max(table.row_bytes, sizes[0]), sizes[1]),
        table.base,
        origin or table.source,
    )


def _either(
    builder: Any, condition: Any, usual: Callable[[], Any], other: Callable[[], Any]
) -> Any:
    """Emit a branch between two ways to a vector of words."""
    result = cgutils.alloca_once(builder, _WORDS)
    with builder.if_else(condition, likely=True) as ways:
        for way, emit in zip(ways, (usual, other), strict=True):
            with way:
                builder.store(emit(), result)
    return builder.load(result)


def _load_words(builder: Any, array: Any, element: Any, position: Any, mask: Any) -> Any:
    """Load a block of integers, and touch none that `mask` leaves out."""
    kind = ir.VectorType(element, BLOCK_IDS)
    first = builder.gep(pointer(builder, array, element), [position])
    arguments = [builder.bitcast(first, kind.as_pointer()), I32(1), mask, kind(None)]
    values = call_named(builder, f"llvm.masked.load.v{BLOCK_IDS}{element}.p0", kind, arguments)
    return values if element is I64 else builder.sext(values, _WORDS)


def _before(builder: Any, stop: Any, position: Any) -> Any:
    """Emit which ids of the block at `position` lie before `stop`."""
    left = splat(builder, builder.sub(stop, position), BLOCK_IDS)
    return builder.icmp_signed("<", _WORDS(list(range(BLOCK_IDS))), left)


def load_ids(builder: Any, ids: Any, id_bytes: Any, position: Any, mask: Any) -> Any:
    """Emit a block of the caller's ids, as words."""
    return _either(
        builder,
        builder.icmp_signed("==", id_bytes, I64(8)),
        lambda: _load_words(builder, ids, I64, position, mask),
        lambda: _load_words(builder, ids, I32, position, mask),
    )


def _load_entries(builder: Any, entries: Any, element: Any, pages: Any, room: Any) -> Any:
    """Load each entry as `load_entry` does. A gather instruction is very slow on some CPUs."""
    # Going through memory takes half the instructions of taking the vector apart.
    builder.store(pages, pointer(builder, room, _WORDS), align=8)
    words, found = pointer(builder, room, I64), ir.VectorType(element, BLOCK_IDS)(None)
    for lane in range(BLOCK_IDS):
        page = builder.load_atomic(builder.gep(words, [I64(lane)]), "monotonic", 8)
        place = builder.gep(pointer(builder, entries, element), [page])
        entry = builder.load_atomic(place, "acquire", element.width // 8)
        found = builder.insert_element(found, entry, I32(lane))
    return found if element is I64 else builder.zext(found, _WORDS)


def _through_pages(builder: Any, locator: Locator, ids: Any, room: Any) -> Any:
    """Emit the addresses of rows, each of which the table has."""

    def each(value: Any) -> Any:
        return splat(builder, value, BLOCK_IDS)

    def small(words: Any) -> Any:
        """Tell LLVM that the words fit in 32 bits, which multiply several times as fast."""
        return builder.and_(words, constant(I64, BLOCK_IDS, 0xFFFF_FFFF))

    shift, page_bytes = each(locator.page_shift), small(each(locator.page_bytes))
    pages = builder.lshr(ids, shift)
    in_page = builder.sub(ids, builder.shl(pages, shift))
    in_source = builder.add(each(locator.source), builder.mul(small(pages), page_bytes))

    def by_entries(element: Any) -> Any:
        entries = _load_entries(builder, locator.entries, element, pages, room)
        in_frame = builder.add(each(locator.base), builder.mul(entries, page_bytes))
        is_in_place = builder.icmp_signed("==", entries, constant(I64, BLOCK_IDS, IN_PLACE))
        return builder.select(is_in_place, in_source, in_frame)

    is_narrow = builder.icmp_signed("==", locator.entry_bytes, I64(4))
    starts = _either(
        builder,
        builder.icmp_signed("!=", locator.entries, I64(0)),
        lambda: _either(builder, is_narrow, lambda: by_entries(I32), lambda: by_entries(I64)),
        lambda: in_source,
    )
    return builder.add(starts, builder.mul(small(in_page), small(each(locator.row_bytes))))


_LOCATOR = types.NamedUniTuple(types.int64, len(Locator._fields), Locator)  # type: ignore[attr-defined]


@primitive(types.void(_LOCATOR, types.int64, types.int64))
def guess_entries(builder: Any, fields: Any, position: Any, target: Any) -> None:
    """Write the address of each id's entry at `target`, unchecked and so only for a prefetch."""
    locator = Locator(*cgutils.unpack_tuple(builder, fields))
    # With no entries, each lane gets `no_row`: an unmapped address would cost a page walk.
    has_entries = builder.icmp_signed("!=", locator.entries, I64(0))
    is_id = _before(builder, builder.select(has_entries, locator.stop, I64(0)), position)
    ids = load_ids(builder, locator.ids, locator.id_bytes, position, is_id)
    entry_shift = builder.cttz(locator.entry_bytes, ir.IntType(1)(1))
    pages = builder.lshr(ids, splat(builder, locator.page_shift, BLOCK_IDS))
    offsets = builder.shl(pages, splat(builder, entry_shift, BLOCK_IDS))
    entries = builder.select(has_entries, locator.entries, locator.no_row)
    addresses = builder.add(splat(builder, entries, BLOCK_IDS), offsets)
    builder.store(addresses, pointer(builder, target, _WORDS), align=8)


@primitive(types.int64(_LOCATOR, types.int64, types.int64))
def locate_block(builder: Any, fields: Any, position: Any, target: Any) -> Any:
    """Write an address at `target` for each of a block of ids, and count those out of range."""
    locator, zeros = Locator(*cgutils.unpack_tuple(builder, fields)), _WORDS(None)

    def each(value: Any) -> Any:
        return splat(builder, value, BLOCK_IDS)

    is_id = _before(builder, locator.stop, position)
    ids = load_ids(builder, locator.ids, locator.id_bytes, position, is_id)
    in_range = builder.icmp_unsigned("<", ids, each(locator.rows))
    rows = _either(
        builder,
        builder.icmp_signed("==", locator.located, I64(0)),
        lambda: _through_pages(builder, locator, builder.select(in_range, ids, zeros), target),
        lambda: _load_words(builder, locator.located, I64, position, is_id),
    )
    has_row = builder.and_(builder.and_(is_id, in_range), builder.icmp_signed("!=", rows, zeros))
    has_row = builder.and_(has_row, builder.icmp_signed("!=", ids, each(locator.padding)))
    rows = builder.select(has_row, rows, each(locator.no_row))
    builder.store(rows, pointer(builder, target, _WORDS), align=8)
    is_bad = builder.bitcast(builder.and_(is_id, builder.not_(in_range)), ir.IntType(BLOCK_IDS))
    return builder.ctpop(builder.zext(is_bad, I64))

"""The steps of a reload: opening its source, streaming, and what is left of the old model."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tierstore._base.errors import InvalidTypeError, InvalidValueError
from tierstore._base.formats import Packed
from tierstore._engine.engine import common_tables
from tierstore._engine.heat import Heat, TableHeat
from tierstore._store.keyed import Keys
from tierstore._store.owner.epochs import Epochs
from tierstore._store.owner.generation import Generation
from tierstore._store.owner.loading import for_each_chunk
from tierstore._store.owner.updates import Updates, check_writable
from tierstore._store.saving import ModelState, read_store
from tierstore._store.segment.segment import Segment
from tierstore._store.table import Table, check_tables
from tierstore._store.tier import Tier


@contextlib.contextmanager
def opened(
    source: object, tiers: Sequence[Tier]
) -> Iterator[tuple[Mapping[str, Table], Heat | None, ModelState | None]]:
    """Yield the tables of a save or of a mapping, and any heat and state saved with them."""
    if isinstance(source, str | bytes | os.PathLike):
        with read_store(source, direct=tiers[-1].direct) as saved:
            yield saved.tables, saved.heat, saved.read_state()
    elif isinstance(source, Mapping):
        yield check_tables(source), None, None
    else:
        raise InvalidTypeError(
            f"source must be a save's path or map names to tables, and is a {type(source).__name__}"
        )


def carried_heat(epochs: Epochs, tables: Mapping[str, Table], saved_heat: Heat | None) -> Heat:
    """Return the new tables' heat: that of the same rows if their table was read, or as saved."""
    heat, earlier = epochs.heat(or_tiers=True), epochs.generation
    assert heat is not None
    carried, segment = dict(saved_heat or {}), earlier.segment
    lookups = segment.buffers.totals()[0] + segment.counters["earlier_lookups"]
    for name, was_read in zip(segment.shapes, lookups, strict=True):
        if name in tables and (saved_heat is None or was_read):
            carried[name], keys = heat[name], tables[name]._keys
            if keys is not None and name in earlier.indexes:
                carried[name] = _rekeyed(heat[name], segment, name, keys)
    return carried


def carry_counts(earlier: Segment, later: Segment) -> None:
    """Have a generation's counters go on from another's, by table name."""
    ours, theirs = common_tables(list(later.shapes), list(earlier.shapes))
    later.counters["policy_hangs"] = earlier.counters["policy_hangs"]
    for name in ("rows_updated", "reported_lookups", "earlier_lookups", "earlier_skipped"):
        later.counters[name][ours] = earlier.counters[name][theirs]
    if later.file_tier is not None and earlier.file_tier is not None:
        later.file_tier.inherit(earlier.file_tier)
    later.counters["earlier_updated"] = later.counters["rows_updated"]


class Replaced:
    """A generation that is no longer served, and that attached processes may still be reading."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self._carried = np.zeros((2, len(generation.shapes)), np.int64)

    def carry_lookups(self, later: Segment) -> None:
        """Add to a later generation's counts the lookups that none has yet been given."""
        segment = self.generation.segment
        totals = np.stack(segment.buffers.totals())
        new, self._carried = totals - self._carried, totals
        ours, theirs = common_tables(list(later.shapes), list(segment.shapes))
        later.counters["earlier_lookups"][ours] += new[0, theirs]
        later.counters["earlier_skipped"][ours] += new[1, theirs]

    def try_to_free(self, serving: Segment) -> bool:
        """Give the memory back if no process is attached, and return whether that was so."""
        segment = self.generation.segment
        segment.readers.close_gate()
        is_free = segment.readers.try_to_free()
        self.carry_lookups(serving)
        if is_free:
            if segment.manifest.is_shared:  # an idle forked child still has the file open
                for region in segment.large_regions:
                    region.release()
            self.generation.close()
        return is_free


def stream(
    generation: Generation,
    tables: Mapping[str, Table],
    updates: Updates,
    check_open: Callable[[], None],
) -> None:
    """Write tables over those being served, having first read all of them to find any damage."""
    check_writable(generation, "reloaded with atomic=False")
    serving = generation.segment.tables
    if set(tables) != set(serving):
        odd = min(set(tables) ^ set(serving))
        raise InvalidValueError(
            f"atomic=False needs the same tables, and {odd!r} is only in the "
            f"{'new' if odd in tables else 'old'} model"
        )
    for name, table in tables.items():
        for field, new in dataclasses.asdict(table._info).items():
            if field != "page_rows" and new != (old := getattr(serving[name], field)):
                raise InvalidValueError(
                    f"atomic=False needs tables of the same shape, and {name!r} has {field} "
                    f"{new!r} in place of {old!r}"
                )
    names = list(tables)

    def write(index: int, start: int, packed: Packed) -> None:
        name, stop = names[index], start + len(packed)
        if (keys := tables[name]._keys) is None:
            return updates.write(name, np.arange(start, stop), packed)
        # Each key keeps the row that it has here, whichever it has in the source.
        own_keys, rows = keys.read(start, stop)
        updates.write_keys(name, own_keys, packed[rows - start])
        if stop > keys.max_rows:  # the row that stands in
            updates.write(name, np.array([keys.max_rows]), packed[-1:])

    keys = {name: table._keys.read_all()[0] for name, table in tables.items() if table._keys}
    for_each_chunk("checking", tables, check_open)
    counters = generation.segment.counters
    counters["partly_reloaded"] = True
    try:
        with updates.settling():
            while keys:
                updates.keep_keys(*keys.popitem())
            for_each_chunk("reloading", tables, check_open, write)
    except Exception as error:
        note = "the reload stopped part-way, so rows are of two models until another succeeds"
        if isinstance(error, OSError) and error.strerror:
            error.strerror += f"; {note}"
        else:
            error.args = (f"{error}; {note}",)
        raise
    counters["earlier_updated"], counters["partly_reloaded"] = counters["rows_updated"], False


def _rekeyed(heat: TableHeat, earlier: Segment, name: str, keys: Keys) -> TableHeat:
    """Return the heat of a keyed table's new rows, each as its key's page had."""
    shape = earlier.shapes[name]
    by_page = heat.by_page(shape.pages)
    own_keys, rows = keys.read_all()
    old_rows = earlier.keys.find(name, own_keys)
    return TableHeat.of(
        1, by_page[old_rows[old_rows >= 0] >> shape.page_shift], rows[old_rows >= 0]
    )

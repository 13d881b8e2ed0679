"""One part of a saved store, loaded into a store of its own."""

import functools
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tierstore._base.errors import FileFormatError
from tierstore._base.formats import Packed
from tierstore._base.sizes import MIB
from tierstore._shards.bags import Floats, Ints
from tierstore._shards.partition import Partition, TablePartition
from tierstore._shards.splitter import Request
from tierstore._shards.stats import Report
from tierstore._store import internal
from tierstore._store.saving import SavedStore, read_store
from tierstore._store.store import Store
from tierstore._store.table import Table
from tierstore._store.tier import Tier

_WINDOW_BYTES = 4 * MIB


@dataclass(frozen=True)
class ShardSpec:
    """All that is needed to load a shard, at first and after a crash."""

    path: str
    fingerprint: str
    partition: Partition
    part: int
    tiers: tuple[Tier, ...] | None
    policy: Any
    options: Mapping[str, Any]


class Shard:
    """Answers requests from its own rows, which it loads at the first call."""

    def __init__(self, spec: ShardSpec) -> None:
        self._spec = spec

    def ping(self) -> None:
        """Answer without loading."""

    def pool(self, request: Request) -> Floats:
        """Return the partial result of each bag of `request`."""
        store, names, dims = self._loaded
        answer = np.empty(dims[request.features[:, 0]] @ request.features[:, 2], np.float32)
        position = 0
        for run in request.runs():
            shape = len(run.offsets) - 1, dims[run.table]
            out = answer[position : position + shape[0] * shape[1]].reshape(shape)
            store.lookup(
                names[run.table],
                run.rows,
                run.offsets[:-1],
                mode=run.mode,
                per_sample_weights=run.weights,
                out=out,
            )
            position += out.size
        return answer

    def report(self) -> Report:
        """Return where the shard runs, and the statistics of its store."""
        return Report(socket.gethostname(), os.getpid(), self._loaded[0].stats())

    def rebalance(self) -> None:
        """Run one epoch of the shard's policy."""
        self._loaded[0].rebalance()

    def placement(self, table: str) -> np.ndarray:
        """Return the tier of each row that the shard holds of `table`."""
        return self._loaded[0].placement(table)

    def close(self) -> None:
        """Give the memory back, where the process lives on."""
        if "_loaded" in vars(self):
            self._loaded[0].close()

    @functools.cached_property
    def _loaded(self) -> tuple[Store, list[str], Ints]:
        spec = self._spec
        with read_store(spec.path, in_place=bool(spec.tiers and spec.tiers[-1].in_place)) as saved:
            if saved.fingerprint != spec.fingerprint:
                raise FileFormatError(
                    f"{spec.path} is no longer the save that was opened, so shard {spec.part} "
                    "would serve other rows than the rest: open the store again"
                )
            pieces = zip(saved.tables.items(), spec.partition.tables, strict=True)
            tables = {name: _own_rows(table, cut, spec.part) for (name, table), cut in pieces}
            heat = _own_heat(saved, spec.partition, spec.part)
            store = internal.assemble(tables, spec.tiers, spec.policy, heat=heat, **spec.options)
        return store, list(tables), np.array([t.shape.dim for t in tables.values()], np.int64)


def _own_rows(table: Table, cut: TablePartition, part: int) -> Table:
    """Return the part's rows of `table`. Padding ids never reach a shard, so it has none."""
    shape = replace(table.shape, rows=int(cut.part_rows[part]))

    def read(start: int, stop: int) -> Packed:
        out = np.empty((stop - start, shape.row_bytes), np.uint8)
        return _pick(table.packed_rows, cut.rows_of(part, start, stop), out)

    source = None
    if table._source is not None:  # in place, where the part has all rows or none
        source = table._source[: shape.rows]
    return Table._from_reader(shape, read, mode="sum", padding_idx=None, source=source)


def _own_heat(saved: SavedStore, partition: Partition, part: int) -> Floats | None:
    """Return the heat of the part's pages: each row brings its share of its saved page's."""
    if saved.read_heat(0, 0) is None:
        return None
    pieces, first_page = [], 0
    for table, cut in zip(saved.tables.values(), partition.tables, strict=True):
        shape, rows = table.shape, int(cut.part_rows[part])
        step = max(MIB, shape.page_rows)
        for start in range(0, rows, step):
            pages = cut.rows_of(part, start, min(start + step, rows)) >> shape.page_shift
            heat = _pick(saved.read_heat, first_page + pages, np.empty(len(pages)))
            firsts = np.arange(0, len(pages), shape.page_rows)
            pieces.append(np.add.reduceat(heat, firsts) / np.diff(firsts, append=len(pages)))
        first_page += shape.pages
    return np.concatenate([np.empty(0), *pieces]).astype(np.float32)


def _pick(read: Any, wanted: Ints, out: np.ndarray) -> np.ndarray:
    """Fill `out` with the `wanted` items of ``read(start, stop)``, one small window at a time."""
    order = np.argsort(wanted, kind="stable")
    wanted, window, done = wanted[order], max(_WINDOW_BYTES // max(out[:1].nbytes, 1), 1), 0
    while done < len(wanted):
        first = int(wanted[done])
        end = int(np.searchsorted(wanted, first + window))
        out[order[done:end]] = read(first, int(wanted[end - 1]) + 1)[wanted[done:end] - first]
        done = end
    return out

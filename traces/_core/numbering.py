"""Giving each id its row, and counting the rows that a trace touches."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tierstore.traces._core.blocks import Bags, Block, Ints, count_lookups
from tierstore.traces._core.declarations import Declaration
from tierstore.traces._core.hashing import KeyIndex, RowSet
from tierstore.traces._core.trace import TraceTable


class Numbering:
    """Sees a trace once, in order, and then knows its tables.

    A table of declared size arrives as row numbers. Any other arrives as keys, which `add`
    numbers as first seen and `to_rows` then shuffles: left in that order, the hot rows would lie
    side by side and flatter every page size.
    """

    def __init__(self, feature_tables: Sequence[Declaration]) -> None:
        index_of = {table: index for index, table in enumerate(dict.fromkeys(feature_tables))}
        self.features = tuple(index_of[table] for table in feature_tables)
        self.samples = self.lookups = 0
        self._tables = list(index_of)
        self._seen = [KeyIndex() if t.rows is None else RowSet(t.rows) for t in self._tables]
        self._readers: list[list[int]] = [[] for _ in self._tables]
        for feature, table in enumerate(self.features):
            self._readers[table].append(feature)
        self._shuffles: dict[int, Ints] = {}

    def add(self, block: Block) -> Block:
        """Count `block`, and return it with each key replaced by its number."""
        self.samples += block[0].samples
        self.lookups += count_lookups(block)
        numbered = list(block)
        for seen, features in zip(self._seen, self._readers, strict=True):
            if isinstance(seen, RowSet):
                for feature in features:
                    seen.add(block[feature].ids)
            else:
                numbers = _number(seen, [block[feature] for feature in features])
                for feature, ids in zip(features, numbers, strict=True):
                    numbered[feature] = Bags(block[feature].offsets, ids)
        return numbered

    def finish(self, seed: int) -> tuple[TraceTable, ...]:
        """Choose the rows, and return the tables."""
        tables = []
        for index, (table, seen) in enumerate(zip(self._tables, self._seen, strict=True)):
            found = TraceTable(
                table.name, len(seen), table.dim, table.dtype, table.page_rows, False, len(seen)
            )
            if table.rows is None:
                self._shuffles[index] = np.random.default_rng([seed, index]).permutation(len(seen))
            else:
                found = dataclasses.replace(found, rows=table.rows, declared=not table.lower_bound)
            tables.append(found)
        self._seen = []
        return tuple(tables)

    def to_rows(self, block: Block) -> Block:
        """Return a block that `add` returned, with row numbers throughout."""
        return [
            Bags(bags.offsets, self._shuffles[table][bags.ids]) if table in self._shuffles else bags
            for bags, table in zip(block, self.features, strict=True)
        ]


def _number(index: KeyIndex, features: list[Bags]) -> list[Ints]:
    if len(features) == 1:
        return [index.add(features[0].ids)]
    # Sample by sample, or the numbers would depend on where the blocks happen to be cut.
    samples = np.concatenate([np.arange(bags.samples).repeat(bags.lengths) for bags in features])
    keys, order = np.concatenate([bags.ids for bags in features]), samples.argsort(kind="stable")
    keys[order] = index.add(keys[order])
    return np.split(keys, np.cumsum([len(bags.ids) for bags in features])[:-1])

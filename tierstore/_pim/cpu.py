"""The rival of the banks: the modelled host, with every table in its first tier."""

import numpy as np

from tierstore._engine.counts import PageCounts
from tierstore._engine.engine import Traffic
from tierstore._engine.protocol import Layout
from tierstore._planning.cost_model import CostModel
from tierstore._shards.bags import Bags, Ints
from tierstore.hardware import Profile


class Cpu:
    """Prices batches as a replay would, with one row in each page."""

    def __init__(self, profile: Profile, rows: Ints, row_bytes: Ints) -> None:
        self._first_rows = np.concatenate([[0], np.cumsum(rows)])
        self._row_bytes = row_bytes
        layout = Layout(
            table_names=tuple(map(str, range(len(rows)))),
            page_offsets=self._first_rows,
            page_bytes=row_bytes,
            row_bytes=row_bytes,
            capacity_bytes=np.array([rows @ row_bytes]),
        )
        self._model = CostModel(profile, layout)

    def time_ns(self, bags: Bags) -> float:
        """Return the modelled time of a batch, which also warms the CPU cache."""
        tables = [feature.table for feature in bags.features]
        firsts = np.repeat(self._first_rows[tables], np.diff(bags.offsets[:: bags.samples]))
        pages, counts = np.unique(firsts + bags.rows, return_counts=True)
        table_of = np.searchsorted(self._first_rows, pages, "right") - 1
        lookups = np.bincount(table_of, counts, len(self._row_bytes))[:, None].astype(np.float64)
        traffic = Traffic(
            counts=PageCounts(pages, counts, len(bags.rows)),
            tables=table_of,
            tiers=np.zeros(len(pages), np.uint8),
            lookups=lookups,
            read_bytes=self._row_bytes @ lookups,
            migration_bytes=np.zeros(1, np.int64),
        )
        self._model.latency_ns(traffic)
        return self._model.last.seconds * 1e9

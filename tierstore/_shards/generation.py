"""One save as its shards serve it: checked requests in, whole results out."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import TierStoreError
from tierstore._shards.bags import Bags, Feature, Floats, merge_repeats
from tierstore._shards.fleet import Fleet
from tierstore._shards.merge import merge, settle_nans
from tierstore._shards.partition import Partition
from tierstore._shards.splitter import split
from tierstore._shards.stats import Counters
from tierstore._store import requests
from tierstore._store.features import FeatureCache, Features


class RetiredError(TierStoreError):
    """A reload came before the call could begin. It goes to the next generation."""


class Generation:
    """The tables of one save, and the shards that hold them."""

    def __init__(
        self,
        tables: Mapping[str, requests.TableInfo],
        partition: Partition,
        fleet: Fleet,
        counters: Counters,
        *,
        skips: bool,
    ) -> None:
        self.tables, self.features, self.fleet = tables, FeatureCache(tables), fleet
        self._partition, self._counters, self._skips = partition, counters, skips
        self._numbers = {name: number for number, name in enumerate(tables)}
        self._calls, self._is_retired, self._left = 0, False, threading.Condition()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Have the shards keep this generation until the block ends."""
        with self._left:
            if self._is_retired:
                raise RetiredError
            self._calls += 1
        try:
            yield
        finally:
            with self._left:
                self._calls -= 1
                self._left.notify()

    def gather(self, features: Features, ids: NDArray[Any], given: object) -> NDArray[np.float32]:
        """Return the row of each id, in the shape of the ids."""
        rows = self.pool(features, requests.gather_request(ids, given))
        return rows.reshape(*ids.shape, features.width)

    def retire(self) -> None:
        """Turn new calls away, and wait for those that are running."""
        with self._left:
            self._is_retired = True
            self._left.wait_for(lambda: not self._calls)

    def reinstate(self) -> None:
        """Take calls again."""
        self._is_retired = False

    def pool(self, features: Features, request: requests.Request, out: object = None) -> Floats:
        """Return the pooled rows: ``[bags, features.width]``."""
        target = None if out is None else requests.check_out(out, request, features.width)
        # The offsets that are used must be the ones that were checked, whatever the caller does.
        request = request._replace(offsets=request.offsets.copy())
        if fault := requests.find_fault(request, features.names, self.tables, check_ids=False):
            raise fault
        bags = merge_repeats(
            self._describe(features),
            request.ids,
            request.all_offsets(len(features.names)),
            request.weights,
            skip=self._skips,
        )
        with self.in_use():
            result = self._round_trip(bags)
            settle_nans(bags, result, self._round_trip)
        if target is None:
            return result
        target[...] = result
        return target

    def placement(self, table: str) -> NDArray[np.uint8]:
        """Return, for each row of a table, the index of its tier within its shard."""
        cut = self._partition.tables[self._numbers[requests.check_table_name(table, self.tables)]]
        tiers = np.empty(self.tables[table].rows, np.uint8)
        for part, own in enumerate(self.fleet.ask_all("placement", table)):
            tiers[cut.rows_of(part)] = own
        return tiers

    def _round_trip(self, bags: Bags) -> Floats:
        cut = split(self._partition, bags)
        answers = self.fleet.ask("pool", {part: (r,) for part, r in cut.requests.items()})
        self._counters.add(cut, answers)
        return merge(cut, {part: answer.values for part, answer in answers.items()})

    def _describe(self, features: Features) -> list[Feature]:
        paddings = features.records["padding"].tolist()
        described = []
        for name, mode, padding in zip(features.names, features.modes, paddings, strict=True):
            info = self.tables[name]
            padding = padding if 0 <= padding < info.rows else None
            described.append(Feature(self._numbers[name], name, info.rows, info.dim, mode, padding))
        return described

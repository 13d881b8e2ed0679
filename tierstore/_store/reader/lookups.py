"""Hands checked requests to the kernel, on one thread or several."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import InvalidValueError, StoreClosedError
from tierstore._base.raw import address_of
from tierstore._kernels.driver import BYTES_A_THREAD, compiled_driver
from tierstore._kernels.locating import compiled_part
from tierstore._kernels.pooling import compiled_loop
from tierstore._kernels.records import NO_MEMORY, STORE, STORE_CLOSED
from tierstore._kernels.sampling import compiled_observe
from tierstore._keys.buckets import compiled_probe
from tierstore._store.options import Options
from tierstore._store.reader.features import FeatureCache, Features
from tierstore._store.reader.results import LEAST_REUSED_BYTES, Results
from tierstore._store.reader.threads import TableOwners, Workers
from tierstore._store.requests import (
    Request,
    bag_request,
    check_out,
    find_fault,
    gather_out,
    gather_request,
    sample_length,
    unknown_key,
)
from tierstore._store.segment.sampler import Sampler
from tierstore._store.segment.segment import Segment

_INT32, _INT64, _FLOAT32 = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.float32)
_SMALL_CALL = np.empty, 0, 0
# Under "auto", a call with fewer bags than threads is shared by tables, from so much work on.
_LEAST_TABLES_BYTES = 800_000

Hook = Callable[[Features, Request], None]


class Lookups:
    """The read path of one segment. All its code is compiled when this is built."""

    def __init__(
        self, segment: Segment, sampler: Sampler, workers: Workers, options: Options
    ) -> None:
        tables = segment.tables
        self.segment, self.sampler, self.features = segment, sampler, FeatureCache(tables)
        self.hints: Lookups | None = None
        """Stages the rows of a prefetch, if any can be on flash."""
        # Over a direct tier, three large results could take more memory than the rows do.
        is_frugal = segment.manifest.tiers[-1].direct
        model_bytes = sum(shape.total_bytes for shape in segment.shapes.values())
        self.results = Results(model_bytes if is_frugal else None)
        self.before: Sequence[Hook] = ()
        """Called ahead of pooling, with ids and offsets that are not yet checked."""
        self.after: Sequence[Hook] = ()
        """Called when a lookup has succeeded, with rows in place of keys."""
        self._stage_error: Callable[[int], Exception] | None = None
        self._skips = options.out_of_range == "skip"
        self._workers, self._options, self._owners = workers, options, TableOwners(len(tables))
        is_auto = options.threading == "auto"
        self._small_bytes = LEAST_REUSED_BYTES if is_auto else 0
        """A call with less work than this stays on the caller's thread."""
        self._driver = compiled_driver()
        self._loops = np.array([compiled_loop(t.dtype, t.dim).address for t in tables.values()])
        self._record = np.zeros(1, STORE)
        for name, value in {
            "readers": segment.readers.address,
            "page_tables": segment.page_tables.address,
            "loops": address_of(self._loops),
            "pool_part": compiled_part().address,
            "observe": compiled_observe().address,
            "keyed": address_of(segment.keys.records),
            "probe": compiled_probe().address if segment.keys.size_bytes else 0,
            "skip_out_of_range": self._skips,
            "always_splits": not is_auto,
            "mailboxes": workers.mailboxes_address,
            "pins": options.pin,
            "buffers": address_of(sampler.buffers),
            "buffer_count": len(sampler.buffers),
        }.items():
            self._record[name] = value
        self._address = address_of(self._record)

    def pool(self, features: Features, request: Request, out: object = None) -> NDArray[Any]:
        """Return the pooled rows: ``[bags, features.width]``."""
        ids, offsets, bags, bag_size, weights, _, sample_bags = request
        count, out_stride = len(ids), features.result_bytes
        work_bytes = count * features.mean_cost_bytes + bags * out_stride
        if out is not None:
            result = check_out(out, request, features.width, features.element)
            out_stride = result.strides[0]
        elif work_bytes < LEAST_REUSED_BYTES:
            result = np.empty((bags, features.width), features.element)
        else:
            result = self.results.new((bags, features.width), features.element)
        for hook in self.before:
            hook(features, request)
        threads, team, owners = 0, 0, None
        if work_bytes >= self._small_bytes:
            threads, team, owners = self._threads(features, request, work_bytes)
        kept = np.empty(1 + count, _INT64) if self.sampler.keeps else None
        rows = np.empty(len(ids), _INT64) if features.has_keys else None
        status = self._driver.start(
            self._address,
            features.address,
            features.count,
            id(ids),
            count,
            ids.itemsize,
            id(offsets),
            len(offsets),
            offsets.itemsize,
            bags,
            bag_size,
            sample_bags,
            id(weights) if len(weights) else 0,
            id(result),
            out_stride,
            out is not None,  # bad input must leave the caller's array as it was
            0 if kept is None else id(kept),
            threads,
            team,
            0 if owners is None else id(owners),
            0 if rows is None else id(rows),
        )
        if status:
            raise self._error(status, features, request)
        if kept is not None:
            self.sampler.keep(kept[1 : 1 + kept[0]])
        for hook in self.after:
            hook(features, request if rows is None else request._replace(ids=rows))
        return result

    def pool_bags(
        self, features: Features, ids: Any, offsets: Any, has_last: Any
    ) -> NDArray[np.float32]:
        """Return the pooled rows of a ``lookup`` with no weights, from its unchecked arguments."""
        if (
            type(ids) is type(offsets) is np.ndarray
            and ((dtype := ids.dtype) is _INT64 or dtype is _INT32)
            and offsets.dtype is dtype
            and ids.ndim == offsets.ndim == 1
            and ids.flags.carray
            and offsets.flags.carray
            and type(has_last) is bool
            and (bags := (starts := len(offsets)) - has_last) > 0
            and (plan := self._plan(features, count := len(ids), bags))
        ):
            new, threads, team = plan
            pooled = new((bags, features.width), _FLOAT32)
            # fmt: off
            status = self._driver.start_one(
                self._address, features.address, id(ids), count, dtype.itemsize,
                id(offsets), starts, bags, 1, id(pooled), features.result_bytes, threads, team,
            )
            # fmt: on
            if status:
                raise self._error(status, features, bag_request(ids, offsets, None, has_last))
            return pooled
        return self.pool(features, bag_request(ids, offsets, None, has_last))

    def gather(
        self, features: Features, ids: NDArray[Any], given: object, out: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """Return the row of each of some contiguous ids: ``[*ids.shape, features.width]``."""
        count, dim = ids.size, features.width
        if out is not None:
            self.pool(features, gather_request(ids, given), gather_out(out, ids, dim))
            return out
        if not (plan := self._plan(features, count, count)):
            return self.pool(features, gather_request(ids, given)).reshape(*ids.shape, dim)
        new, threads, team = plan
        rows = new((*ids.shape, dim), features.element)
        # fmt: off
        status = self._driver.start_one(
            self._address, features.address, id(ids), count, ids.itemsize,
            0, 0, count, sample_length(ids), id(rows), features.result_bytes, threads, team,
        )
        # fmt: on
        if status:
            raise self._error(status, features, gather_request(ids, given))
        return rows

    def use_stager(self, stage: int, stager: int, error: Callable[[int], Exception]) -> None:
        """Have rows brought into memory by `stage`, as ``_kernels/staging.py`` describes.

        `error` returns the exception for a negative status.
        """
        self._stage_error = error
        self._record["stage"], self._record["stager"] = stage, stager

    def stage(self, features: Features, request: Request) -> None:
        """Hand a call's rows to the stager, passing over bad ids, and pool and count nothing."""
        ids, offsets, bags, bag_size, *_ = request
        rows = np.empty(len(ids), _INT64) if features.has_keys else None
        call = self._address, features.address, features.count
        arrays = id(ids), len(ids), ids.itemsize, id(offsets), len(offsets), offsets.itemsize
        no_result, one_thread = (1, 0, 0, 0, False, 0), (0, 0, 0, 0 if rows is None else id(rows))
        if status := self._driver.start(*call, *arrays, bags, bag_size, *no_result, *one_thread):
            raise self._error(status, features, request)

    def close(self) -> None:
        """Wait for running lookups, and let go of the segment."""
        self.segment.close()
        self.results.close()

    def _plan(self, features: Features, ids: int, bags: int) -> tuple[Any, int, int] | None:
        """Return what makes the result, the threads and their team, if a call may skip `pool`.

        Its Python would take most of a small call's time. A large call pushes that code out of the
        CPU's cache, after which it takes a fifth of a batch of 128.
        """
        if self.before or self.after or self.sampler.keeps or features.has_keys:
            return None
        work_bytes = ids * features.mean_cost_bytes + bags * features.result_bytes
        if work_bytes < self._small_bytes:
            return _SMALL_CALL
        if not self._small_bytes:
            return None
        return self.results.new, *self._workers.prepare(work_bytes // BYTES_A_THREAD)

    def _threads(
        self, features: Features, request: Request, work_bytes: int
    ) -> tuple[int, int, NDArray[np.int64] | None]:
        """Return the most threads that may share a call, their team, and perhaps each table's."""
        threading, tables = self._options.threading, len(self._loops)
        # A thread that could own no table would be woken for nothing.
        wanted = {"auto": work_bytes // BYTES_A_THREAD, "batch": request.bags, "table": tables}
        threads, team = self._workers.prepare(wanted[threading])
        by_table = threading == "table"
        if threading == "auto" and work_bytes >= _LEAST_TABLES_BYTES:
            by_table = request.bags < min(threads, features.count)
        if not (by_table and (threads > 1 or self._options.pin)):
            return threads, team, None
        threads = min(threads, tables)
        return threads, team, self._owners.choose(features, request, threads)

    def _error(self, status: int, features: Features, request: Request) -> Exception:
        if status < 0 and self._stage_error:
            return self._stage_error(status)
        if status == NO_MEMORY:
            return MemoryError("there is no memory for the addresses of a lookup's rows")
        if status == STORE_CLOSED:
            return StoreClosedError("the store is closed")
        return (
            find_fault(request, features.names, self.segment.tables, check_ids=not self._skips)
            or self._find_unknown_key(features, request)
            or InvalidValueError("the indices, offsets or keys changed during the lookup")
        )

    def _find_unknown_key(self, features: Features, request: Request) -> Exception | None:
        bounds = request.feature_offsets(features.count)
        for name, first, stop in zip(features.names, bounds, bounds[1:], strict=False):
            if self.segment.tables[name].missing == "raise":
                rows = self.segment.keys.find(name, request.ids[first:stop])
                if len(unknown := np.flatnonzero(rows < 0)):
                    return unknown_key(name, request.given, int(first + unknown[0]))
        return None

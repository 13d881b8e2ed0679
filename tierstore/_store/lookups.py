"""Hands checked requests to the kernel, on one thread or several."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import InvalidValueError, StoreClosedError, TierStoreError
from tierstore._base.raw import address_of
from tierstore._kernels.driver import KEPT_COUNT_WORD, compiled_driver, scratch_words
from tierstore._kernels.pooling import Variant, compiled_loop
from tierstore._kernels.records import STORE, STORE_CLOSED
from tierstore._kernels.vectors import register_dim
from tierstore._kernels.window import compiled_fill
from tierstore._memory.memory import TieredMemory
from tierstore._store.features import Features
from tierstore._store.options import Options
from tierstore._store.requests import Request, TableInfo, check_out, find_fault
from tierstore._store.results import Results
from tierstore._store.sampler import Sampler
from tierstore._store.splitting import Splitter
from tierstore._store.threads import Job, ThreadPool

_NO_PAGES = np.zeros(0, np.uint32)
_BYTE = np.dtype(np.uint8)

Hook = Callable[[Features, Request], None]


class Lookups:
    """The read path of one store. All its code is compiled when this is built."""

    def __init__(
        self,
        tables: Mapping[str, TableInfo],
        memory: TieredMemory,
        sampler: Sampler,
        thread_pool: ThreadPool,
        options: Options,
    ) -> None:
        self.thread_pool, self.results = thread_pool, Results()
        self.before: Sequence[Hook] = ()
        """Called ahead of pooling, with ids and offsets that are not yet checked."""
        self.after: Sequence[Hook] = ()
        """Called when a lookup has succeeded."""
        self._tables, self._memory, self._sampler = tables, memory, sampler
        self._skips = options.out_of_range == "skip"
        self._always_splits = options.pin and options.threading == "table"
        self._splitter = Splitter(options.threading, len(tables))
        self._driver = compiled_driver()
        variants = (
            Variant(info.dtype, register_dim(info.dim), memory.has_in_place_tier)
            for info in tables.values()
        )
        self._loops = np.array([compiled_loop(variant).address for variant in variants], np.int64)
        self._record = np.zeros(1, STORE)
        for name, value in {
            "readers": memory.readers.address,
            "page_tables": memory.page_tables.address,
            "kernels": address_of(self._loops),
            "fill_window": compiled_fill().address,
            "skip_out_of_range": self._skips,
            "buffers": address_of(sampler.buffers),
            "buffer_count": len(sampler.buffers),
        }.items():
            self._record[name] = value
        self._address = address_of(self._record)

    def pool(self, features: Features, request: Request, out: object = None) -> NDArray[np.float32]:
        """Return the pooled rows: ``[bags, features.width]``."""
        ids, offsets, bags, bag_size, weights = request
        if out is None:
            result = self.results.new(bags, features.width)
        else:
            result = check_out(out, request, features.width)
        for hook in self.before:
            hook(features, request)
        threads, parts, owners = 0, 1, None
        most_threads = self.thread_pool.count
        if (most_threads > 1 or self._always_splits) and (
            split := self._splitter.split(features, request, most_threads)
        ):
            threads, parts, owners = split
        kept = np.empty(len(ids), np.uint32) if self._sampler.fixed_rate else _NO_PAGES
        scratch = np.zeros(scratch_words(len(features.names), parts), np.int64)
        status = self._driver.start(
            scratch,
            self._address,
            features.address,
            len(features.names),
            ids.view(_BYTE),
            ids.itemsize,
            offsets.view(_BYTE),
            offsets.itemsize,
            bags,
            bag_size,
            weights,
            result,
            out is not None,  # bad input must leave the caller's array as it was
            kept,
            parts,
            threads,
            0 if owners is None else address_of(owners),
        )
        if threads and not status:
            self.thread_pool.run(
                Job(self._driver, scratch, threads, (self, features, request, result, owners))
            )
            status = self._driver.finish(scratch)
        if status:
            raise self._error(status, features, request)
        if kept is not _NO_PAGES:
            self._sampler.keep(kept[: scratch[KEPT_COUNT_WORD]])
        for hook in self.after:
            hook(features, request)
        return result

    def _error(self, status: int, features: Features, request: Request) -> TierStoreError:
        if status == STORE_CLOSED:
            return StoreClosedError("the store is closed")
        fault = find_fault(request, features.names, self._tables, check_ids=not self._skips)
        return fault or InvalidValueError("the indices or offsets were changed during the lookup")

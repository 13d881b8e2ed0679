"""Runs a policy in the real engine, with no rows behind it."""

import dataclasses

import numpy as np

from tierstore._engine.counts import PageCounts
from tierstore._engine.engine import DryMover, Engine
from tierstore._planning.cost_model import CostModel, by_table_and_tier
from tierstore._planning.steps import CpuCache
from tierstore.hardware import load_profile
from tierstore.policies import Layout, make_policy

ROW_BYTES = 512


def layout_of(pages, capacity_pages, **fields):
    """One table of one-row pages."""
    return Layout(
        table_names=["t"],
        page_offsets=[0, pages],
        page_bytes=[ROW_BYTES],
        capacity_bytes=[count * ROW_BYTES for count in capacity_pages],
        **fields,
    )


def zipf(pages, exponent=0.8, seed=0):
    """Each page's share of the reads, with the hot pages scattered."""
    weights = np.random.default_rng(seed).permutation(np.arange(1.0, pages + 1) ** -exponent)
    return weights / weights.sum()


def counts_of(dense, sample_rate=1.0):
    dense = np.asarray(dense, np.int64)
    pages = np.flatnonzero(dense)
    return PageCounts(pages, dense[pages], round(dense.sum() / sample_rate), sample_rate)


def machine(**changes):
    return dataclasses.replace(load_profile(), **{"cpu_cache_bytes": 0, **changes})


class Rig:
    """Latencies come from `profile`, times log-normal `noise`, or else are `latency_ns`."""

    def __init__(self, policy, layout, *, profile=None, latency_ns=None, noise=0, budget=1 << 28):
        self.model = profile and CostModel(profile, layout)
        self._cache = profile and CpuCache(profile.cpu_cache_bytes)
        self.reported_ns = latency_ns or [0] * layout.tier_count
        self._noise, self._random = noise, np.random.default_rng(1)
        self.engine = Engine(layout, make_policy(policy), DryMover(), self, budget)
        self.placement = self.engine.placement

    def latency_ns(self, traffic):
        exact = self._modelled_ns(traffic) if self.model else np.array(self.reported_ns, float)
        return exact * self._random.lognormal(0, self._noise, len(exact))

    def _modelled_ns(self, traffic):
        counts, sizes = traffic.counts, self.engine.layout.page_bytes[traffic.tables]
        misses = self._cache.misses(counts.pages, counts.counts / counts.sample_rate, sizes)
        fetches = by_table_and_tier(traffic, misses)
        return self.model.price(traffic.lookups, fetches, traffic.migration_bytes).latency_ns

    def step(self, dense, upcoming=None, sample_rate=1.0):
        """Run one epoch of counts for each page, and return the number of pages moved."""
        foresight = None if upcoming is None else counts_of(upcoming)
        return len(self.engine.run_epoch(counts_of(dense, sample_rate), foresight).moves.pages)

    def run(self, shares, epochs, ids=20_000, sample_rate=1.0):
        """Draw `epochs` epochs; return the pages moved and, with a model, the GB/s of each."""
        moved, speeds = [], []
        for _ in range(epochs):
            moved.append(self.step(self._random.multinomial(ids, shares), None, sample_rate))
            if self.model:
                speeds.append(self.model.last.lookups * ROW_BYTES / self.model.last.seconds / 1e9)
        return np.array(moved), np.array(speeds)

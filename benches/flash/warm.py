"""A store over a file beside one that is all in memory."""

import itertools
import time
from argparse import Namespace
from collections.abc import Iterator

import numpy as np

import tierstore as ts
from benches.common import take_turns
from benches.flash import model
from tierstore._store import internal


def hits(options: Namespace) -> Iterator[dict[str, object]]:
    """Calls whose rows are all in the DRAM tier, spread evenly over it, on one thread."""
    settings, rng = {"threads": 1, "interval_seconds": None}, np.random.default_rng(0)
    with (
        ts.Store.open(options.path, [ts.Tier("dram")], **settings) as whole,
        ts.Store.open(options.path, model.tiers("5%"), **settings) as tiered,
    ):
        resident = [np.flatnonzero(tiered.placement(name) == 0) for name in model.NAMES]
        reads = tiered.stats().tiers["flash"].reads
        for batch in (1, 16, 128, 2048):
            offsets = model.BAG_SIZE * np.arange(model.TABLES * batch + 1)
            times = take_turns(
                {
                    "memory": lambda ids, offsets=offsets: whole.lookup_batch(ids, offsets),
                    "file": lambda ids, offsets=offsets: tiered.lookup_batch(ids, offsets),
                },
                lambda _, n=batch * model.BAG_SIZE: np.hstack([rng.choice(r, n) for r in resident]),
                rounds=int(5 * options.seconds),
                calls=max(256 // batch, 2),
                warmup_calls=1,
            )
            yield {"batch": batch, "speed over all-memory": times["memory"] / times["file"]}
        assert tiered.stats().tiers["flash"].reads == reads


def dlrm(options: Namespace) -> Iterator[dict[str, object]]:
    """A DLRM with MLPerf's dense layers on one thread, and a tenth of its rows in DRAM."""
    import torch

    from examples.dlrm import DLRM

    torch.set_num_threads(1)
    with torch.device("meta"):
        net = DLRM([1] * model.TABLES, [13, 512, 256, model.DIM], [1024, 1024, 512, 256, 1])
    for layers in (net.bot_l, net.top_l):
        for weights in layers.to_empty(device="cpu").parameters():
            torch.nn.init.normal_(weights, std=0.01)
    batch, path, seconds = 512, options.path, options.seconds
    features = torch.rand(batch, 13)

    def seconds_of(store: ts.Store, prefetches: bool, bag_size: int) -> float:
        """Time a batch of a steady stream: the first is not timed, and the last only hinted."""
        count, offsets = batch * bag_size, bag_size * np.arange(model.TABLES * batch + 1)
        stream = [
            np.hstack([workload.ids(table, count) for table in range(model.TABLES)])
            for _ in range(2 + 24 // min(bag_size, 6))
        ]
        ends = []
        for ids, coming in itertools.pairwise(stream):
            pooled = store.lookup_batch(ids, offsets)
            if prefetches:
                store.prefetch(coming, offsets)
            net.dense(features, [torch.from_numpy(pooled)])
            ends.append(time.perf_counter())
        internal.reader_of(store).prefetcher.call(lambda: None)  # behind the hints
        return float(np.diff(ends).mean())

    with (
        ts.Store.open(path, [ts.Tier("dram")], threads=1) as whole,
        ts.Store.open(path, model.tiers("10%"), threads=1) as tiered,
        torch.inference_mode(),
    ):
        contenders = (whole, False), (tiered, False), (tiered, True)
        workload = model.Workload("skewed", whole.tables["t0"].rows, None)
        for bag_size in (1, 3, 20):
            turns = [
                [seconds_of(*contender, bag_size) for contender in contenders]
                for _ in range(max(int(seconds), 1))
            ]
            dram, plain, prefetched = np.median(turns, axis=0)
            yield {
                "ids a bag": bag_size,
                "all-DRAM samples/s": batch / dram,
                "share without prefetch": dram / plain,
                "share with": dram / prefetched,
            }

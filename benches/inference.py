"""Whole-model DLRM inference: stock PyTorch beside tiered tables, with and without the pipeline.

    python -m benches.inference [--json FILE]

Every contender has the same two cores, the same weights and the same fp32 dense layers. A
store has a tenth of its rows in DRAM and the rest in an emulated tier, under the default policy.
Contenders take turns on fresh uniform ids. OpenMP's settings are left as they are, and printed.
"""

import argparse
import copy
import functools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import tierstore as ts
from benches.common import format_table, hardware_line, time_turns, write_json
from examples.dlrm import DLRM
from tierstore.torch import tier

TABLES, CORES = 8, 2
BOTTOM, TOP = [13, 512, 256, 64], [512, 256, 1]
TIERS = [ts.Tier("dram", "10%"), ts.Tier("cxl", emulated=True)]
RNG = np.random.default_rng(0)
CANDIDATES, CANDIDATE_IDS = 256, 10


@dataclass(frozen=True)
class Batch:
    """The same ids for each table apart, as modules take them, and all together."""

    features: Tensor
    indices: Sequence[Tensor]
    offsets: Sequence[Tensor]
    all_indices: np.ndarray
    all_offsets: np.ndarray


def draw(rows: int, samples: int, bag: int, *, ranks: bool = False) -> Batch:
    """With `ranks`, half of the tables repeat one user's bag, and half have a few ids a sample."""
    users = [np.tile(RNG.integers(rows, size=bag), samples) for _ in range(TABLES // 2 * ranks)]
    sizes = [bag] * len(users) + [CANDIDATE_IDS if ranks else bag] * (TABLES - len(users))
    own = [RNG.integers(rows, size=samples * size) for size in sizes[len(users) :]]
    ids = np.concatenate(users + own)
    return Batch(
        torch.rand(samples, BOTTOM[0]),
        torch.from_numpy(ids).split([samples * size for size in sizes]),
        [torch.arange(samples) * size for size in sizes],
        ids,
        np.append(0, np.repeat(sizes, samples).cumsum()),
    )


class StockInt8Bag(nn.Module):
    """torch's own 8-bit row-wise kernel."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.rows = torch.ops.quantized.embedding_bag_byte_prepack(weight.detach())

    def forward(self, indices: Tensor, offsets: Tensor) -> Tensor:
        return torch.ops.quantized.embedding_bag_byte_rowwise_offsets(self.rows, indices, offsets)


@dataclass
class Contender:
    """One way to serve a stream of batches, which times each batch's phases."""

    sparse: Callable[[Batch], Sequence[Tensor]]
    dense: Callable[[Tensor, Sequence[Tensor]], Tensor]
    threads: int = CORES
    pipelined: bool = False
    turns: list[np.ndarray] = field(default_factory=list)
    """For each turn and batch: when the lookups began and ended, and the dense layers too."""

    def __call__(self, batches: Sequence[Batch]) -> Tensor:
        torch.set_num_threads(self.threads)
        if self.pipelined:
            results = list(ts.Pipeline(self._first, self._second).map(batches))
        else:
            results = [self._second(self._first(batch)) for batch in batches]
        self.turns.append(np.array([times for _, times in results]))
        return results[-1][0]

    def _first(self, batch: Batch) -> tuple[Any, ...]:
        start = time.perf_counter()
        return batch.features, self.sparse(batch), start, time.perf_counter()

    def _second(self, looked_up: tuple[Any, ...]) -> tuple[Tensor, list[float]]:
        features, pooled, *times = looked_up
        start = time.perf_counter()
        return self.dense(features, pooled), [*times, start, time.perf_counter()]


@dataclass(frozen=True)
class Result:
    batch: int
    bag: int
    contender: str
    samples_per_second: float
    speedup: float
    same_format_speedup: float
    median_ms: float
    p99_ms: float
    lookup_share: float
    dense_share: float
    batches: int


def by_module(model: DLRM, **options: Any) -> Contender:
    return Contender(lambda b: model.sparse(b.indices, b.offsets), model.dense, **options)


def by_store(model: DLRM, store: ts.Store, **options: Any) -> Contender:
    def sparse(batch: Batch) -> list[Tensor]:
        return [torch.from_numpy(store.lookup_batch(batch.all_indices, batch.all_offsets))]

    return Contender(sparse, model.dense, **options)


def race(
    contenders: dict[str, Contender], rows: int, samples: int, bag: int, rounds: int, **kind: bool
) -> list[Result]:
    """Measure the contenders. Speed-ups are by the median of the rounds.

    They are over the first contender, and over the first whose rows have the same format.
    """
    new_batch = functools.partial(draw, rows, samples, bag, **kind)
    check = [new_batch()]
    first, *others = (contender(check) for contender in contenders.values())
    for scores in others:
        torch.testing.assert_close(scores, first, atol=0.01, rtol=0)
    length = max(5, min(200, 3200 // samples))
    time_turns(
        contenders,
        lambda _: [new_batch() for _ in range(length)],
        rounds=rounds,
        pause_seconds=0.02,
    )
    results, baseline, by_format = [], None, {}
    for name, contender in contenders.items():
        # A turn's first batch wakes the threads and fills the pipeline; time runs from its end.
        turns = np.stack(contender.turns[-rounds:])
        seconds = turns[:, -1, 3] - turns[:, 0, 3]
        baseline = seconds if baseline is None else baseline
        same_format = by_format.setdefault("int8" in name, seconds)
        latencies = turns[:, 1:, 3] - turns[:, 1:, 0]
        median_ms, p99_ms = np.percentile(latencies, [50, 99]) * 1e3
        began, looked_up, resumed, ended = np.maximum(turns, turns[:, :1, 3:]).reshape(-1, 4).T
        results.append(
            Result(
                batch=samples,
                bag=bag,
                contender=name,
                samples_per_second=samples * (length - 1) / np.median(seconds),
                speedup=np.median(baseline / seconds),
                same_format_speedup=np.median(same_format / seconds),
                median_ms=median_ms,
                p99_ms=p99_ms,
                lookup_share=(looked_up - began).sum() / seconds.sum(),
                dense_share=(ended - resumed).sum() / seconds.sum(),
                batches=latencies.size,
            )
        )
    return results


def balanced_bag(contender: Contender, rows: int, samples: int) -> int:
    """Return the ids a bag that make the lookups about as long as the dense layers."""
    bag = 50
    for _ in range(2):
        contender([draw(rows, samples, bag) for _ in range(5)])
        ratios = [(d - c) / (b - a) for a, b, c, d in contender.turns[-1]]
        bag = min(1000, max(1, round(bag * statistics.median(ratios))))
    return bag


def show(title: str, results: Sequence[Result]) -> None:
    headers = ["batch", "contender", "samples/s", "speed-up", "same format", "median ms", "p99 ms"]
    cells = [
        [
            *(r.batch, r.contender, r.samples_per_second, r.speedup, r.same_format_speedup),
            *(r.median_ms, r.p99_ms),
            *(f"{share:.0%}" for share in (r.lookup_share, r.dense_share)),
        ]
        for r in results
    ]
    print(f"\n{title}\n\n{format_table([*headers, 'lookups', 'dense'], cells)}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000, help="of each table")
    parser.add_argument("--bag", type=int, default=100, help="ids in a bag")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 128, 2048])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", metavar="FILE")
    args = parser.parse_args(argv)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    openmp = {name: value for name, value in os.environ.items() if "OMP_" in name}
    print(f"Measured on {hardware_line()}\nOpenMP settings: {openmp or 'the defaults'}")

    torch.manual_seed(0)
    with torch.device("meta"):
        shell = DLRM([args.rows] * TABLES, BOTTOM, TOP).eval()
    stock, stock_int8 = (DLRM([1] * TABLES, BOTTOM, TOP).eval() for _ in range(2))
    stock_int8.load_state_dict(stock.state_dict())
    for table in range(TABLES):
        weight = torch.empty(args.rows, BOTTOM[-1]).uniform_(-0.05, 0.05)
        stock.emb_l[table] = nn.EmbeddingBag.from_pretrained(weight, mode="sum")
        stock_int8.emb_l[table] = StockInt8Bag(weight)
    fp32, int8 = copy.deepcopy(shell), copy.deepcopy(shell)
    packed = {
        name: ts.Table.from_packed(bag.rows, dim=BOTTOM[-1], dtype="int8", layout="torch")
        for name, bag in stock_int8.emb_l.named_children()
    }
    with (
        tier(fp32, checkpoint=stock.state_dict(), tiers=TIERS) as fp32_store,
        tier(int8, checkpoint=stock.state_dict(), dtype="int8", tiers=TIERS) as store,
        ts.Store(packed, TIERS, threads=CORES) as threaded,
        torch.inference_mode(),
    ):
        contenders = {
            "stock fp32": by_module(stock),
            "stock int8": by_module(stock_int8),
            "tiered fp32": by_module(fp32),
            "tiered int8": by_module(int8),
            "fp32, one call": by_store(fp32, fp32_store),
            # Named by their lookup threads and their dense threads.
            "int8, pipeline 1+1": by_store(int8, store, threads=1, pipelined=True),
            "int8, pipeline 2+1": by_store(int8, threaded, threads=1, pipelined=True),
        }
        whole = [
            result
            for samples in args.batches
            for result in race(contenders, args.rows, samples, args.bag, args.rounds)
        ]
        show(f"{TABLES} tables of {args.rows:,} x {BOTTOM[-1]}, {args.bag} ids a bag", whole)
        ranking = race(contenders, args.rows, CANDIDATES, args.bag, args.rounds, ranks=True)
        show(f"Ranking: a user's bags in half of the tables, else {CANDIDATE_IDS} ids", ranking)

        phases = {
            "in turn": by_store(int8, store, threads=1),
            "pipeline": by_store(int8, store, threads=1, pipelined=True),
        }
        samples = max(args.batches)
        bag = balanced_bag(phases["in turn"], args.rows, samples)
        balanced = race(phases, args.rows, samples, bag, args.rounds)
        show(f"Phases of about equal length ({bag} ids a bag), one thread each", balanced)
    if args.json:
        parts = {"whole": whole, "ranking": ranking, "balanced": balanced}
        results = {name: list(map(asdict, part)) for name, part in parts.items()}
        write_json(args.json, {"settings": vars(args) | {"openmp": openmp}, **results})


if __name__ == "__main__":
    main()

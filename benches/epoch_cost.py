"""What an epoch costs on a large model, row copies aside: ``python -m benches.epoch_cost``.

An epoch here is all that the engine does: counting the sampled ids, the policy, and checking and
recording its moves. It starts cold, so the first epochs spend the whole migration budget. Times
are the CPU time of its thread.
"""

import argparse
import statistics
import time
import tracemalloc

import numpy as np

from benches.common import format_table, hardware_line, skewed_ids
from tierstore._engine.counts import count_pages
from tierstore._engine.engine import DryMover, Engine, FixedLatencies
from tierstore.policies import Layout, make_policy
from tierstore.policies._parts.rehearsal import rehearse

PAGE_BYTES = 256
PAGE_TABLE_ENTRY_BYTES = 4
LATENCIES_NS = {"frequency": [0.0, 0.0], "learned": [0.0, 0.0], "cxl-aware": [120.0, 650.0]}


def build(policy: str, pages: int, latency_ns: list[float]) -> Engine:
    layout = Layout(
        table_names=["table"],
        page_offsets=[0, pages],
        page_bytes=[PAGE_BYTES],
        capacity_bytes=[pages // 20 * PAGE_BYTES, pages * PAGE_BYTES],
    )
    return Engine(layout, make_policy(policy), DryMover(), FixedLatencies(latency_ns), 256 << 20)


def measure(policy: str, latency_ns: list[float], pages: int, epochs: list[np.ndarray]) -> list:
    rehearse(build(policy, 2_000_000, latency_ns))
    tracemalloc.start()
    engine = build(policy, pages, latency_ns)
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    seconds, moved = [], []
    for ids in epochs:
        start = time.thread_time()
        report = engine.run_epoch(count_pages(ids, 64 * len(ids), 1 / 64))
        seconds.append(time.thread_time() - start)
        moved.append(len(report.moves.pages))
    bytes_a_page = held_bytes / pages + PAGE_TABLE_ENTRY_BYTES
    return [
        statistics.median(seconds),
        max(seconds),
        f"{statistics.median(moved):,.0f}",
        bytes_a_page,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=100_000_000)
    parser.add_argument("--ids", type=int, default=1_000_000, help="sampled ids in an epoch")
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()
    random, pages, rows = np.random.default_rng(0), arguments.pages, []
    draws = {
        "skewed": lambda: skewed_ids(random, pages, arguments.ids),
        "uniform": lambda: random.integers(0, pages, arguments.ids),
    }
    for name, draw in draws.items():
        epochs = [draw().astype(np.uint32) for _ in range(arguments.epochs)]
        for policy, latency_ns in LATENCIES_NS.items():
            rows.append([policy, name, *measure(policy, latency_ns, pages, epochs)])
    print(hardware_line())
    print(f"{pages:,} pages, 5% of them in DRAM, {arguments.ids:,} sampled ids an epoch (measured)")
    headers = ["policy", "ids", "median s", "worst s", "median pages moved", "bytes a page"]
    print(format_table(headers, rows))


if __name__ == "__main__":
    main()

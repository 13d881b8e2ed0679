"""What sharding costs: Ray shards on two nodes of this machine against one local store.

MLPerf DLRM-v2's tables, capped in size, with generated ids. The cluster runs in a network
namespace that has only loopback, so there is no wire in these figures, and the caller and the
shards share this machine's CPUs. Run ``python -m benches.sharding``.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np

import tierstore as ts
from benches.common import format_table, hardware_line, take_turns, write_json
from benches.partitioning import DIM, ROWS, make_batch
from tests.loopback import can_isolate, is_isolated, run_isolated, two_nodes
from tierstore._partitions.partition import Sizes, by_traffic
from tierstore._partitions.splitting import FeatureSpec, count_traffic, merge, merge_repeats, split
from tierstore.ray import ShardedStore

EXPONENT = 1.05
CALL_HEADERS = (
    *("batch", "partitioning", "ms", "local ms", "times local"),
    *("B sent / sample", "B received / sample"),
)
CALLER_HEADERS = "parts", "split, µs / sample", "merge, µs / sample"


def traffic_bytes(store):
    shards = store.stats().shards
    return np.sum([(shard.bytes_sent, shard.bytes_received) for shard in shards], axis=0)


def measure_calls(options, folder):
    """Time whole calls, local and sharded, and count the bytes that the sharded ones move."""
    rng, rows = np.random.default_rng(0), np.minimum(ROWS, options.max_rows)
    tables = {f"t{i}": rng.random((count, DIM), np.float32) for i, count in enumerate(rows)}
    results = []
    with contextlib.ExitStack() as stack:
        local = stack.enter_context(ts.Store(tables, threads=1))
        local.save(folder / "model")
        with local.record(folder / "profile.parquet"):
            local.lookup_batch(*make_batch(rng, rows, 2048, EXPONENT))
        stores, address = {"local": local}, stack.enter_context(two_nodes()).address
        for name in ("table", "modulo", "balanced"):
            profile = None if name == "modulo" else folder / "profile.parquet"
            how = {"shards": options.shards, "partitioning": name, "profile": profile}
            stores[name] = stack.enter_context(
                ShardedStore(folder / "model", address=address, **how)
            )
        sharded = list(stores)[1:]
        for samples in options.batch:
            batch, moved = make_batch(rng, rows, samples, EXPONENT), {}
            for name in sharded:
                before, pooled = traffic_bytes(stores[name]), stores[name].lookup_batch(*batch)
                np.testing.assert_allclose(pooled, local.lookup_batch(*batch), rtol=1e-4)
                moved[name] = (traffic_bytes(stores[name]) - before) / samples
            seconds = take_turns(
                {name: lambda b, s=store: s.lookup_batch(*b) for name, store in stores.items()},
                lambda _, samples=samples: make_batch(rng, rows, samples, EXPONENT),
                rounds=options.rounds,
                calls=1 if samples > 512 else 3,
            )
            results += [
                {
                    "batch": samples,
                    "partitioning": name,
                    "ms": seconds[name] * 1e3,
                    "local_ms": seconds["local"] * 1e3,
                    "times_local": seconds[name] / seconds["local"],
                    "bytes_sent_per_sample": moved[name][0],
                    "bytes_received_per_sample": moved[name][1],
                }
                for name in sharded
            ]
    return results


def measure_caller(parts, rounds, samples=2048):
    """Time the caller's own work for balanced parts of the uncapped tables, with no Ray."""
    rng = np.random.default_rng(0)
    features = [FeatureSpec(table, f"t{table}", rows, DIM) for table, rows in enumerate(ROWS)]
    profile = merge_repeats(features, *make_batch(rng, ROWS, samples, EXPONENT))
    sizes = Sizes(np.array(ROWS), np.full(len(ROWS), 4 * DIM), np.full(parts, 1 << 60))
    partition = by_traffic(sizes, count_traffic(len(ROWS), [profile]))

    def cut(batch):
        return split(partition, merge_repeats(features, *batch))

    def make_input(stage):
        batch = make_batch(rng, ROWS, samples, EXPONENT)
        if stage == "split":
            return batch
        asked = cut(batch)
        return asked, {p: np.ones(len(b) * DIM, np.float32) for p, b in asked.answered_bags.items()}

    seconds = take_turns({"split": cut, "merge": lambda a: merge(*a)}, make_input, rounds=rounds)
    times = {f"{stage}_us_per_sample": value / samples * 1e6 for stage, value in seconds.items()}
    return {"parts": parts, **times}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--max-rows", type=int, default=200_000)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 128, 2048])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    if not is_isolated():
        if not can_isolate():
            sys.exit("this needs unshare and ip, and the right to make a network namespace")
        sys.exit(run_isolated([sys.executable, "-m", "benches.sharding", *sys.argv[1:]]).returncode)
    with tempfile.TemporaryDirectory() as folder:
        calls = measure_calls(options, Path(folder))
    caller = [measure_caller(parts, options.rounds) for parts in sorted({options.shards, 16})]
    print(f"Measured on {hardware_line()}")
    for headers, results in ((CALL_HEADERS, calls), (CALLER_HEADERS, caller)):
        print("\n" + format_table(headers, [result.values() for result in results]))
    if options.json:
        write_json(options.json, {"calls": calls, "caller": caller})


if __name__ == "__main__":
    main()

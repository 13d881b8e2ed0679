"""Lookups by 64-bit key, against a map in front of torch and against our own row numbers.

Also the index's size and build rate, the rate of upserts, and what churn does to speed and memory.
Keys and rows are generated. One thread, one tier of DRAM. Run ``python -m benches.keys``.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import tierstore as ts
from benches.common import format_table, hardware_line, skewed_ids, take_turns, write_json
from tierstore._keys.buckets import index_bytes
from tierstore._keys.index import KeyIndex

BATCH, CHANGE_ROWS = 2048, 50_000
SECTIONS = "lookups", "patterns", "index", "churn"


def random_keys(first, count):
    """Return distinct keys that look random: SplitMix64 permutes the numbers from `first`."""
    keys = np.arange(first, first + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(multiplier)
    return (keys ^ keys >> np.uint64(31)).view(np.int64)


def make_store(weights, keys=None):
    return ts.Store({"t": ts.Table(weights, keys=keys)}, [ts.Tier("dram")], threads=1)


def time_lookups(contenders, options, *, skewed=False):
    """Return ns an id. A contender is a function, and the keys of the rows or None for numbers."""
    rng, count = np.random.default_rng(0), BATCH * options.bag

    def draw(name):
        keys = contenders[name][1]
        rows = skewed_ids(rng, options.keys, count) if skewed else rng.choice(options.keys, count)
        return (rows if keys is None else keys[rows]).reshape(BATCH, options.bag)

    functions = {name: function for name, (function, _) in contenders.items()}
    seconds = take_turns(functions, draw, rounds=options.rounds)
    return {name: value / count * 1e9 for name, value in seconds.items()}


def looking_up(store):
    return lambda ids: store.lookup("t", ids)


def peers(weights, keys):
    import pandas as pd
    import torch

    torch.set_num_threads(1)
    index, table = pd.Index(keys), torch.from_numpy(weights)
    sorted_keys, order = torch.from_numpy(keys).sort()

    def pool(rows):
        return torch.nn.functional.embedding_bag(rows, table, mode="sum").numpy()

    def by_pandas(ids):
        return pool(torch.from_numpy(index.get_indexer(ids.ravel()).reshape(ids.shape)))

    def by_search(ids):
        return pool(order[torch.searchsorted(sorted_keys, torch.from_numpy(ids))])

    return {"pandas get_indexer + torch": by_pandas, "torch searchsorted + torch": by_search}


def lookups(weights, options):
    keys = random_keys(0, options.keys)
    with make_store(weights, keys) as keyed, make_store(weights) as numbered:
        functions = {"by key": looking_up(keyed), **peers(weights, keys)}
        rows = np.random.default_rng(1).integers(options.keys, size=(64, options.bag))
        for function in functions.values():
            np.testing.assert_allclose(function(keys[rows]), numbered.lookup("t", rows), rtol=1e-5)
        contenders = {name: (function, keys) for name, function in functions.items()}
        contenders["by row number"] = looking_up(numbered), None
        for ids in ("uniform", "skewed"):
            ns = time_lookups(contenders, options, skewed=ids == "skewed")
            for name, value in ns.items():
                yield f"{ids} ids, {name}", value, "ns an id", value / ns["by key"]


def patterns(weights, options):
    numbers = np.arange(options.keys)
    keys = {
        "random": random_keys(0, options.keys),
        "sequential": numbers,
        "high bits only": numbers << 64 - options.keys.bit_length(),
    }
    stores = {name: make_store(weights, own) for name, own in keys.items()}
    ns = time_lookups({name: (looking_up(stores[name]), keys[name]) for name in keys}, options)
    for name, store in stores.items():
        store.close()
        yield f"{name} keys", ns[name], "ns an id", ns[name] / ns["random"]


def index(_, options):
    for count in (1, options.keys):  # the first loads the compiled code
        keys, start = random_keys(0, count), time.perf_counter()
        memory = np.zeros(index_bytes(count), np.uint8)
        built = KeyIndex("t", memory, count, seed=1, wait_for_readers=lambda: None)
        built.build(keys)
        seconds = time.perf_counter() - start
    yield "building the index", count / seconds / 1e6, "M keys a second", None
    yield "size of the index", built.nbytes / count, "bytes a key", None


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def churn(weights, options):
    """Delete the keys of random rows and add as many new ones, in a table that stays full."""
    first, rng = random_keys(0, options.keys), np.random.default_rng(0)
    keys, step = first.copy(), min(CHANGE_ROWS, options.keys)
    seconds = {"deletes": [], "upserts of new keys": [], "upserts of present keys": []}

    def timed(kind, function, *arguments):
        start = time.perf_counter()
        function("t", *arguments)
        seconds[kind].append(time.perf_counter() - start)

    with make_store(weights, first) as fresh, make_store(weights, first) as store:
        for done in range(0, options.changes // 2, step):
            rows = rng.choice(options.keys, step, replace=False)
            timed("deletes", store.delete, keys[rows])
            keys[rows] = new = random_keys(options.keys + done, step)
            timed("upserts of new keys", store.upsert, new, weights[:step])
            if done < 10 * step:
                before = resident_mb()
        after = resident_mb()
        contenders = {"fresh": (looking_up(fresh), first), "churned": (looking_up(store), keys)}
        ns = time_lookups(contenders, options)
        assert store.stats().skipped_ids == 0
        for _ in range(10):
            present = keys[rng.choice(options.keys, step, replace=False)]
            timed("upserts of present keys", store.upsert, present, weights[:step])
    for kind, times in seconds.items():
        yield kind, step / np.median(times) / 1e6, "M rows a second", None
    label = f"after {options.changes:,} changes"
    yield f"lookups {label}", ns["churned"], "ns an id", ns["churned"] / ns["fresh"]
    yield f"resident memory {label}", after, "MB", after / before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=10_000_000)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--bag", type=int, default=20, help="ids in each bag")
    parser.add_argument("--changes", type=int, default=100_000_000, help="upserts and deletes")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    block = np.random.default_rng(0).random((min(options.keys, 100_003), options.dim), np.float32)
    weights = np.resize(block, (options.keys, options.dim))
    results = [line for name in options.only for line in globals()[name](weights, options)]
    headers = "what", "figure", "unit", "ratio"
    print(f"Measured on {hardware_line()}\n\n{format_table(headers, results)}")
    print("\nA ratio is to lookups by key, to random keys, or to a store before churn.")
    if options.json:
        write_json(options.json, {"results": [dict(zip(headers, r, strict=True)) for r in results]})


if __name__ == "__main__":
    main()

"""The load on each part, and the bytes sent, with MLPerf DLRM-v2's tables and generated ids.

Only ids are split: no rows are allocated and nothing is timed, so the counts are the same on
every machine. Run ``python -m benches.partitioning``.
"""

import argparse

import numpy as np

from benches.common import format_table, skewed_ids, write_json
from tierstore._partitions.partition import Sizes, by_modulo, by_table, by_traffic
from tierstore._partitions.splitting import FeatureSpec, count_traffic, merge_repeats, split

DIM = 128
ROWS = (
    *(40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10),
    *(2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36),
)
BAG_IDS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)


def make_batch(rng, rows, samples, exponent):
    """Return the indices and offsets of a batch with a power law in each table."""
    indices = [
        skewed_ids(rng, count, samples * ids, exponent=exponent)
        for count, ids in zip(rows, BAG_IDS, strict=True)
    ]
    return np.concatenate(indices), np.r_[0, np.cumsum(np.repeat(BAG_IDS, samples))]


def measure_loads(*, parts, exponent, profile_samples, samples):
    """Learn each partitioning from one draw of ids, and return its figures on another."""
    rng = np.random.default_rng(0)
    features = [FeatureSpec(table, f"t{table}", rows, DIM) for table, rows in enumerate(ROWS)]
    profile, fresh = (
        merge_repeats(features, *make_batch(rng, ROWS, count, exponent))
        for count in (profile_samples, samples)
    )
    traffic = count_traffic(len(ROWS), [profile])
    rows, row_bytes = np.array(ROWS), np.full(len(ROWS), 4 * DIM)
    tight = Sizes(rows, row_bytes, np.full(parts, int(1.01 * (rows @ row_bytes) / parts)))
    partitions = {
        "table": by_table(tight._replace(capacity_bytes=np.full(parts, 1 << 60)), traffic),
        "modulo": by_modulo(tight),
        "balanced": by_traffic(tight, traffic),
    }
    found = {}
    for name, partition in partitions.items():
        cut = split(partition, fresh)
        found[name] = {
            "reads": int(cut.loads.sum()),
            "busiest_to_mean": cut.loads.max() / cut.loads.mean(),
            "fullest_part_bytes": partition.part_bytes(row_bytes).max(),
            "bytes_sent": sum(request.nbytes for request in cut.requests.values()) / samples,
            "bytes_received": sum(map(len, cut.answered_bags.values())) * 4 * DIM / samples,
        }
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", type=int, nargs="+", default=[16])
    parser.add_argument("--exponent", type=float, nargs="+", default=[0.8, 1.05, 1.3])
    parser.add_argument("--json", help="also write the results to this file")
    options = parser.parse_args()
    results = [
        {"parts": parts, "exponent": exponent, "partitioning": name, **figures}
        for parts in options.parts
        for exponent in options.exponent
        for name, figures in measure_loads(
            parts=parts, exponent=exponent, profile_samples=16384, samples=8192
        ).items()
    ]
    headers = ["parts", "exponent", "partitioning", "busiest / mean", "fullest part, GB"]
    lines = [
        [
            *(r["parts"], r["exponent"], r["partitioning"], f"{r['busiest_to_mean']:.3f}"),
            *(r["fullest_part_bytes"] / 1e9, r["bytes_sent"], r["bytes_received"]),
        ]
        for r in results
    ]
    print(format_table([*headers, "B sent / sample", "B received / sample"], lines))
    if options.json:
        write_json(options.json, {"results": results})


if __name__ == "__main__":
    main()

"""A flash tier beside torch on a mapped file, beside fio, and beside a store that is all DRAM.

    python -m benches.flash FOLDER [--size 8GiB] [--data TRACES] [--only SECTION ...]

FOLDER must be on the disk to be measured. The model is written there once, and kept for the next
run. It needs fio and fincore, and the section ``limited`` needs the right to make cgroups.
"""

import argparse
import os
from pathlib import Path

from benches.common import format_table, hardware_line
from benches.flash import limited, model, sections
from tierstore._base.sizes import MIB, parse_size

HEADERS = {
    "limited": "ids, threads, batch, torch calls, reads an id, median ms, p99 ms, "
    "tierstore calls, reads an id, median ms, p99 ms, speed-up",
    "read_rate": "engine, source, bytes a read, fio reads/s, tierstore reads/s, share",
    "opening": "DRAM, direct, read s, open s, share, tier + metadata MiB, peak MiB, cached MiB",
    "cached": "batch, array over torch, save over torch",
    "dlrm": "ids a bag, all-DRAM samples/s, share without prefetch, share with",
}


def main() -> None:
    """Run the sections and print their tables."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", default="8GiB", help="of the model")
    parser.add_argument("--limit", default="5%", help="on each contender's memory")
    parser.add_argument("--data", type=Path, default=os.environ.get("TIERSTORE_DATA"))
    parser.add_argument("--trace", default="web07", help="the real trace, if there is --data")
    parser.add_argument("--threads", type=int, nargs="+", default=[1], help="under the limit")
    parser.add_argument("--seconds", type=float, default=3, help="about, for each figure")
    parser.add_argument("--only", nargs="*", choices=list(HEADERS), default=list(HEADERS))
    options = parser.parse_args()
    size_bytes = parse_size("--size", options.size)
    limit_bytes = parse_size("--limit", options.limit, total_bytes=size_bytes)
    path = options.folder / f"model-{size_bytes // MIB}MiB.tierstore"
    if not path.exists():
        model.write_model(path, size_bytes)
    print(f"Measured on {hardware_line()}")
    print(f"{options.size}: {model.TABLES} tables of fp32 x {model.DIM}, bags of {model.BAG_SIZE}")
    for section in options.only:
        if section == "limited":
            lines = []
            for name in ["skewed", *([options.trace] if options.data else [])]:
                workload = model.Workload(name, model.table_rows(path), options.data)
                for threads in options.threads:
                    found = limited.compare(path, workload, limit_bytes, threads, options.seconds)
                    lines += [[name, threads, *line] for line in found]
        else:
            lines = getattr(sections, section)(path, options.seconds)
        print(f"\n{section}\n{format_table(HEADERS[section].split(', '), lines)}\n")


if __name__ == "__main__":
    main()

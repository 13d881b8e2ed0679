"""A flash tier: its memory, and its speed beside torch on a mapped file, fio and all-DRAM.

    python -m benches.flash FOLDER [--size 8GiB] [--data TRACES] [--only SECTION ...]

FOLDER must be on the disk to be measured. The model is written there once, and kept for the next
run. The section ``cold`` needs fio, and ``limited`` the right to make cgroups.
"""

import argparse
import os
from pathlib import Path

from benches.common import format_table, hardware_line
from benches.flash import cold, footprint, limited, model, plot, warm
from tierstore._base.sizes import MIB, parse_size

SECTIONS = {
    "footprint": footprint.footprint,
    "limited": limited.limited,
    "cold": cold.cold,
    "hits": warm.hits,
    "dlrm": warm.dlrm,
}


def main() -> None:
    """Run the sections and print their tables."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", default="8GiB", help="of the model")
    parser.add_argument("--limits", nargs="+", default=["5%", "1%"], help="on a contender's memory")
    parser.add_argument("--data", type=Path, default=os.environ.get("TIERSTORE_DATA"))
    parser.add_argument("--ids", nargs="+", default=["skewed", "web07"], help="or a real trace")
    parser.add_argument("--baseline", type=Path, help="a checkout to compare cold reads with")
    parser.add_argument("--seconds", type=float, default=3, help="about, for each figure")
    parser.add_argument("--plot", type=Path, help="a PNG file for the section limited")
    parser.add_argument("--only", nargs="*", choices=list(SECTIONS), default=list(SECTIONS))
    options = parser.parse_args()
    options.size_bytes = parse_size("--size", options.size)
    options.path = options.folder / f"model-{options.size_bytes // MIB}MiB.tierstore"
    if not options.path.exists() and options.only != ["footprint"]:
        model.write_model(options.path, options.size_bytes)
    print(f"Measured on {hardware_line()}")
    print(f"{options.size}: {model.TABLES} tables of fp32 x {model.DIM}, bags of {model.BAG_SIZE}")
    for name in options.only:
        lines = list(SECTIONS[name](options))
        print(f"\n{name}\n{format_table(list(lines[0]), [line.values() for line in lines])}\n")
        if name == "limited" and options.plot:
            plot.write_plot(options.plot, lines, options.size)


if __name__ == "__main__":
    main()

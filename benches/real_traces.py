"""The public traces that the placement benchmarks and tests read, from a data folder."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from tierstore.traces import Trace, generate, open_trace

# MovieTweetings: Simon Dooms, MIT. Online Retail: Daqing Chen, UCI, CC BY 4.0.
# web07 and orm-night: headissue GmbH, CC BY 4.0.
TRACES = {
    "MovieTweetings": ("movietweetings/ratings.dat", {"columns": "1", "time": "3"}),
    "Online Retail": ("online-retail/baskets.csv.gz", {"columns": "StockCode"}),
    "Online Retail, by basket": (
        "online-retail/baskets.csv.gz",
        {"columns": "StockCode", "bag": "InvoiceNo"},
    ),
    "web07": ("cache2k/web07.trace.xz", {"format": "int32-be"}),
    "orm-night": ("cache2k/orm-night.trace.xz", {"format": "int32-be"}),
}
GENERATED = "built-in"


def real_trace(folder: Path, name: str, seed: int = 0) -> Trace:
    path, options = TRACES[name]
    return open_trace(folder / path, seed=seed, **options)


def chosen_traces(description: str, names: Sequence[str]) -> dict[str, Trace]:
    """Return those of `names` that the command line asks for, or else all."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", nargs="?", type=Path, default=os.environ.get("TIERSTORE_DATA"))
    parser.add_argument(
        "--traces", nargs="+", choices=names, default=names, help="orm-night takes the longest"
    )
    arguments = parser.parse_args()
    if arguments.data is None:
        parser.error("name the folder of traces, or set TIERSTORE_DATA")
    return {
        name: generate() if name == GENERATED else real_trace(arguments.data, name)
        for name in arguments.traces
    }

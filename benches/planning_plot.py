"""Draws the plot that ``tierstore replay --report`` shows for the built-in trace.

python -m benches.planning_plot [FILE.png]
"""

import io
import sys

from PIL import Image  # installed with Matplotlib

import tierstore
from tierstore._planning.reports.of_replay import describe
from tierstore._planning.reports.page import Painter
from tierstore._planning.search import sweep
from tierstore._planning.settings import name_contenders

POLICIES = ["static", "frequency", "cxl-aware", "interleave"]


def main(path="docs/img/throughput-vs-dram.png"):
    trace = tierstore.traces.generate()
    result = tierstore.replay(trace, policies=POLICIES, dry=True)
    trials = sweep(trace, result._scenario, name_contenders(POLICIES, None), lambda *_: None)
    charts = [chart for section in describe(result, trials).sections for chart in section.charts]
    (chart,) = (chart for chart in charts if chart.title.startswith("Throughput"))
    image = Image.open(io.BytesIO(Painter().draw(chart, "png")))
    image.convert("RGB").quantize(128).save(path, optimize=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

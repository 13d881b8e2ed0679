"""Draws the README's plot of speed against DRAM, from the lines of the section ``limited``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benches.flash import model
from benches.flash.limited import BATCHES

_LABELS = {
    "tierstore": "tierstore",
    "no DRAM tier": "tierstore with no DRAM tier",
    "willneed": "torch on a mapping, with MADV_WILLNEED",
    "mapping": "torch on a mapping",
}


def write_plot(path: Path, lines: Sequence[dict[str, Any]], size: str) -> None:
    """Draw each contender's ids a second at the large batch, in a panel for each kind of ids."""
    kinds, batch = list(dict.fromkeys(line["ids"] for line in lines)), BATCHES[-1]
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    panels = figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    for axes, ids in zip(panels, kinds, strict=True):
        for name, label in _LABELS.items():
            case = {"ids": ids, "batch": batch, "contender": name}
            own = [line for line in lines if case.items() <= line.items()]
            rates = [batch * model.BAG_SIZE / line["median ms"] for line in own]
            axes.plot([line["limit"] for line in own], rates, "o-", label=label)
        title = "generated skewed ids" if ids == "skewed" else f"{ids}, a real trace"
        axes.set(title=title, xlabel=f"memory limit, as a share of {size} of tables")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="thousand ids a second, measured", ylim=(0, None))
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)

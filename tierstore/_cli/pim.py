"""``tierstore pim``: would memory that pools its own rows pay for this trace?"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tierstore._base.checks import check_float, check_int
from tierstore._base.sizes import format_size
from tierstore._cli import output
from tierstore._cli.output import option, print_table, print_text
from tierstore._cli.planning import ModelFlags
from tierstore._pim.banks import ASSUMED, PimProfile, read_profile
from tierstore._pim.compare import compare
from tierstore._planning.settings import Settings

_STAGES = {
    "ids_in_ns": "sending ids",
    "slowest_bank_ns": "the slowest bank",
    "sums_out_ns": "returning sums",
}


@dataclass(kw_only=True)
class PimCommand(ModelFlags):
    """Compare three ways to fill processing-in-memory banks with the CPU. Times are modelled."""

    cached_sums: float = option(
        "--cached-sums RATIO", "The most cached sums for each row of a table.", 1.0
    )
    banks: int | None = option(
        "--banks N", "Default: 256, or as many modules of 128 as the tables need."
    )
    column_slices: int | None = option(
        "--column-slices N", "Banks that share a row. Default: the fastest on the warm-up."
    )
    link: float | None = option(
        "--link GB/S", "The link between the host and all banks. Assumed: 10."
    )
    profile: Path | None = option("--profile FILE.toml", "The banks' sizes and times.")
    dry: bool = option("--dry", "Count reads, and pool no rows.", False)

    def __call__(self) -> None:
        figures: dict[str, Any] = {} if self.profile is None else read_profile(self.profile)
        changes = {"banks": self.banks, "link_gb_per_second": self.link}
        figures |= {name: value for name, value in changes.items() if value is not None}
        settings, memory = Settings(**self.settings()), PimProfile(**figures)
        check_float("--cached-sums", self.cached_sums, 0, 64)
        if self.column_slices is not None:
            check_int("--column-slices", self.column_slices, 1)
        trace = self.trace()
        with output.progress("Pooling") as update:
            report = compare(
                trace, settings, memory, self.cached_sums, self.column_slices, self.dry, update
            )
        report["assumed"] = [name for name in ASSUMED if name not in figures]
        output.print_warnings(report["warnings"])
        if self.as_json:
            output.print_json(report)
        else:
            _print_report(report)


def _print_report(report: dict[str, Any]) -> None:
    settings, trace, results = report["settings"], report["trace"], report["results"]
    print_text(
        f"{'Generated trace' if trace['generated'] else 'Trace'}: {trace['lookups']:,} lookups in "
        f"{trace['samples']:,} samples; {results[0]['lookups']:,} follow the warm-up.\n"
        f"{settings['banks']} banks of {format_size(settings['bank_bytes'])}, each row cut into "
        f"{settings['column_slices']} slice(s). Reads are counted; times are modelled.\n"
    )
    headers = "partitioning", "bank\nreads", "cached\nsums", "slowest\n/ mean", "ids in\nms"
    lines = [
        (
            result["partitioning"],
            f"{result['bank_reads']:,}",
            f"{result['cached_sums']:,}",
            f"{result['modelled']['slowest_to_mean']:.2f}",
            *(f"{result['modelled'][stage] / 1e6:.2f}" for stage in _STAGES),
            f"{result['modelled']['speedup']:.2g}x",
        )
        for result in results
    ]
    print_table((*headers, "banks\nms", "sums out\nms", "speed\n/ CPU"), lines)
    print_text(
        f"\nThe modelled CPU ({settings['hardware']}, cores={settings['cores']}, every row in its "
        f"first tier) takes {report['cpu']['modelled']['ns'] / 1e6:.2f} ms."
    )
    print_text(_verdict(report))
    if not settings["dry"]:
        error = max(result["measured"]["max_error"] for result in results)
        print_text(
            f"Measured: the banks' sums differ from a store's by {error:.1g} of the largest."
        )
    if report["assumed"]:
        values = ", ".join(f"{name}={settings[name]:g}" for name in report["assumed"])
        print_text(f"Assumed, until --profile gives them: {values}.")


def _verdict(report: dict[str, Any]) -> str:
    name, pays = report["verdict"]["best"], report["verdict"]["pays"]
    best = next(each["modelled"] for each in report["results"] if each["partitioning"] == name)
    link = best["break_even_link_gb_per_second"]
    return (
        f"Such memory would {'pay' if pays else 'not pay'}: {name} is modelled at "
        f"{best['speedup']:.2g} times the CPU's speed.\n"
        f"The longest stage is {_STAGES[max(_STAGES, key=best.__getitem__)]}, and "
        + ("no link would be fast enough." if link is None else f"a link of {link:.3g} GB/s ties.")
    )

"""The project's speed targets, and whether a run meets them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benches.common import geometric_mean
from benches.pooling.contest import PEERS
from benches.pooling.results import Case, Record, cases, groups, select, setting_seconds, speeds
from benches.pooling.sections import MAIN_DTYPES
from benches.pooling.workloads import (
    CANDIDATES,
    DIMENSIONS,
    DISTRIBUTIONS,
    DTYPES,
    LARGE_BATCH,
    MATRIX,
    RANKING,
)

_THREAD_COUNTS = 2
_CASES_OF_A_FORMAT = len(DISTRIBUTIONS) * _THREAD_COUNTS
_CASES_OF_A_WORKLOAD = len(DTYPES) * _CASES_OF_A_FORMAT
# For each kind of workload, its target against the fastest peer, and the cases of a whole run.
_TARGETS = {
    "large": (1.5, _CASES_OF_A_WORKLOAD),
    "mlperf": (1.25, _CASES_OF_A_WORKLOAD),
    "eight": (1.1, _CASES_OF_A_WORKLOAD),
    "dimensions": (1.0, len(DIMENSIONS) * len(MAIN_DTYPES) * _CASES_OF_A_FORMAT),
    "trace": (1.1, len(DTYPES) * _THREAD_COUNTS),
    "ranking": (2.5, len(RANKING) * len(CANDIDATES) * len(MAIN_DTYPES) * _CASES_OF_A_FORMAT),
}


@dataclass(frozen=True)
class Verdict:
    """A figure beside its target. `cases` of the `full_cases` that it should cover were run."""

    claim: str
    figure: float
    target: float
    cases: int = 1
    full_cases: int = 1
    note: str = ""
    at_most: bool = False

    @property
    def outcome(self) -> str:
        """Whether the target is met, and on how much of the evidence."""
        met = self.figure <= self.target if self.at_most else self.figure >= self.target
        partial = f" ({self.cases} of {self.full_cases} cases)" * (self.cases < self.full_cases)
        return ("met" if met else "MISSED") + partial


def judge(records: Sequence[Record]) -> list[Verdict]:
    """Return a verdict on each target that the records bear on."""
    return [*_speed(records), *_scaling(records), *_sampling(records), *_others(records)]


def _speed(records: Sequence[Record]) -> Iterator[Verdict]:
    kinds, every = groups(records), cases(records)
    for name, (target, full) in _TARGETS.items():
        yield from _mean(f"{name}: speed / fastest peer", speeds(kinds[name], PEERS), target, full)
        ratios = speeds(kinds[name], PEERS, batch=1)
        yield from _mean(f"{name}: speed / fastest peer at batch 1", ratios, 1.0, full)
    ratios = speeds(kinds["eight"], PEERS, dtype="fp32")
    yield from _mean("eight: fp32 speed / fastest peer", ratios, 0.95, _CASES_OF_A_FORMAT)
    full = sum(count for _, count in _TARGETS.values())
    yield from _lowest("worst case: speed / fastest peer", speeds(every, PEERS), 0.85, full)
    full = len(MATRIX) * _CASES_OF_A_WORKLOAD + _TARGETS["trace"][1]
    yield from _mean("speed / the limit", speeds(every, ["limit"]), 0.75, full)
    for case in cases(records, ["gather"]):
        if case.threads == 1 and (speed := case.speed(["copy"])):
            yield Verdict(f"{case.record['workload']}: speed / a copy", speed, 1.0)


def _scaling(records: Sequence[Record]) -> Iterator[Verdict]:
    for name in (workload.name for workload in MATRIX):
        gains = []
        for record in select(records, "matrix", workload=name, batch=LARGE_BATCH):
            pairs = [[Case(record, n).seconds([c]) for n in (1, 2)] for c in ("tierstore", "limit")]
            if all(all(pair) for pair in pairs):
                gains.append([one / two for one, two in pairs])
        if gains:
            ours, limit = map(geometric_mean, zip(*gains, strict=True))
            note = f"tierstore {ours:.2f}x, limit {limit:.2f}x"
            claim = f"{name}: gain from a second thread / the limit's"
            yield Verdict(claim, ours / limit, 0.8, len(gains), _CASES_OF_A_WORKLOAD // 2, note)
    compared = [
        record["bit_identical"]
        for record in select(records, "matrix") + select(records, "threading")
        if sum(timing["contender"] == "tierstore" for timing in record["timings"]) > 1
    ]
    if compared:
        claim, note = "cases whose bits depend on the threads", f"of {len(compared)}"
        yield Verdict(claim, compared.count(False), 0, note=note, at_most=True)


def _sampling(records: Sequence[Record]) -> Iterator[Verdict]:
    if runs := select(records, "sampling"):
        costs = [setting_seconds(r, "sampled") / setting_seconds(r, "unsampled") for r in runs]
        cores = max(record["background_cores"] for record in runs)
        note = (
            f"from {100 * min(costs) - 100:.1f} to {100 * max(costs) - 100:.1f}; "
            f"epochs took up to {cores:.2f} of another core"
        )
        percent, full_cases = 100 * geometric_mean(costs) - 100, len(MATRIX) * len(MAIN_DTYPES)
        yield Verdict("cost of sampling, %", percent, 3, len(runs), full_cases, note, at_most=True)
    for record in select(records, "share"):
        default, full = (100 * record["dram_share"][name] for name in ("default", "full"))
        note = f"{default:.1f}% against {full:.1f}% after {record['seconds']:.0f} s"
        claim = "DRAM share lost to sampling, points"
        yield Verdict(claim, full - default, 3, note=note, at_most=True)


def _others(records: Sequence[Record]) -> Iterator[Verdict]:
    for record in select(records, "start"):
        yield Verdict("first result of a new process, s", record["seconds"], 2, at_most=True)


def _mean(claim: str, ratios: dict[str, float], target: float, full: int) -> Iterator[Verdict]:
    if ratios:
        note = f"from {min(ratios.values()):.2f} to {max(ratios.values()):.2f}"
        yield Verdict(claim, geometric_mean(ratios.values()), target, len(ratios), full, note)


def _lowest(claim: str, ratios: dict[str, float], target: float, full: int) -> Iterator[Verdict]:
    if ratios:
        worst = min(ratios, key=ratios.__getitem__)
        below = sum(ratio < target for ratio in ratios.values())
        note = f"lowest: {worst}; {below} below the target"
        yield Verdict(claim, ratios[worst], target, len(ratios), full, note)

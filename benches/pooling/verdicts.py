"""The project's speed targets, and whether a run meets them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benches.common import geometric_mean
from benches.pooling.contest import PEERS
from benches.pooling.results import Case, Record, cases, select, setting_seconds
from benches.pooling.sections import MAIN_DTYPES
from benches.pooling.workloads import DIMENSIONS, DISTRIBUTIONS, DTYPES, LARGE_BATCH, MATRIX

_PEER_TARGETS = {"large": 1.7, "mlperf": 1.4, "eight": 1.4}
_FP32_TARGET, _HUGE_PAGE_TARGET = 1.3, 1.15
_THREAD_COUNTS = 2
_CASES_OF_A_FORMAT = len(DISTRIBUTIONS) * _THREAD_COUNTS
_CASES_OF_A_WORKLOAD = len(DTYPES) * _CASES_OF_A_FORMAT
_ALL_CASES = (
    len(MATRIX) * _CASES_OF_A_WORKLOAD
    + len(DIMENSIONS) * len(MAIN_DTYPES) * _CASES_OF_A_FORMAT
    + len(DTYPES) * _THREAD_COUNTS
)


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
    for name, target in _PEER_TARGETS.items():
        ratios = _speeds(cases(records, workload=name, batch=LARGE_BATCH), PEERS)
        yield from _mean(f"{name}: speed / fastest peer", ratios, target, _CASES_OF_A_WORKLOAD)
    for name in _PEER_TARGETS:
        ratios = _speeds(cases(records, workload=name, batch=LARGE_BATCH, dtype="fp32"), PEERS)
        claim = f"{name}: fp32 speed / fastest peer"
        yield from _mean(claim, ratios, _FP32_TARGET, _CASES_OF_A_FORMAT)
    ratios = _speeds(cases(records, batch=LARGE_BATCH), PEERS)
    yield from _lowest("worst case: speed / fastest peer", ratios, 1.0, _ALL_CASES)
    for name in _PEER_TARGETS:
        ratios = _speeds(cases(records, workload=name, batch=LARGE_BATCH), ["torch-huge"])
        claim = f"{name}: speed / torch on huge pages"
        yield from _mean(claim, ratios, _HUGE_PAGE_TARGET, _CASES_OF_A_WORKLOAD)
    for case in cases(records, ["gather"]):
        if case.threads == 1 and (speed := case.speed(["copy"])):
            yield Verdict(f"{case.record['workload']}: speed / a copy", speed, 1.0)


def _scaling(records: Sequence[Record]) -> Iterator[Verdict]:
    for name in _PEER_TARGETS:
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


def _speeds(chosen: Sequence[Case], rivals: Sequence[str]) -> dict[str, float]:
    return {str(case): speed for case in chosen if (speed := case.speed(rivals))}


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

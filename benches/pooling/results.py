"""Reads records: merges runs, and turns timings into ratios."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from benches.pooling.contest import PEERS
from benches.pooling.workloads import LARGE_BATCH, MATRIX

Record = dict[str, Any]
POOLING = ("matrix", "dimensions", "trace", "ranking")
"""The sections that pool beside the peers."""


@dataclass(frozen=True)
class Case:
    """One record at one thread count."""

    record: Record
    threads: int

    def __str__(self) -> str:
        return "{workload} {dtype} {ids}".format(**self.record) + f" x{self.threads}"

    def seconds(self, contenders: Collection[str]) -> float | None:
        """Return the best time of these contenders on at most this many threads."""
        timings = self._timings(contenders)
        return min((timing["seconds"] for timing in timings), default=None)

    def speed(self, rivals: Collection[str] = PEERS) -> float | None:
        """Return tierstore's speed as a multiple of the fastest rival's."""
        ours, theirs = self.seconds(["tierstore"]), self.seconds(rivals)
        return theirs / ours if ours and theirs else None

    def _timings(self, contenders: Collection[str]) -> Iterable[Record]:
        for timing in self.record["timings"]:
            # tierstore gets no choice of settings: it runs on the threads that it is given.
            fewest = self.threads if timing["contender"] == "tierstore" else 1
            if timing["contender"] in contenders and fewest <= timing["threads"] <= self.threads:
                yield timing


def merge(records: Iterable[Record]) -> list[Record]:
    """Keep the last record of each case. Timings from separate runs never meet in one ratio."""
    fields = ("section", "workload", "dtype", "ids", "batch")
    return list({(*map(r.get, fields), *_thread_counts(r)): r for r in records}.values())


def select(records: Iterable[Record], section: str, **fields: object) -> list[Record]:
    """Return the records of a section that have these values."""
    wanted = {"section": section, **fields}.items()
    return [record for record in records if all(record.get(k) == v for k, v in wanted)]


def cases(
    records: Sequence[Record], sections: Sequence[str] = POOLING, **fields: object
) -> list[Case]:
    """Return the last measurement of each selected case at each thread count."""
    found = {}
    for record in (r for section in sections for r in select(records, section, **fields)):
        for count in _thread_counts(record):
            case = Case(record, count)
            found[str(case), record["batch"]] = case
    return list(found.values())


def groups(records: Sequence[Record]) -> dict[str, list[Case]]:
    """Return the cases of each kind of workload."""
    by_workload = {w.name: cases(records, workload=w.name) for w in MATRIX}
    return by_workload | {section: cases(records, [section]) for section in POOLING[1:]}


def speeds(group: Iterable[Case], rivals: Collection[str], **fields: object) -> dict[str, float]:
    """Return tierstore's speed in the cases with these values: by default, the large batches."""
    found = {}
    for case in group:
        batch = case.record["batch"]
        usual = {} if case.record["section"] == "ranking" else {"batch": LARGE_BATCH}
        if (usual | fields).items() <= case.record.items() and (speed := case.speed(rivals)):
            found[f"{case}, batch {batch}"] = speed
    return found


def setting_seconds(record: Record, setting: str) -> float:
    """Return the time of the entry with this setting."""
    return next(timing["seconds"] for timing in record["timings"] if timing["setting"] == setting)


def _thread_counts(record: Record) -> list[int]:
    timings = record.get("timings", [])
    ours = [timing for timing in timings if timing["contender"] == "tierstore"]
    return sorted({timing["threads"] for timing in ours or timings})

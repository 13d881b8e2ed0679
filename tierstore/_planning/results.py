"""What a replay returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import UnknownNameError
from tierstore._planning.plain import PYTHON_ONLY, to_plain
from tierstore._planning.scenario import Scenario
from tierstore.traces import Trace

SCHEMA_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Printable:
    """What a command prints with ``--json``. `settings` holds every option as it was resolved."""

    settings: Mapping[str, Any]
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return the result as the JSON of its command, in plain dicts, lists and numbers."""
        return {"schema_version": SCHEMA_VERSION, **to_plain(self)}


@dataclass(frozen=True, kw_only=True)
class TraceSummary:
    """The whole trace, warm-up included. `generated` is True for a workload that is not real."""

    tables: int
    samples: int
    lookups: int
    distinct_rows: int
    generated: bool

    @classmethod
    def of(cls, trace: Trace) -> Self:
        """Return the summary of `trace`."""
        return cls(
            tables=len(trace.tables),
            samples=int(trace.samples),
            lookups=int(trace.lookups),
            distinct_rows=int(trace.distinct_rows),
            generated=bool(trace.generated),
        )


@dataclass(frozen=True, kw_only=True)
class TierSummary:
    """A tier of the replay. In an `emulated` one, ordinary memory stands in."""

    name: str
    capacity_bytes: int
    emulated: bool


@dataclass(frozen=True, kw_only=True)
class Percentiles:
    """The median, and the 99th percentile."""

    p50: float
    p99: float


@dataclass(frozen=True, kw_only=True)
class Modelled:
    """What the hardware model predicts, with migrations charged as traffic.

    Attributes
    ----------
    request_latency_ms
        From a request's arrival to its result. Without a load, requests come one at a time.
    utilisation, core_utilisation
        The share of each tier's peak, and of the cores' time, that the load takes: above 1 if the
        machine cannot hold it. Without a load, they are those of the highest.
    highest_samples_per_second
        The highest load that the machine holds.
    lookups_per_second, samples_per_second
        The throughput of saturated tiers, with the cores' own time left out.
    relative_to_all_dram
        That throughput over the one of the same lookups with every row in the first tier.
    latency_ns
        For each tier, the mean latency of a read: under the load, or else at saturation.
    """

    request_latency_ms: Percentiles
    utilisation: Mapping[str, float]
    core_utilisation: float
    highest_samples_per_second: float
    lookups_per_second: float
    samples_per_second: float
    relative_to_all_dram: float
    latency_ns: Mapping[str, float]


@dataclass(frozen=True)
class Outcome:
    """How some of a trace was served: each tier's share of the lookups, and the model's figures."""

    lookup_share: Mapping[str, float]
    modelled: Modelled

    @property
    def highest_latency_ns(self) -> float:
        """The modelled latency of the slowest tier that served lookups."""
        return max(self.modelled.latency_ns[t] for t, share in self.lookup_share.items() if share)


@dataclass(frozen=True)
class Measured:
    """What the kernel took on this machine, on one thread, with every tier in ordinary memory."""

    ns_per_lookup: float


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """A replay in at most 120 stretches, warm-up included.

    Attributes
    ----------
    samples
        Where in the trace each stretch ends.
    bytes_moved
        From the start of the trace to there.
    """

    samples: tuple[int, ...]
    lookup_share: Mapping[str, tuple[float, ...]]
    bytes_moved: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class PageTiers:
    """The `tiers` of all pages, or of some `pages`, with the others in the last tier."""

    scenario: Scenario
    pages: NDArray[np.int64] | None
    tiers: NDArray[np.uint8]

    def of_rows(self, table: str) -> NDArray[np.uint8]:
        """Return the tier of each row of `table`."""
        shapes, layout = self.scenario.shapes, self.scenario.layout()
        if table not in shapes:
            raise UnknownNameError(f"no table is named {table!r}; there are {list(shapes)}")
        shape, first = shapes[table], layout.page_offsets[layout.table_names.index(table)]
        if self.pages is None:
            tiers = self.tiers[first : first + shape.pages]
        else:
            tiers = np.full(shape.pages, layout.tier_count - 1, np.uint8)
            own = (first <= self.pages) & (self.pages < first + shape.pages)
            tiers[self.pages[own] - first] = self.tiers[own]
        return np.repeat(tiers, min(shape.page_rows, shape.rows))[: shape.rows]


@dataclass(frozen=True, kw_only=True)
class PolicyResult(Outcome):
    """How one policy did after the warm-up.

    Attributes
    ----------
    lookup_share
        For each tier, the share of `lookups` that it served, leaving out repeated bags.
    rows_moved, bytes_moved
        In both directions. `rows_promoted` counts those that went to a faster tier.
    measured
        None in a dry replay.
    """

    policy: str
    lookups: int
    rows_moved: int
    rows_promoted: int
    bytes_moved: int
    measured: Measured | None
    timeline: Timeline = field(repr=False, metadata=PYTHON_ONLY)
    _halves: tuple[Outcome, ...] = field(repr=False, metadata=PYTHON_ONLY)
    _placement: PageTiers = field(repr=False, compare=False, metadata=PYTHON_ONLY)

    def placement(self, table: str) -> NDArray[np.uint8]:
        """Return, for each row of `table`, the index of its tier at the end of the trace."""
        return self._placement.of_rows(table)


@dataclass(frozen=True, kw_only=True)
class Replay(Printable):
    """The result of `replay`."""

    trace: TraceSummary
    tiers: tuple[TierSummary, ...]
    results: tuple[PolicyResult, ...]
    _scenario: Scenario = field(repr=False, compare=False, metadata=PYTHON_ONLY)

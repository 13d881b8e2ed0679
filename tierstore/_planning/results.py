"""What replays and plans return, and how any result becomes plain data or plain text."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # every command prints through this file, and `share` must not load Arrow
    from tierstore.traces import Trace

SCHEMA_VERSION = 1
PYTHON_ONLY = {"json": False}
"""Metadata of a field that is too long, or too raw, to print."""


def to_plain(value: Any) -> Any:
    """Return dataclasses, arrays and paths as what strict JSON holds. NaN becomes None."""
    if dataclasses.is_dataclass(value):
        shown = (f.name for f in dataclasses.fields(value) if f.metadata.get("json", True))
        return {name: to_plain(getattr(value, name)) for name in shown}
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return to_plain(value.tolist())
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def printable(text: object) -> str:
    """Return `text` with control characters spelt out, so that no terminal or parser obeys them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


@dataclass(frozen=True, kw_only=True)
class Printable:
    """What a command prints with ``--json``. `settings` holds every option as it was resolved."""

    settings: Mapping[str, Any]
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return the result as the JSON of its command, in plain dicts, lists and numbers."""
        return {"schema_version": SCHEMA_VERSION, **to_plain(self)}


@dataclass(frozen=True)
class TraceSummary:
    """The whole trace, warm-up included. `generated` is True for a workload that is not real."""

    tables: int
    samples: int
    lookups: int
    distinct_rows: int
    generated: bool

    @classmethod
    def of(cls, trace: "Trace") -> Self:
        """Return the summary of `trace`."""
        counts = int(trace.samples), int(trace.lookups), int(trace.distinct_rows)
        return cls(len(trace.tables), *counts, bool(trace.generated))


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


@dataclass(frozen=True, kw_only=True)
class PolicyOutcome(Outcome):
    """How a policy did after the warm-up. `bytes_moved` counts both directions."""

    policy: str
    bytes_moved: int
    timeline: Timeline = field(repr=False, metadata=PYTHON_ONLY)
    _halves: tuple[Outcome, ...] = field(repr=False, metadata=PYTHON_ONLY)


@dataclass(frozen=True, kw_only=True)
class PolicyResult(PolicyOutcome):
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

    lookups: int
    rows_moved: int
    rows_promoted: int
    measured: Measured | None
    _tiers_of_rows: Callable[[str], NDArray[np.uint8]] = field(
        repr=False, compare=False, metadata=PYTHON_ONLY
    )

    def placement(self, table: str) -> NDArray[np.uint8]:
        """Return, for each row of `table`, the index of its tier at the end of the trace."""
        return self._tiers_of_rows(table)

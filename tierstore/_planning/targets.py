"""What a plan must reach."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

from tierstore._base.checks import check_float
from tierstore._base.errors import InvalidValueError
from tierstore._planning.inputs import parse_share
from tierstore._planning.results import Half
from tierstore._planning.trials import Trial, highest_latency_ns

DEFAULT_RELATIVE = 0.95

# With a load and no other target, p99 may be this many times that of DRAM alone. Slower memory
# stretches a request in proportion; a drive adds a wait that even one miss pays in full.
DEFAULT_SLOWDOWN = 1.5
DEFAULT_FLASH_WAIT_MS = 1.0

# All rows in DRAM must count as 100% of itself, whatever the order of the sums.
_ROUNDING = 1e-9


@dataclass(frozen=True, kw_only=True)
class Target:
    """Modelled figures to reach, all at once. Those that are None do not count.

    Attributes
    ----------
    relative_to_all_dram
        The least saturated throughput, as a share of that with every row in DRAM.
    samples_per_second
        A load that the machine must hold.
    max_request_ms
        A limit on the 99th percentile of request latency.
    max_latency_ns
        A limit on the mean loaded latency of every tier that serves lookups.
    """

    relative_to_all_dram: float | None
    samples_per_second: float | None = None
    max_request_ms: float | None
    max_latency_ns: float | None

    @classmethod
    def checked(
        cls,
        relative: float | str | None,
        max_request_ms: float | None,
        max_latency_ns: float | None,
    ) -> Self:
        """Return the target as the user gave it."""
        return cls(
            relative_to_all_dram=None if relative is None else _share(relative),
            max_request_ms=_positive("max_request_ms", max_request_ms),
            max_latency_ns=_positive("max_latency_ns", max_latency_ns),
        )

    @property
    def is_open(self) -> bool:
        """Whether it leaves speed to the defaults."""
        return self.relative_to_all_dram is None and self.max_request_ms is None

    def completed(self, load: float | None, all_dram: Trial, has_flash: bool) -> Self:
        """Return the target with the load to hold and, if it is open, with the default."""
        target = dataclasses.replace(self, samples_per_second=load)
        if not self.is_open:
            return target
        if load is None:
            return dataclasses.replace(target, relative_to_all_dram=DEFAULT_RELATIVE)
        limit_ms = DEFAULT_SLOWDOWN * all_dram.modelled.request_latency_ms.p99
        limit_ms += DEFAULT_FLASH_WAIT_MS * has_flash
        return dataclasses.replace(target, max_request_ms=float(f"{limit_ms:.3g}"))

    def margin(self, outcome: Trial | Half) -> float:
        """Return how well the tightest part is met, as a logarithm: below 0 if it is missed."""
        modelled = outcome.modelled
        pairs = [
            (modelled.relative_to_all_dram, self.relative_to_all_dram),
            (modelled.highest_samples_per_second, self.samples_per_second),
            (self.max_request_ms, modelled.request_latency_ms.p99),
            (self.max_latency_ns, highest_latency_ns(outcome)),
        ]
        ratios = (more / less for more, less in pairs if more and less)
        return math.log(min(ratios, default=1)) + _ROUNDING


def _share(value: float | str) -> float:
    share = parse_share(value) if isinstance(value, str) else value
    # No set of tiers gives ten times the first, so 95 was meant as 95%.
    if share is None or not 0 < check_float("target", share) <= 10:
        raise InvalidValueError(
            f"target must be a share of all-DRAM throughput, like 0.95 or '95%', not {value!r}"
        )
    return check_float("target", share)


def _positive(name: str, value: float | None) -> float | None:
    if value is not None and check_float(name, value) <= 0:
        raise InvalidValueError(f"{name} must be above 0, not {value}")
    return None if value is None else check_float(name, value, 1e-12)

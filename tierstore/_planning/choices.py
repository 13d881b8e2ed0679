"""The machines that a buyer chooses between: what each must reach, needs and costs."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from tierstore._base.checks import check_float
from tierstore._base.errors import InvalidValueError, UnknownNameError
from tierstore._planning.results import PYTHON_ONLY, Outcome
from tierstore._planning.scenario import Scenario, drive_of
from tierstore._planning.search import Candidate, DramSearch, Runner, Trial
from tierstore._planning.settings import Contender, as_mapping, check_positive, check_share
from tierstore.hardware import Flash, load_profile

DEFAULT_RELATIVE = 0.95

# With a load and no other target, p99 may be this many times that of DRAM alone. Slower memory
# stretches a request in proportion; a drive adds a wait that even one miss pays in full.
DEFAULT_SLOWDOWN = 1.5
DEFAULT_FLASH_WAIT_MS = 1.0

# All rows in DRAM must count as 100% of itself, whatever the order of the sums.
_ROUNDING = 1e-9

# Assumed, as shares of DRAM's price, for the tiers that the user gives no price for.
_SLOWER_MEMORY_SHARE, _FLASH_SHARE = 0.5, 0.02

_GB = 1e9
_HIGHEST_PRICE = 1e15

# Halves of a trace whose needs are closer than this agree.
_LEAST_DISAGREEMENT = 1.2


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
        cls, relative: float | str | None, request_ms: float | None, latency_ns: float | None
    ) -> Self:
        """Return the target as the user gave it."""
        what = "all-DRAM throughput, like 0.95 or '95%'"
        share = None if relative is None else check_share("target", relative, what)
        if share is not None and not 0 < share <= 10:  # no tiers give more, so 95 meant 95%
            raise InvalidValueError(f"target must be a share of {what}, not {relative!r}")
        return cls(
            relative_to_all_dram=share,
            max_request_ms=check_positive("max_request_ms", request_ms),
            max_latency_ns=check_positive("max_latency_ns", latency_ns),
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

    def margin(self, outcome: Outcome) -> float:
        """Return how well the tightest part is met, as a logarithm: below 0 if it is missed."""
        modelled = outcome.modelled
        pairs = [
            (modelled.relative_to_all_dram, self.relative_to_all_dram),
            (modelled.highest_samples_per_second, self.samples_per_second),
            (self.max_request_ms, modelled.request_latency_ms.p99),
            (self.max_latency_ns, outcome.highest_latency_ns),
        ]
        ratios = (more / less for more, less in pairs if more and less)
        return math.log(min(ratios, default=1)) + _ROUNDING


class Prices:
    """A price for 10^9 bytes of each tier of some machines, whose first tiers are the same.

    Attributes
    ----------
    given
        The user's prices, or None.
    assumed
        For each other tier, its price as a share of the first tier's.
    """

    def __init__(self, prices: Mapping[str, float] | None, machines: Sequence[Scenario]) -> None:
        tiers = {tier.name: tier for machine in machines for tier in machine.profile.tiers}
        first, *slower = tiers
        given = as_mapping("prices", prices)
        if strays := [tier for tier in given if tier not in tiers]:
            raise UnknownNameError(
                f"there is a price for {strays[0]!r}, and the tiers are {', '.join(tiers)}"
            )
        given = {
            tier: check_float(f"the price of {tier!r}", given[tier], 0, _HIGHEST_PRICE)
            for tier in tiers
            if tier in given
        }
        self.given = None if prices is None else given
        if prices is not None and not any(map(self.cover, machines)):
            missing = next(tier for tier in tiers if tier not in given)
            raise InvalidValueError(f"every tier needs a price, and {missing!r} has none")
        self.assumed = {
            tier: _FLASH_SHARE if isinstance(tiers[tier], Flash) else _SLOWER_MEMORY_SHARE
            for tier in slower
            if tier not in given
        }
        self._first = given.get(first, 1.0)
        self._per_gb = {first: self._first, **given}
        self._per_gb |= {tier: share * self._first for tier, share in self.assumed.items()}
        self.warnings = []
        if self._first < max(self._per_gb.values()):
            self.warnings.append(
                f"At these prices {first!r} is cheaper than a slower tier, so the cheapest "
                "setting may not be the one with the least DRAM."
            )

    def cover(self, machine: Scenario) -> bool:
        """Return whether the user priced every tier of `machine`."""
        return self.given is not None and self.given.keys() >= set(machine.tier_names)

    def cost(self, tier_bytes: Mapping[str, int]) -> float:
        """Return the price of so many bytes of each tier."""
        cost = sum(self._per_gb[tier] * size for tier, size in tier_bytes.items())
        # Rounded, so that where prices are equal, settings tie and the least DRAM wins.
        return float(f"{cost / _GB:.13g}")


def _bytes_to_buy(machine: Scenario, candidate: Candidate) -> dict[str, int]:
    """Return DRAM with its metadata, and the rest, filling the tiers in order."""
    scenario = machine.at(candidate.page_rows, dram_bytes := candidate.dram_bytes)
    first, *slower = scenario.profile.tiers
    sizes = {first.name: dram_bytes + scenario.metadata_bytes}
    rest_bytes = scenario.total_bytes - dram_bytes
    for tier, capacity in zip(slower, scenario.capacities_bytes[1:], strict=True):
        held_bytes = rest_bytes if capacity is None else min(rest_bytes, capacity)
        # A drive keeps its copy of the rows that are in memory.
        sizes[tier.name] = scenario.total_bytes if isinstance(tier, Flash) else held_bytes
        rest_bytes -= held_bytes
    sizes[first.name] += rest_bytes
    return sizes


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One machine that could be bought, at the cheapest setting found for it.

    Attributes
    ----------
    tier_bytes
        What to buy of each tier, with the pages' metadata counted in the first.
    reached
        Whether a setting reached `target`. If none did, `setting` is the one that came nearest.
    relative_cost
        The cost over that of DRAM alone. `cost` is None without prices.
    halves_dram_bytes
        The total DRAM that the first and the second half of the trace would each need, or None if
        they agree.
    """

    tier_bytes: Mapping[str, int]
    target: Target
    reached: bool
    setting: Trial
    cost: float | None
    relative_cost: float | None
    halves_dram_bytes: tuple[int, int] | None
    trials: tuple[Trial, ...] = field(repr=False, metadata=PYTHON_ONLY)


def machines(own: Scenario) -> list[Scenario]:
    """Return the user's machine, then DRAM with CXL and DRAM with flash if it is neither."""
    slower, profile = own.profile.tiers[1:], own.settings.profile()
    known = [*slower, *profile.tiers[1:]]
    memories = [tier for tier in known if not isinstance(tier, Flash)]
    drives = [tier for tier in known if isinstance(tier, Flash)]
    others = [*memories, load_profile("ddr5-cxl").tiers[-1]][0], [*drives, drive_of(profile)][0]
    return [own] + [
        own.with_slower(tier)
        for tier in others
        # A name stands for one tier throughout a plan.
        if (len(slower) > 1 if tier in slower else tier.name not in own.tier_names)
    ]


def distinct_page_sizes(machine: Scenario, sizes: Sequence[int | None]) -> list[int | None]:
    """Return each page size that gives the tables other pages than those before it do."""
    firsts: dict[object, int | None] = {}
    for size in sizes:
        firsts.setdefault(tuple(machine.at(size, None).shapes.values()), size)
    return list(firsts.values())


class Sizer:
    """Sizes machines against one target. `dram_alone` is the choice of no slower tier."""

    def __init__(self, runner: Runner, own: Scenario, target: Target, prices: Prices) -> None:
        self._runner, self._target, self._prices = runner, target, prices
        everything = Candidate("static", own.settings.page_rows, own.total_bytes)
        static = Contender("static", "static", {})
        trial = runner.run(own.with_slower(), [static], [everything])[everything]
        # Rows that never move need no pages, and no metadata.
        trial = dataclasses.replace(
            trial, page_rows=None, metadata_bytes=0, total_dram_bytes=trial.dram_bytes
        )
        tier_bytes = {own.tier_names[0]: own.total_bytes}
        self._all_dram_cost = prices.cost(tier_bytes)
        target = target.completed(own.load.samples_per_second, trial, has_flash=False)
        trial = self._judged(trial, target, tier_bytes)
        self.dram_alone = self._choice(tier_bytes, target, trial.reached, trial, [trial])

    def size(
        self, machine: Scenario, contenders: Sequence[Contender], page_sizes: Sequence[int | None]
    ) -> Choice:
        """Return the cheapest setting of `machine`. Without prices, that has the least DRAM."""
        load, trials = machine.load.samples_per_second, dict[Candidate, Trial]()
        target = self._target.completed(load, self.dram_alone.setting, machine.has_flash)
        bought = functools.cache(functools.partial(_bytes_to_buy, machine))

        def cost(candidate: Candidate) -> float:
            if self._prices.given is None:
                return bought(candidate)[machine.tier_names[0]]
            return self._prices.cost(bought(candidate))

        def reaches(candidates: Sequence[Candidate]) -> list[bool]:
            for candidate, trial in self._runner.run(machine, contenders, candidates).items():
                trials[candidate] = self._judged(trial, target, bought(candidate))
            return [candidate in trials and trials[candidate].reached for candidate in candidates]

        names = [contender.name for contender in contenders]
        sizes = machine.total_bytes, machine.least_page_bytes
        page_sizes = distinct_page_sizes(machine, page_sizes)
        best = DramSearch(names, page_sizes, *sizes, cost, reaches).cheapest()
        shown = best or max(trials, key=lambda candidate: target.margin(trials[candidate]))
        ordered = sorted(trials.values(), key=lambda t: (t.page_rows or 0, t.policy, t.dram_bytes))
        return self._choice(bought(shown), target, best is not None, trials[shown], ordered)

    def _judged(self, trial: Trial, target: Target, tier_bytes: Mapping[str, int]) -> Trial:
        cost = None if self._prices.given is None else self._prices.cost(tier_bytes)
        return dataclasses.replace(trial, reached=target.margin(trial) >= 0, cost=cost)

    def _choice(
        self,
        tier_bytes: Mapping[str, int],
        target: Target,
        reached: bool,
        setting: Trial,
        trials: Sequence[Trial],
    ) -> Choice:
        cost, all_dram_cost = self._prices.cost(tier_bytes), self._all_dram_cost
        return Choice(
            tier_bytes=tier_bytes,
            target=target,
            reached=reached,
            setting=setting,
            cost=setting.cost,
            relative_cost=cost / all_dram_cost if all_dram_cost else None,
            halves_dram_bytes=_halves(target, setting, trials) if reached else None,
            trials=tuple(trials),
        )


def _halves(target: Target, setting: Trial, trials: Sequence[Trial]) -> tuple[int, int] | None:
    """Return the total DRAM from which each half reaches the target, if they disagree."""
    family = [trial for trial in trials if trial.label == setting.label]
    needs = []
    for half in range(len(setting._halves)):
        margins = [target.margin(trial._halves[half]) for trial in family]
        missed = max((index for index, margin in enumerate(margins) if margin < 0), default=-1)
        need = family[max(missed, 0)].total_dram_bytes
        if 0 <= missed < len(family) - 1:  # it lies between two sizes that were tried
            part = margins[missed] / (margins[missed] - margins[missed + 1])
            need = round(need * (family[missed + 1].total_dram_bytes / need) ** part)
        needs.append(need)
    disagree = needs and max(needs) > _LEAST_DISAGREEMENT * min(needs)
    return (needs[0], needs[1]) if disagree else None

"""The machines that a buyer chooses between, and the least DRAM that each needs."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tierstore._planning.contenders import Contender
from tierstore._planning.prices import Prices, bytes_to_buy
from tierstore._planning.results import PYTHON_ONLY
from tierstore._planning.scenario import Scenario, drive_of
from tierstore._planning.search import Candidate, Family, Problem, cheapest
from tierstore._planning.targets import Target
from tierstore._planning.trials import Runner, Scenarios, Trial, fits
from tierstore.hardware import Curve, Flash, Profile, load_profile

# Halves of a trace whose needs are closer than this agree.
_LEAST_DISAGREEMENT = 1.2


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


def machines(own: Scenarios, profile: Profile) -> list[Scenarios]:
    """Return the user's machine, then DRAM with CXL and DRAM with flash if it is neither."""
    slower = base_of(own).profile.tiers[1:]
    known = [*slower, *profile.tiers[1:]]
    memories = [tier for tier in known if not isinstance(tier, Flash)]
    drives = [tier for tier in known if isinstance(tier, Flash)]
    others = [*memories, load_profile("ddr5-cxl").tiers[-1]][0], [*drives, drive_of(profile)][0]
    taken = base_of(own).tier_names
    return [own] + [
        {size: with_slower(scenario, tier) for size, scenario in own.items()}
        for tier in others
        # A name stands for one tier throughout a plan.
        if (len(slower) > 1 if tier in slower else tier.name not in taken)
    ]


def base_of(machine: Scenarios) -> Scenario:
    """Return a machine at the first of its page sizes."""
    return next(iter(machine.values()))


def _dram_alone(runner: Runner, base: Scenario) -> Trial:
    """Return the trial of a machine with no slower tier. Its rows need no metadata."""
    alone = with_slower(base)
    everything = Candidate(Family("static", None), base.total_bytes)
    (trial,) = runner.run({None: alone}, [Contender("static", "static", {})], [everything])
    return dataclasses.replace(trial, metadata_bytes=0, total_dram_bytes=trial.dram_bytes)


class Sizer:
    """Sizes machines against one target, beside DRAM alone."""

    def __init__(self, runner: Runner, base: Scenario, target: Target, prices: Prices) -> None:
        self._runner, self._target, self._prices = runner, target, prices
        self._load = base.load.samples_per_second
        self._all_dram = _dram_alone(runner, base)
        self._all_dram_bytes = {base.tier_names[0]: base.total_bytes}

    def dram_alone(self) -> Choice:
        """Return the choice of no slower tier."""
        target = self._target.completed(self._load, self._all_dram, has_flash=False)
        trial = self._judged(self._all_dram, target, self._all_dram_bytes)
        return self._choice(self._all_dram_bytes, target, trial.reached, trial, [trial])

    def size(self, machine: Scenarios, contenders: Sequence[Contender]) -> Choice:
        """Return the cheapest setting of `machine`. Without prices, that has the least DRAM."""
        base, trials = base_of(machine), dict[Candidate, Trial]()
        target = self._target.completed(self._load, self._all_dram, base.has_flash)

        def bought(candidate: Candidate) -> dict[str, int]:
            return bytes_to_buy(machine[candidate.family.page_rows], candidate.dram_bytes)

        def cost(candidate: Candidate) -> float:
            if self._prices.given is None:
                return bought(candidate)[base.tier_names[0]]
            return self._prices.cost(bought(candidate))

        def reaches(candidates: Sequence[Candidate]) -> list[bool]:
            possible = [c for c in candidates if fits(machine[c.family.page_rows], c)]
            results = self._runner.run(machine, contenders, possible)
            for candidate, trial in zip(possible, results, strict=True):
                trials[candidate] = self._judged(trial, target, bought(candidate))
            return [candidate in trials and trials[candidate].reached for candidate in candidates]

        best = cheapest(
            Problem(
                policies=[contender.name for contender in contenders],
                page_sizes=list(machine),
                total_bytes=base.total_bytes,
                least_step_bytes=min(s.page_bytes for s in base.shapes.values() if s.rows),
                cost=cost,
                reaches=reaches,
            )
        )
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
        all_dram_cost = self._prices.cost(self._all_dram_bytes)
        return Choice(
            tier_bytes=tier_bytes,
            target=target,
            reached=reached,
            setting=setting,
            cost=setting.cost,
            relative_cost=self._prices.cost(tier_bytes) / all_dram_cost if all_dram_cost else None,
            halves_dram_bytes=_halves(target, setting, trials) if reached else None,
            trials=tuple(trials),
        )


def with_slower(scenario: Scenario, *slower: Curve) -> Scenario:
    """Return the scenario with these tiers after its first, each as large as is needed."""
    profile = dataclasses.replace(scenario.profile, tiers=[scenario.profile.tiers[0], *slower])
    return dataclasses.replace(
        scenario, profile=profile, capacities_bytes=(None,) * (1 + len(slower))
    )


def _halves(target: Target, setting: Trial, trials: Sequence[Trial]) -> tuple[int, int] | None:
    """Return the total DRAM from which each half reaches the target, if they disagree."""
    family = [t for t in trials if (t.policy, t.page_rows) == (setting.policy, setting.page_rows)]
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

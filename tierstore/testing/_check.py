"""`check_policy`: runs a policy through the real engine on generated cases."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import hypothesis
import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_bool, check_int
from tierstore._base.errors import InvalidTypeError, PolicyError
from tierstore._engine.engine import DryMover, Engine, Traffic
from tierstore.policies import Layout, Policy, make_policy
from tierstore.testing._strategies import Case, DrawnEpoch, cases

# A policy has settled once it is quiet for this long, and is given this long to get there.
_QUIET_EPOCHS, _PATIENCE_EPOCHS = 20, 200

Factory = str | Callable[[], Policy]


def check_policy(
    factory: Factory,
    *,
    examples: int = 200,
    settles: bool = True,
    tight: bool = False,
    restarts: bool = False,
    seed: int = 0,
) -> None:
    """Property-test a policy, and raise ``AssertionError`` with a small case if it fails.

    The policy must not raise. Its placements and moves must be valid and keep to the capacities
    and the budget. Two copies must answer the same input alike. It must stop moving pages when the
    traffic stays the same. If it has ``heat()``, it must be able to start from that heat. If it
    has ``forget(pages)``, those pages must then have the least heat.

    Parameters
    ----------
    factory
        A policy's class or name, or a function that returns a new policy on each call.
    examples
        How many cases to try.
    settles
        False skips the test of steady traffic, for a policy that is meant to keep exploring.
    tight
        Also try tiers with no room to spare, where the last cannot take every page.
    restarts
        Also call ``start`` again on the same object, with its heat and other capacities, as
        ``Store.resize`` and ``Store.reload`` do.
    seed
        Chooses the cases. One seed always gives the same ones.
    """
    __tracebackhide__ = True
    examples, seed = check_int("examples", examples, 1), check_int("seed", seed)
    settles, tight = check_bool("settles", settles), check_bool("tight", tight)
    restarts = check_bool("restarts", restarts)
    if (first := make_policy(factory)) is make_policy(factory):
        raise InvalidTypeError(
            "check_policy needs a new policy for each case: pass a class or a function that "
            "builds one, not a policy object"
        )
    failures: list[tuple[Case, _Violation]] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(cases(tight))
    def holds(case: Case) -> None:
        try:
            _check_case(factory, case, settles, restarts)
        except _Violation as violation:
            failures.append((case, violation))
            raise _Violation from None  # one kind of failure, so that any may shrink to any other

    # A policy that is not deterministic may pass a case that it once failed: that is Flaky.
    with contextlib.suppress(_Violation, hypothesis.errors.Flaky):
        holds()
    if failures:
        case, violation = failures[-1]
        message = f"{type(first).__name__} {violation}\nThe smallest case found:\n{case}"
        raise AssertionError(message) from violation.__cause__


class _Violation(Exception):
    """What the policy did wrong, as the rest of a sentence that begins with its name."""


class _Subject:
    """One policy in an engine, to which this is also the source of latencies."""

    def __init__(self, factory: Factory | Policy, layout: Layout, budget_bytes: int) -> None:
        self._latency_ns = np.zeros(layout.tier_count)
        heat = None if layout.heat is None else np.array(layout.heat)  # the case's must not change
        layout = dataclasses.replace(layout, heat=heat)
        with _blamed("start()" if heat is None else "start() from heat"):
            self.policy = make_policy(factory)
            self.engine = Engine(layout, self.policy, DryMover(), self, budget_bytes)

    def latency_ns(self, traffic: Traffic) -> NDArray[np.float64]:
        return self._latency_ns

    def step(self, reads: DrawnEpoch, upcoming: DrawnEpoch) -> dict[int, int]:
        self._latency_ns = np.array(reads.latency_ns)
        foresight = upcoming.page_counts() if self.engine.needs_foresight else None
        with _blamed(f"epoch {self.engine.epochs}"):
            moves = self.engine.run_epoch(reads.page_counts(), foresight).moves
        return dict(zip(moves.pages.tolist(), moves.targets.tolist(), strict=True))

    def heat(self) -> NDArray[Any] | None:
        with _blamed("heat()"):
            heat = self.engine.heat()
        if heat is not None and not np.isfinite(heat).all():
            raise _Violation(f"returned heat that is not finite: {heat.tolist()}")
        return heat


def _check_case(factory: Factory, case: Case, settles: bool, restarts: bool) -> None:
    run, twin = (_Subject(factory, case.layout, case.budget_bytes) for _ in range(2))
    _check_same("start()", run.engine.placement.tolist(), twin.engine.placement.tolist())
    steady = case.epochs[-1]
    for index, step in enumerate(zip(case.epochs, [*case.epochs[1:], steady], strict=True)):
        _check_same(f"epoch {index}", run.step(*step), twin.step(*step))
    if settles:
        _check_settles(run, steady)
    if (heat := run.heat()) is not None:
        _Subject(factory, dataclasses.replace(case.layout, heat=heat), case.budget_bytes)
    if hasattr(run.policy, "forget"):
        _check_forgets(run, steady)
    if restarts:
        _check_restarts(run, case)


def _check_forgets(run: _Subject, steady: DrawnEpoch) -> None:
    pages = np.arange(0, run.engine.layout.page_count, 2)
    with _blamed(f"forget({pages.tolist()})"):
        run.policy.forget(pages)  # type: ignore[attr-defined]
    if (heat := run.heat()) is not None and heat[pages].max() > heat.min():
        raise _Violation(f"still has heat after forget({pages.tolist()}): {heat.tolist()}")
    run.step(steady, steady)


def _check_restarts(run: _Subject, case: Case) -> None:
    layout = case.layout
    capacities = layout.capacity_bytes.copy()
    capacities[0] //= 2
    capacities[-1] = np.diff(layout.page_offsets) @ layout.page_bytes
    try:
        layout = dataclasses.replace(layout, capacity_bytes=capacities, heat=run.heat())
        again = _Subject(run.policy, layout, case.budget_bytes)
        for reads in case.epochs:
            again.step(reads, reads)
    except _Violation as violation:
        message = f"{violation}, once started again with capacity_bytes {capacities.tolist()}"
        raise _Violation(message) from violation.__cause__


def _check_same(where: str, answer: object, twin_answer: object) -> None:
    if answer != twin_answer:
        raise _Violation(
            f"is not deterministic: in {where}, one copy answered {answer} and another "
            f"{twin_answer}. Keep state in the object, and seed randomness with layout.seed."
        )


def _check_settles(run: _Subject, steady: DrawnEpoch) -> None:
    quiet = 0
    last_moves: dict[int, int] = {}
    for _ in range(_PATIENCE_EPOCHS):
        moves = run.step(steady, steady)
        quiet, last_moves = (0, moves) if moves else (quiet + 1, last_moves)
        if quiet == _QUIET_EPOCHS:
            return
    raise _Violation(
        f"does not settle: with the last epoch repeated {_PATIENCE_EPOCHS} times, it still moves "
        f"pages to tiers: {last_moves}"
    )


@contextlib.contextmanager
def _blamed(where: str) -> Iterator[None]:
    try:
        yield
    except PolicyError as error:
        raise _Violation(f"gave an invalid answer in {where}: {error}") from None
    except Exception as error:
        raise _Violation(f"raised {type(error).__name__} in {where}: {error}") from error

"""Property tests for placement policies: the real engine runs them on generated cases.

It needs the ``testing`` extra, which is Hypothesis. Each strategy shrinks toward two tiers, one
small table and few reads. Some versions of Hypothesis parse a lambda's source each time that a
strategy is made from it, so strategies are made once where they can be, and take no lambdas.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_bool, check_int
from tierstore._base.errors import InvalidTypeError, MissingExtraError, PolicyError
from tierstore._engine.counts import PageCounts
from tierstore._engine.engine import DryMover, Engine, FixedLatencies
from tierstore.policies import Epoch, Layout, Moves, Policy, make_policy

try:
    import hypothesis
    from hypothesis import strategies as st
except ImportError as error:
    raise MissingExtraError(
        "tierstore.testing needs Hypothesis: pip install 'tierstore[testing]'"
    ) from error

__all__ = ["check_policy", "epochs", "layouts"]

# A policy has settled once it is quiet for this long, and is given this long to get there.
_QUIET_EPOCHS, _PATIENCE_EPOCHS = 20, 200

# Some sizes divide each other, and some, like those of quantised rows, do not.
_ROW_BYTES = (64, 256, 72, 36)
_PAGE_ROWS = (1, 2, 8)
_LATENCIES_NS = (100.0, 250.0, 400.0, 1000.0)
_AMPLE_BUDGET_BYTES = 1 << 28
_MOST_EPOCHS = 8

_COUNTS, _HEATS = st.integers(1, 5) | st.integers(1, 1000), st.integers(1, 50)

_Factory = str | Callable[[], Policy]


def check_policy(
    factory: _Factory,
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
    failures: list[tuple[_Case, _Violation]] = []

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
    @hypothesis.given(_cases(tight))
    def holds(case: _Case) -> None:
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


def layouts(*, max_pages: int = 24, tight: bool = False) -> st.SearchStrategy[Layout]:
    """Return a strategy for layouts of 1 to 3 tables in 1 to 4 tiers.

    They have mixed page sizes, empty tables, tiers with no room, and heat or none.

    Parameters
    ----------
    max_pages
        The most pages in a table.
    tight
        If False, the last tier can hold every page. If True, the tiers may have no byte to spare,
        though some placement always fits.
    """
    return _layouts(check_int("max_pages", max_pages, 1), check_bool("tight", tight))


@st.composite
def epochs(draw: st.DrawFn, layout: Layout, placement: NDArray[np.uint8]) -> Epoch:
    """Return a strategy for a first epoch of `layout`, with its pages at `placement`."""

    class Witness:
        def start(self, layout: Layout) -> NDArray[np.uint8]:
            return placement

        def step(self, epoch: Epoch) -> Moves:
            self.epoch = epoch
            return Moves()

    reads = draw(_reads(layout.page_count, layout.tier_count))
    witness, latencies = Witness(), FixedLatencies(reads.latency_ns)
    engine = Engine(layout, witness, DryMover(), latencies, draw(_budgets(layout)))
    engine.run_epoch(reads.page_counts())
    return witness.epoch


@dataclass(frozen=True)
class _DrawnEpoch:
    """One epoch's input, which does not depend on where the pages are."""

    counts: dict[int, int]
    sample_rate: float
    latency_ns: list[float]

    def page_counts(self) -> PageCounts:
        """Return the reads as the engine takes them."""
        pages = sorted(self.counts)
        counts = np.array([self.counts[page] for page in pages], np.int64)
        lookups = round(int(counts.sum()) / self.sample_rate)
        return PageCounts(np.array(pages, np.int64), counts, lookups, self.sample_rate)

    def __str__(self) -> str:
        rate = "" if self.sample_rate == 1 else f", sample_rate {self.sample_rate:g}"
        return f"reads {dict(sorted(self.counts.items()))}, latency_ns {self.latency_ns}{rate}"


@dataclass(frozen=True)
class _Case:
    """A layout and some epochs, in plain numbers that read well when printed."""

    layout: Layout
    budget_bytes: int
    epochs: list[_DrawnEpoch]

    def __str__(self) -> str:
        layout = self.layout
        fields = ["page_offsets", "page_bytes", "row_bytes", "capacity_bytes"]
        fields += ["heat"] * (layout.heat is not None)
        lines = [f"{field}: {getattr(layout, field).tolist()}" for field in fields]
        lines += [f"seed: {layout.seed}", f"budget_bytes: {self.budget_bytes}"]
        lines += [f"epoch {index}: {reads}" for index, reads in enumerate(self.epochs)]
        return "\n".join(f"  {line}" for line in lines)


@st.composite
def _cases(draw: st.DrawFn, tight: bool) -> _Case:
    layout = draw(layouts(tight=tight))
    each = _reads(layout.page_count, layout.tier_count)
    reads = draw(st.lists(each, min_size=1, max_size=_MOST_EPOCHS))
    return _Case(layout, draw(_budgets(layout)), reads)


@st.composite
def _layouts(draw: st.DrawFn, max_pages: int, tight: bool) -> Layout:
    tier_count = draw(st.sampled_from([2, 2, 2, 3, 3, 1, 4]))
    tables = draw(_tables(max_pages))
    row_bytes, page_rows, pages = np.array(tables).T
    page_bytes = row_bytes * page_rows
    # Capacities come from sharing the pages out, so that they can always be met.
    capacities, left = [], pages
    for _ in range(tier_count - 1):
        taken = np.array([draw(st.integers(0, int(count))) for count in left])
        capacities.append(int(taken @ page_bytes) + draw(st.sampled_from([0, 0, 1, 100])))
        left = left - taken
    capacities.append(int((left if tight else pages) @ page_bytes))
    count = int(pages.sum())
    heat = draw(st.none() | _by_page(count, _HEATS))
    return Layout(
        table_names=tuple(f"table{index}" for index in range(len(tables))),
        page_offsets=np.cumsum([0, *pages]),
        page_bytes=page_bytes,
        row_bytes=row_bytes,
        capacity_bytes=np.array(capacities),
        heat=None if heat is None else np.array([heat.get(p, 0) for p in range(count)], "f4"),
        seed=draw(st.integers(0, 3)),
    )


@functools.cache
def _tables(max_pages: int) -> st.SearchStrategy[list[tuple[int, int, int]]]:
    """Return a strategy for each table's row bytes, page rows and pages."""

    def has_pages(tables: list[tuple[int, int, int]]) -> bool:
        return any(pages for _, _, pages in tables)

    sizes = st.sampled_from(_ROW_BYTES), st.sampled_from(_PAGE_ROWS)
    table = st.tuples(*sizes, st.integers(0, max_pages))
    return st.lists(table, min_size=1, max_size=3).filter(has_pages)


@functools.cache
def _by_page(page_count: int, values: st.SearchStrategy[int]) -> st.SearchStrategy[dict[int, int]]:
    # Not `dictionaries`, which draws again and again to find a page that it has not had.
    pairs = st.tuples(st.integers(0, max(page_count - 1, 0)), values)
    return st.lists(pairs, max_size=page_count).map(dict)


@st.composite
def _reads(draw: st.DrawFn, page_count: int, tier_count: int) -> _DrawnEpoch:
    counts = draw(_by_page(page_count, _COUNTS))
    if draw(st.booleans()):  # those are nearly always sparse, and would seldom fill a tier
        counts = dict.fromkeys(range(page_count), draw(_COUNTS)) | counts
    sample_rate, latency_ns = draw(st.sampled_from([1.0, 1.0, 0.125])), [0.0] * tier_count
    if draw(st.booleans()):
        latency_ns = [draw(st.sampled_from(_LATENCIES_NS)) for _ in latency_ns]
    return _DrawnEpoch(counts, sample_rate, latency_ns)


def _budgets(layout: Layout) -> st.SearchStrategy[int]:
    return st.just(_AMPLE_BUDGET_BYTES) | st.integers(0, 4 * int(layout.page_bytes.max()))


class _Violation(Exception):
    """What the policy did wrong, as the rest of a sentence that begins with its name."""


class _Subject:
    """One policy in an engine. What goes wrong there is raised as a `_Violation`."""

    def __init__(self, factory: _Factory | Policy, layout: Layout, budget_bytes: int) -> None:
        self._latencies = FixedLatencies([])
        heat = None if layout.heat is None else np.array(layout.heat)  # the case's must not change
        with _blamed("start()" if heat is None else "start() from heat"):
            self.policy, layout = make_policy(factory), replace(layout, heat=heat)
            self.engine = Engine(layout, self.policy, DryMover(), self._latencies, budget_bytes)

    def step(self, reads: _DrawnEpoch, upcoming: _DrawnEpoch) -> dict[int, int]:
        self._latencies.values_ns = reads.latency_ns
        with _blamed(f"epoch {self.engine.epochs}"):
            moves = self.engine.run_epoch(reads.page_counts(), upcoming.page_counts()).moves
        return dict(zip(moves.pages.tolist(), moves.targets.tolist(), strict=True))

    def heat(self) -> NDArray[Any] | None:
        with _blamed("heat()"):
            heat = self.engine.heat()
        if heat is not None and not np.isfinite(heat).all():
            raise _Violation(f"returned heat that is not finite: {heat.tolist()}")
        return heat


def _check_case(factory: _Factory, case: _Case, settles: bool, restarts: bool) -> None:
    run, twin = (_Subject(factory, case.layout, case.budget_bytes) for _ in range(2))
    _check_same("start()", run.engine.placement.tolist(), twin.engine.placement.tolist())
    steady = case.epochs[-1]
    for index, step in enumerate(zip(case.epochs, [*case.epochs[1:], steady], strict=True)):
        _check_same(f"epoch {index}", run.step(*step), twin.step(*step))
    if settles:
        _check_settles(run, steady)
    if (heat := run.heat()) is not None:
        _Subject(factory, replace(case.layout, heat=heat), case.budget_bytes)
    if hasattr(run.policy, "forget"):
        _check_forgets(run, steady)
    if restarts:
        _check_restarts(run, case)


def _check_forgets(run: _Subject, steady: _DrawnEpoch) -> None:
    pages = np.arange(0, run.engine.layout.page_count, 2)
    with _blamed(f"forget({pages.tolist()})"):
        run.policy.forget(pages)  # type: ignore[attr-defined]
    if (heat := run.heat()) is not None and heat[pages].max() > heat.min():
        raise _Violation(f"still has heat after forget({pages.tolist()}): {heat.tolist()}")
    run.step(steady, steady)


def _check_restarts(run: _Subject, case: _Case) -> None:
    layout = case.layout
    capacities = layout.capacity_bytes.copy()
    capacities[0] //= 2
    capacities[-1] = layout.total_bytes
    try:
        layout = replace(layout, capacity_bytes=capacities, heat=run.heat())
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


def _check_settles(run: _Subject, steady: _DrawnEpoch) -> None:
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

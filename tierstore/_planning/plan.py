"""`plan`: what to buy to reach a target, and that store as code and as a command to paste."""

import dataclasses
import json
import keyword
import shlex
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from tierstore._base.errors import InvalidTypeError, InvalidValueError
from tierstore._base.shapes import table_shape
from tierstore._base.sizes import GIB, KIB, MIB, format_size
from tierstore._planning.choices import Choice, Prices, Sizer, Target, distinct_page_sizes, machines
from tierstore._planning.passes import check_dry_fits
from tierstore._planning.results import PYTHON_ONLY, Printable, TraceSummary
from tierstore._planning.scenario import Scenario
from tierstore._planning.search import Runner, Trial, four_fifths
from tierstore._planning.settings import (
    Contender,
    PolicyOptions,
    Progress,
    Settings,
    TraceSource,
    as_list,
    as_trace,
    check_progress,
    name_contenders,
)
from tierstore.hardware import Curve, Flash
from tierstore.traces import Trace

DEFAULT_POLICIES = ("frequency", "cxl-aware")
DEFAULT_PAGE_SIZES = (None, 1, 8, 64)

# A machine that is shown only for comparison is tried with this alone, which halves its cost.
_COMPARED_POLICY = Contender("frequency", "frequency", {})

_LEAST_EPOCHS = 20
_LEAST_READS_PER_ROW = 3
_LEAST_WARMUP_READS_PER_PAGE = 2
# A first half that needs this many times the second's DRAM was still learning.
_LARGEST_FALL = 1.4
# In skewed traffic, only about this share of the rows seen has been read often enough to rank.
# A larger DRAM is then filled by chance, which matters if first reads are most of the misses.
_RANKED_SHARE, _NEW_SHARE, _LEAST_MISS_SHARE = 1 / 3, 0.8, 0.01

_STORE_BUDGET_BYTES = 256 * MIB  # the default, which code to paste need not give


@dataclass(frozen=True, kw_only=True)
class Plan(Printable):
    """The result of `plan`. Every throughput and latency in it is modelled.

    Attributes
    ----------
    recommendation
        The cheapest setting that reached the target, as did every larger size of it that was
        tried. None if there is no such setting.
    dram_alone
        Whether DRAM alone reaches the target and costs no more than `recommendation`, which is
        always a setting with a slower tier. The code then builds a store of one tier.
    too_short
        Whether the trace is too short to support the recommendation. `warnings` says why.
    total_dram_range_bytes
        The least and the most DRAM that the halves of the trace need, or None if they agree.
    choices
        DRAM alone, the recommended machine, and the others, side by side.
    fifth_less
        The recommendation with a fifth less DRAM, or None if it has none to lose.
    store_call, torch_call
        Python source that builds the recommended store, from arrays or from a torch model.
    share_command
        The ``tierstore share`` line that serves a save from that store.
    trials
        Every setting of the recommended machine that was replayed.
    """

    trace: TraceSummary
    target: Target
    recommendation: Trial | None
    dram_alone: bool
    too_short: bool
    total_dram_range_bytes: tuple[int, int] | None
    choices: tuple[Choice, ...]
    fifth_less: Trial | None
    store_call: str | None
    torch_call: str | None
    share_command: str | None
    trials: tuple[Trial, ...]
    _replay_flags: str = field(repr=False, metadata=PYTHON_ONLY)


def plan(
    trace: TraceSource,
    *,
    target: float | str | None = None,
    max_request_ms: float | None = None,
    max_latency_ns: float | None = None,
    prices: Mapping[str, float] | None = None,
    policies: str | Sequence[str] = DEFAULT_POLICIES,
    options: PolicyOptions | None = None,
    page_rows: int | Sequence[int] | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Plan:
    """Search DRAM size, page size and policy for the cheapest setting that reaches a target.

    Each setting is a dry `replay`, and the options not described here are as there. The machine
    must hold the load, if there is one. With neither `target` nor `max_request_ms`, the 99th
    percentile under that load may be 1.5 times that of DRAM alone, and 1 ms more with flash;
    without a load, `target` is 95%.

    Parameters
    ----------
    target
        A share of the saturated throughput with every row in DRAM, as ``0.9`` or ``"90%"``.
    max_request_ms
        A limit on the 99th percentile of request latency.
    max_latency_ns
        A limit on the loaded latency of every tier that serves lookups.
    prices
        For each tier, the price of 10^9 bytes. The cheapest machine whose tiers all have one is
        recommended. Without them, it is the one that `hardware` and `tiers` describe, with the
        least DRAM. Page metadata counts as DRAM either way.
    policies
        The names of those to try.
    page_rows
        The page sizes to try. Default: each table's own, 1, 8 and 64.
    tiers
        Sizes for the tiers after the first.
    executor
        Runs the replays, with the same result. Its workers need none of the trace's files.
    progress
        Called with the work done and its total, which grows as the search narrows.
    """
    given, progress = Settings.from_keywords(settings), check_progress(progress)
    asked = Target.checked(target, max_request_ms, max_latency_ns)
    if executor is not None and not isinstance(executor, Executor):
        raise InvalidTypeError(f"executor must be a concurrent.futures.Executor, not {executor!r}")
    contenders = servable_contenders(policies, options)
    trace = as_trace(trace, given.seed)
    page_sizes = DEFAULT_PAGE_SIZES if page_rows is None else as_list("page_rows", page_rows)
    own = _own_machine(trace, given, page_sizes)
    page_sizes, offered = [size and int(size) for size in page_sizes], machines(own)
    price_list = Prices(prices, offered)
    rivals = [index for index, machine in enumerate(offered) if price_list.cover(machine)] or [0]

    sizer = Sizer(Runner(trace, own, executor, progress), own, asked, price_list)
    sized = [
        sizer.size(machine, contenders if index in rivals else [_COMPARED_POLICY], page_sizes)
        for index, machine in enumerate(offered)
    ]
    winner = min(rivals, key=lambda index: (not sized[index].reached, sized[index].cost or 0))
    alone, choice = sizer.dram_alone, sized.pop(winner)

    chosen = choice.setting
    scenario = offered[winner].at(chosen.page_rows, chosen.dram_bytes)
    is_dearer = chosen.total_dram_bytes >= scenario.total_bytes or (choice.relative_cost or 0) >= 1
    dram_alone = choice.reached and alone.reached and is_dearer
    (policy,) = (c.fitted_to(scenario.profile) for c in contenders if c.name == chosen.policy)
    source = own.with_slower() if dram_alone else scenario, policy
    short = _reasons_it_is_short(trace, scenario, choice)
    needs = choice.halves_dram_bytes and (*choice.halves_dram_bytes, chosen.total_dram_bytes)
    return Plan(
        settings={
            **scenario.shown_settings(trace, contenders),
            "tiers": dict(zip(scenario.tier_names[1:], scenario.capacities_bytes[1:], strict=True)),
            "page_rows": distinct_page_sizes(scenario, page_sizes),
            "prices": price_list.given,
            "assumed_price_shares": price_list.assumed,
            "default_target": asked.is_open,
        },
        warnings=(*own.warnings, *price_list.warnings, *_cautions(choice, short)),
        trace=TraceSummary.of(trace),
        target=choice.target,
        recommendation=chosen if choice.reached else None,
        dram_alone=dram_alone,
        too_short=bool(short),
        total_dram_range_bytes=(min(needs), max(needs)) if needs else None,
        choices=(alone, choice, *sized),
        fifth_less=_fifth_less(choice),
        store_call=_store_call(*source) if choice.reached else None,
        torch_call=_torch_call(*source) if choice.reached else None,
        share_command=_share_command(*source) if choice.reached else None,
        trials=choice.trials,
        _replay_flags=_replay_flags(*source),
    )


def servable_contenders(
    policies: str | Sequence[str], options: PolicyOptions | None
) -> list[Contender]:
    """Return the contenders, each of which a live store could be given by name."""
    contenders = name_contenders(policies, options)
    for contender in contenders:
        if contender.source != contender.name:
            raise InvalidTypeError(
                f"plan builds each policy many times, so it takes names such as 'module:Class', "
                f"not {contender.source!r}"
            )
        if getattr(contender.make(), "needs_foresight", False):
            raise InvalidValueError(
                f"policy {contender.name!r} needs to see the future, so no store can use it: "
                "compare with it in a replay"
            )
    return contenders


def _own_machine(trace: Trace, given: Settings, page_sizes: Sequence[int | None]) -> Scenario:
    """Return the user's machine at the first page size, having checked it at each."""
    if given.dram is not None or given.given_tiers()[0].get("dram") is not None:
        raise InvalidValueError("plan finds the size of DRAM, so it takes no size for DRAM itself")
    own = Scenario.of(trace, dataclasses.replace(given, dram="100%", page_rows=page_sizes[0]))
    for size in page_sizes:
        check_dry_fits(own.at(size, None), 1)
    if len(own.tier_names) == 1:
        raise InvalidValueError(
            "plan finds the size of DRAM, so it needs a slower tier: use a profile that has one, "
            "or add a drive with --tier flash=100%"
        )
    return own


def _fifth_less(choice: Choice) -> Trial | None:
    chosen = choice.setting
    smaller = chosen.label, four_fifths(chosen.dram_bytes)
    found = (t for t in choice.trials if (t.label, t.dram_bytes) == smaller)
    return next(found, None) if choice.reached and chosen.dram_bytes else None


def _reasons_it_is_short(trace: Trace, scenario: Scenario, choice: Choice) -> list[str]:
    """Return why a longer trace of the same traffic may well give another answer."""
    reasons: list[str] = []
    setting = choice.setting
    if choice.reached and setting.dram_bytes == 0:  # there is no placement to learn
        return reasons
    if (epochs := scenario.counted_epochs) < _LEAST_EPOCHS:
        reasons.append(f"the epochs after the warm-up number {epochs}, fewer than {_LEAST_EPOCHS}")
    if not choice.reached:
        return reasons
    if (reads_per_row := trace.lookups / trace.distinct_rows) < _LEAST_READS_PER_ROW:
        reasons.append(f"it reads each of its rows only {reads_per_row:.1f} times on average")
    dram_share = setting.dram_bytes / scenario.total_bytes
    dram_pages = round(dram_share * scenario.page_count)
    warmup_reads = trace.lookups * scenario.warmup_samples // trace.samples
    misses = max(1 - setting.lookup_share[scenario.tier_names[0]], _LEAST_MISS_SHARE)
    if dram_pages > _RANKED_SHARE * trace.distinct_rows and 1 / reads_per_row > _NEW_SHARE * misses:
        reasons.append(
            f"DRAM would hold {dram_pages:,} pages, and it reads only {trace.distinct_rows:,} "
            "rows, many of them too seldom to rank"
        )
    elif dram_share < 1 and warmup_reads < _LEAST_WARMUP_READS_PER_PAGE * dram_pages:
        reasons.append(
            f"the warm-up has about {warmup_reads:,} lookups to choose {dram_pages:,} pages by"
        )
    early, late = choice.halves_dram_bytes or (1, 1)
    if early > _LARGEST_FALL * late:
        reasons.append("the DRAM that it needs is still falling at its end")
    return reasons


def _cautions(choice: Choice, reasons: list[str]) -> list[str]:
    """Return the warnings that go with a plan."""
    found = []
    if reasons:
        found.append(f"The trace is too short to support the answer: {'; '.join(reasons)}.")
    if choice.halves_dram_bytes is not None:
        early, late = map(format_size, choice.halves_dram_bytes)
        found.append(
            f"The traffic has not settled: after the warm-up, its first half needs {early} of DRAM "
            f"and its second {late}."
        )
    if choice.reached and choice.setting.policy == "static":
        found.append(
            "static was placed by the warm-up's counts. A new store has none, and does as well "
            "only if it is opened from a save that holds learnt heat."
        )
    return found


def _store_call(scenario: Scenario, contender: Contender) -> str:
    """Return the call for arrays. It reads the caller's ``weights``, by the table's name."""
    tables = [
        f"{_text(name)}: tierstore.Table(weights[{_text(name)}], dtype={_text(shape.dtype)}, "
        f"page_rows={shape.page_rows}),"
        for name, shape in scenario.shapes.items()
    ]
    arguments = ["{", *_indented(tables), "},", *_options(scenario, contender)]
    return "\n".join(["import tierstore\n", "store = tierstore.Store(", *_indented(arguments), ")"])


def _torch_call(scenario: Scenario, contender: Contender) -> str:
    """Return the call for the caller's ``model``.

    A log's columns are not the model's module paths, so tables are named only where they differ.
    """
    arguments, shapes = ["model.eval(),"], scenario.shapes
    if any(shape.dtype != "fp32" for shape in shapes.values()):
        arguments.append(f"dtype={_by_table({n: _text(s.dtype) for n, s in shapes.items()})},")
    defaults = [table_shape(s.rows, s.dim, s.dtype) for s in shapes.values()]
    if list(shapes.values()) != [s.over_file() if scenario.has_flash else s for s in defaults]:
        page_rows = _by_table({name: str(shape.page_rows) for name, shape in shapes.items()})
        arguments.append(f"page_rows={page_rows},")
    arguments += _options(scenario, contender)
    call = ["store = tierstore.torch.tier(", *_indented(arguments), ")"]
    return "\n".join(["import tierstore.torch\n", *call])


def _share_command(scenario: Scenario, contender: Contender) -> str:
    """Return the command for the caller's ``model.tierstore``, which a drive is read from."""
    flags = _flags(scenario, contender, "node:NODE")
    return shlex.join(["tierstore", "share", "model.tierstore", "--name", "model", *flags])


def _replay_flags(scenario: Scenario, contender: Contender) -> str:
    """Return the flags with which ``tierstore replay`` tries the setting."""
    flags, page_rows = _flags(scenario, contender, "emulated"), scenario.settings.page_rows
    return shlex.join([*flags, *(["--page-rows", str(page_rows)] if page_rows else [])])


def _flags(scenario: Scenario, contender: Contender, memory_place: str) -> list[str]:
    first, *slower = scenario.profile.tiers
    if not slower:
        return ["--tier", first.name]
    flags = ["--tier", f"{first.name}={_exact_size(scenario.capacities_bytes[0] or 0)}"]
    for tier, capacity in _slower_tiers(scenario):
        size = "" if capacity is None else f"{_exact_size(capacity)},"
        place = "direct" if isinstance(tier, Flash) else memory_place
        flags += ["--tier", f"{tier.name}={size}{place}"]
    return [*flags, "--policy", contender.name]


def _slower_tiers(scenario: Scenario) -> Iterator[tuple[Curve, int | None]]:
    """Yield each tier after the first, and its capacity unless that is no limit."""
    for tier, size in zip(scenario.profile.tiers[1:], scenario.capacities_bytes[1:], strict=True):
        yield tier, None if size is None or size >= scenario.total_bytes else size


def _exact_size(size_bytes: int) -> str:
    """Return the shortest text that `parse_size` reads as exactly this size."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size_bytes and size_bytes % unit == 0:
            return f"{size_bytes // unit}{name}"
    return f"{size_bytes}B"


def _options(scenario: Scenario, contender: Contender) -> list[str]:
    """Return the arguments that both calls take. A node is read from the caller's ``nodes``.

    None is guessed, since a wrong one would quietly be DRAM under another name.
    """
    first, *slower = scenario.profile.tiers
    if not slower:
        return [f"tiers=[tierstore.Tier({_text(first.name)})],"]
    tiers = [f"tierstore.Tier({_text(first.name)}, {_size(scenario.capacities_bytes[0] or 0)}),"]
    for tier, capacity in _slower_tiers(scenario):
        name = _text(tier.name)
        size = "" if capacity is None else f" {_size(capacity)},"
        if isinstance(tier, Flash):
            tiers.append(f'tierstore.Tier({name},{size} path="."),  # a folder on the drive')
        else:
            tiers.append(f"tierstore.Tier({name},{size} node=nodes[{name}]),")
    options = ["tiers=[", *_indented(tiers), "],", f"policy={_policy(contender)},"]
    if scenario.budget_bytes != _STORE_BUDGET_BYTES:
        options.append(f"migration_budget={_size(scenario.budget_bytes)},")
    return options


def _by_table(sources: Mapping[str, str]) -> str:
    if len(set(sources.values())) == 1:
        return next(iter(sources.values()))
    return "{" + ", ".join(f"{_text(name)}: {source}" for name, source in sources.items()) + "}"


def _policy(contender: Contender) -> str:
    if not contender.options:
        return _text(contender.name)
    options = (
        f"{name}={value!r}"
        if name.isidentifier() and not keyword.iskeyword(name)
        else f"**{ {name: value}!r}"
        for name, value in contender.options.items()
    )
    return f"tierstore.policies.make_policy({_text(contender.name)}, {', '.join(options)})"


def _size(size_bytes: int) -> str:
    text = _exact_size(size_bytes)
    return f"{size_bytes:_}" if text[:-1].isdigit() else _text(text)


def _text(text: str) -> str:
    """Return a string literal that is safe to show: it holds no control character."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]

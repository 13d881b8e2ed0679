"""Signs that a trace cannot support the answer drawn from it."""

from tierstore._base.sizes import format_size
from tierstore._planning.choices import Choice
from tierstore._planning.scenario import Scenario
from tierstore.traces import Trace

_LEAST_EPOCHS = 20
_LEAST_READS_PER_ROW = 3
_LEAST_WARMUP_READS_PER_PAGE = 2
# A first half that needs this many times the second's DRAM was still learning.
_LARGEST_FALL = 1.4
# In skewed traffic, only about this share of the rows seen has been read often enough to rank.
# A larger DRAM is then filled by chance, which matters if first reads are most of the misses.
_RANKED_SHARE, _NEW_SHARE, _LEAST_MISS_SHARE = 1 / 3, 0.8, 0.01


def reasons_it_is_short(trace: Trace, scenario: Scenario, choice: Choice) -> list[str]:
    """Return why a longer trace of the same traffic may well give another answer."""
    reasons: list[str] = []
    setting = choice.setting
    if choice.reached and setting.dram_bytes == 0:  # there is no placement to learn
        return reasons
    if scenario.batch is None:
        epochs = len(
            {end for end in (*trace.epochs, trace.samples) if end > scenario.warmup_samples}
        )
    else:
        epochs = len(range(scenario.warmup_samples, trace.samples, scenario.batch))
    if epochs < _LEAST_EPOCHS:
        reasons.append(f"the epochs after the warm-up number {epochs}, fewer than {_LEAST_EPOCHS}")
    if not choice.reached:
        return reasons
    if (reads_per_row := trace.lookups / trace.distinct_rows) < _LEAST_READS_PER_ROW:
        reasons.append(f"it reads each of its rows only {reads_per_row:.1f} times on average")
    dram_share = setting.dram_bytes / scenario.total_bytes
    dram_pages = round(dram_share * sum(shape.pages for shape in scenario.shapes.values()))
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


def cautions(choice: Choice, reasons: list[str]) -> list[str]:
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

"""`plan` in a buyer's terms: a load, a limit on latency, and machines side by side."""

import shlex

import numpy as np
import pytest

import tierstore as ts
from tests.planning.helpers import recording, small_trace, trace_of
from tests.support import need
from tierstore._base.sizes import parse_size
from tierstore._planning.reports.of_plan import describe
from tierstore._planning.scenario import Scenario
from tierstore._planning.settings import Settings
from tierstore._store.tier import parse_tiers
from tierstore.traces import open_trace

pytestmark = pytest.mark.slow

QUICK = {"batch": 512, "policies": "frequency", "page_rows": 1, "request_samples": 16}
LOADED = {"samples_per_second": 20_000, **QUICK}


def built(plan, trace):
    names = {"weights": {t.name: np.ones((t.rows, 128), np.float32) for t in trace.tables}}
    exec(plan.store_call, names)
    return names["store"]


def test_a_limit_on_p99_is_met_by_the_answer_and_every_larger_size_and_not_by_a_fifth_less():
    trace, options = small_trace(), {"tiers": {"flash": None}, **LOADED}
    plan = ts.plan(trace, max_request_ms=0.5, **options)
    chosen = plan.recommendation
    assert chosen.total_dram_bytes == chosen.dram_bytes + chosen.metadata_bytes
    enough, less = (
        ts.replay(trace, dram=size, dry=True, **options).results[0].modelled
        for size in (chosen.dram_bytes, chosen.dram_bytes * 4 // 5)
    )
    assert enough == chosen.modelled
    assert enough.request_latency_ms.p99 <= 0.5 < less.request_latency_ms.p99
    assert all(trial.reached for trial in plan.trials if trial.dram_bytes > chosen.dram_bytes)
    assert [list(choice.tier_bytes) for choice in plan.choices] == [
        ["dram"],
        ["dram", "flash"],
        ["dram", "cxl"],
    ]


def test_a_load_alone_bounds_p99_by_that_of_dram_whatever_the_cores():
    few, many = (ts.plan(small_trace(), cores=cores, **LOADED) for cores in (8, 128))
    alone, with_cxl, with_flash = many.choices
    limit_ms = 1.5 * alone.setting.modelled.request_latency_ms.p99
    assert with_cxl.target.max_request_ms == pytest.approx(limit_ms, rel=0.01)
    assert with_flash.target.max_request_ms == pytest.approx(limit_ms + 1, rel=0.01)
    assert few.recommendation.dram_bytes == many.recommendation.dram_bytes > 0


def test_the_cheapest_machine_with_prices_is_recommended():
    options = {"max_request_ms": 5, **LOADED, "dim": 8192}
    prices = {"dram": 8, "cxl": 3}
    unpriced, priced = (
        ts.plan(small_trace(), prices=each, **options) for each in (prices, prices | {"flash": 0.1})
    )
    assert list(unpriced.recommendation.lookup_share) == ["dram", "cxl"]
    assert "of flash would cost" in describe(unpriced).context[0]
    alone, with_flash, with_cxl = priced.choices
    chosen, size = priced.recommendation, priced.settings["size_bytes"]
    assert chosen == with_flash.setting
    assert with_flash.cost == pytest.approx((8 * chosen.total_dram_bytes + 0.1 * size) / 1e9)
    assert with_flash.cost < with_cxl.cost < alone.cost
    assert with_flash.relative_cost == pytest.approx(with_flash.cost / alone.cost)


def test_one_workers_recording_agrees_with_all_three_or_says_that_it_cannot_answer(tmp_path):
    random, rows = np.random.default_rng(0), 20_000
    ranked = random.permutation(rows)
    paths = [tmp_path / f"{worker}.parquet" for worker in range(3)]
    for path in paths:
        requests = ranked[random.zipf(1.1, (600, 8, 8)) % rows]
        recording(path, rows, requests, np.sort(random.uniform(0, 30, 600)))
    options = {"policies": "frequency", "page_rows": 1, "tiers": {"flash": None}}
    verdicts = []
    for limit_ms in (0.18, 0.13):
        one, three = (
            ts.plan(open_trace(some), samples_per_second=480, max_request_ms=limit_ms, **options)
            for some in (paths[:1], paths)
        )
        # Of the rows alone: the buffer and the metadata are the same, and would hide a difference.
        ratio = one.recommendation.dram_bytes / three.recommendation.dram_bytes
        assert one.too_short or 1 / 1.5 < ratio < 1.5
        assert describe(one).conclusion.startswith("This trace is too short") == one.too_short
        verdicts.append(one.too_short)
    assert verdicts == [False, True]


def test_the_printed_call_builds_a_flash_tier_as_it_stands(tmp_path, monkeypatch):
    trace = small_trace(table_count=1, rows=120_000)
    plan = ts.plan(trace, tiers={"nvme": None}, **LOADED)
    monkeypatch.chdir(tmp_path)
    with built(plan, trace) as store:
        stats = store.stats()
    assert stats.tiers["nvme"].direct
    assert stats.tiers["dram"].capacity_bytes == plan.recommendation.dram_bytes
    assert stats.overhead_bytes < plan.recommendation.metadata_bytes


def test_over_a_file_default_pages_and_metadata_are_a_stores(tmp_path):
    rows = 1 << 25
    np.lib.format.open_memmap(path := tmp_path / "rows.npy", "w+", np.float32, (rows, 16))
    tiers = [ts.Tier("dram", "64MiB"), ts.Tier("flash", in_place=True)]
    trace = trace_of(tmp_path, {"t": {"rows": rows, "dim": 16}}, t=np.arange(4))
    scenario = Scenario.of(trace, Settings(tiers=tiers))
    with ts.Store({"t": np.load(path, mmap_mode="r")}, tiers, "frequency") as store:
        assert store.tables["t"].page_rows == scenario.shapes["t"].page_rows == 1
        # The rest is buffers that are not yet in use, and an epoch's arrays.
        assert 0 < scenario.metadata_bytes - store.stats().overhead_bytes < 32 << 20


@pytest.mark.parametrize(
    ("tiers", "slower"),
    [
        ({"flash": None}, ts.Tier("flash", in_place=True, direct=True)),
        ({"cxl": 56 << 20}, ts.Tier("cxl", "56MiB", node=1)),
    ],
)
def test_the_printed_share_line_has_the_recommended_tiers(tiers, slower):
    plan = ts.plan(small_trace(table_count=1, rows=120_000), tiers=tiers, **LOADED)
    assert plan.share_command in [section.code for section in describe(plan).sections]
    words = shlex.split(plan.share_command.replace("NODE", "1"))
    assert words[:2] + words[-2:] == ["tierstore", "share", "--policy", "frequency"]
    dram, other = parse_tiers(words[6:-2:2])
    assert (parse_size("dram", dram.capacity), other) == (plan.recommendation.dram_bytes, slower)


@pytest.mark.parametrize(
    "options",
    [
        {"tiers": {"flash": None}, **LOADED},  # the buffer is larger than the model
        {"tiers": {"flash": None}, "target": 1.0, "dim": 1024, **QUICK},
        {"prices": {"dram": 3, "cxl": 4}, **QUICK},
    ],
)
def test_where_a_slower_tier_saves_nothing_the_words_and_the_code_have_none(options):
    trace = small_trace(table_count=1)
    plan = ts.plan(trace, **options)
    assert plan.dram_alone and "se DRAM alone" in describe(plan).conclusion
    assert plan.torch_call.count("Tier(") == plan.share_command.count("--tier") == 1
    with built(plan, trace) as store:
        assert list(store.stats().tiers) == ["dram"]


def test_few_epochs_are_enough_only_if_no_row_needs_dram():
    none, some = (ts.plan(small_trace(), target=target, **QUICK) for target in (0.1, 0.9))
    assert (none.recommendation.dram_bytes, none.too_short, some.too_short) == (0, False, True)


def test_the_printed_torch_call_tiers_a_model(tmp_path):
    torch = need("torch")
    requests = np.random.default_rng(0).zipf(1.2, (200, 8, 8)) % 900
    trace = recording(tmp_path / "t.parquet", 900, requests, np.arange(200) / 20)
    plan = ts.plan(trace, policies="frequency", page_rows=4, target=0.9)
    names = {"model": torch.nn.ModuleDict({"bag": torch.nn.EmbeddingBag(900, 128)})}
    exec(plan.torch_call.replace('node=nodes["cxl"]', "emulated=True"), names)
    with names["store"] as store:
        assert names["model"]["bag"](torch.tensor([[1, 2]])).shape == (1, 128)
        assert (store.placement("bag") == 0).sum() == plan.recommendation.dram_bytes // 2048 * 4

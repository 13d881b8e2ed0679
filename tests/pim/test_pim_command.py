import json

import numpy as np
import pytest

from tests.processes import run_python
from tests.support import data
from tierstore._cli.app import run
from tierstore.traces import generate, write_trace

pytestmark = pytest.mark.slow

BASKETS = "--columns", "item", "--bag", "order"


def write_baskets(path, baskets):
    lines = (f"o{order},{item}\n" for order, basket in enumerate(baskets) for item in basket)
    path.write_text("order,item\n" + "".join(lines))
    return path


@pytest.fixture
def pairs(tmp_path):
    """400 baskets, each of three pairs that always come together."""
    rng = np.random.default_rng(0)
    firsts = (2 * rng.choice(20, 3, replace=False) for _ in range(400))
    return write_baskets(tmp_path / "pairs.csv", (np.r_[first, first + 1] for first in firsts))


@pytest.fixture
def pim(capsys):
    def call(*arguments):
        assert run(["pim", *map(str, arguments), "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        return report, {result["partitioning"]: result for result in report["results"]}

    return call


def test_cached_sums_save_18_percent_of_the_reads_of_online_retail_with_the_same_results(pim):
    path = data("online-retail/baskets.csv.gz")
    report, found = pim(path, "--columns", "StockCode", "--bag", "InvoiceNo", "--warmup", 0.5)
    assert list(found) == ["uniform", "balanced", "cache-aware"]
    assert found["cache-aware"]["bank_reads"] <= 0.82 * found["balanced"]["bank_reads"]
    assert found["cache-aware"]["cached_sums"] <= report["trace"]["distinct_rows"]
    assert found["uniform"]["bank_reads"] == found["balanced"]["bank_reads"]
    assert all(result["measured"]["max_error"] < 1e-5 for result in found.values())
    slowest = {name: result["modelled"]["slowest_bank_ns"] for name, result in found.items()}
    assert slowest["cache-aware"] < slowest["balanced"]


def test_balancing_shortens_the_slowest_bank_where_popularity_is_steady(pim, tmp_path):
    write_trace(generate("zipf", samples=4096, rows=2000), tmp_path / "zipf.parquet")
    _, found = pim(tmp_path / "zipf.parquet", "--dry", "--column-slices", 16)
    uniform, balanced = (found[name]["modelled"] for name in ("uniform", "balanced"))
    assert balanced["slowest_bank_ns"] < uniform["slowest_bank_ns"]
    assert balanced["slowest_to_mean"] < 1.1 < uniform["slowest_to_mean"]


def test_reads_are_counted_after_the_warm_up_in_every_slice(pim, pairs):
    flags = "--batch", 64, "--column-slices", 4, "--cached-sums", 0.5
    _, found = pim(pairs, *BASKETS, *flags)
    assert (found["balanced"]["lookups"], found["balanced"]["bank_reads"]) == (1800, 4 * 1800)
    assert (found["cache-aware"]["cached_sums"], found["cache-aware"]["row_reads"]) == (20, 900)
    _, dry = pim(pairs, *BASKETS, *flags, "--dry")
    assert dry == {name: result | {"measured": None} for name, result in found.items()}


def test_nothing_is_learnt_from_the_samples_that_are_judged(pim, tmp_path):
    path = write_baskets(tmp_path / "late.csv", [[1], [2]] * 50 + [[1, 2]] * 100)
    _, found = pim(path, *BASKETS, "--warmup", 0.5)
    assert (found["cache-aware"]["cached_sums"], found["cache-aware"]["row_reads"]) == (0, 200)
    report, _ = pim(path, *BASKETS, "--warmup", 0)
    assert any("no warm-up" in warning for warning in report["warnings"])


def test_the_verdict_turns_at_the_break_even_link(pim, pairs, tmp_path):
    profile = tmp_path / "fast.toml"
    profile.write_text("add_ns = 0.1\nread_ns = 1\ntransfer_ns = 0\nbank_gb_per_second = 20\n")
    flags = pairs, *BASKETS, "--dry", "--cores", 1, "--column-slices", 8, "--profile", profile
    report, found = pim(*flags)
    assert report["assumed"] == ["link_gb_per_second"]
    tie = min(result["modelled"]["break_even_link_gb_per_second"] for result in found.values())
    assert pim(*flags, "--link", tie * 1.01)[0]["verdict"]["pays"]
    assert not pim(*flags, "--link", tie * 0.99)[0]["verdict"]["pays"]


def test_large_tables_get_more_banks_and_are_counted_without_being_allocated(pim, pairs, tmp_path):
    (tmp_path / "tables.toml").write_text("[item]\nrows = 100_000_000\n")
    report, found = pim(pairs, *BASKETS, "--tables", tmp_path / "tables.toml")
    assert report["settings"]["banks"] == 896
    assert any("only counted" in warning for warning in report["warnings"])
    assert all(result["fullest_bank_bytes"] <= 64 << 20 for result in found.values())


def test_cached_sums_count_toward_the_size_that_is_pooled(pim, pairs, monkeypatch):
    monkeypatch.setattr("tierstore._pim.compare.MAX_COMPUTED_BYTES", 40 * 128 * 4)
    assert not pim(pairs, *BASKETS, "--cached-sums", 0)[0]["settings"]["dry"]
    assert pim(pairs, *BASKETS)[0]["settings"]["dry"]


def test_the_table_says_what_is_modelled_and_what_is_assumed(pairs, capsys):
    assert run(["pim", str(pairs), *BASKETS]) == 0
    text = capsys.readouterr().out
    for words in ("cache-aware", "times are modelled", "would not pay", "link_gb_per_second=10"):
        assert words in text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--warmup", "1"], "below 1"),
        (["--warmup", "nan"], "warmup must be finite"),
        (["--batch", "0"], "batch must be at least 1"),
        (["--dim", "0"], "dim must be at least 1"),
        (["--banks", "0"], "banks must be at least 1"),
        (["--banks", "99999999"], "banks must be at most"),
        (["--banks", "2", "--column-slices", "4"], "4 column slices"),
        (["--dim", "5", "--column-slices", "4"], "at most 3 column slices"),
        (["--link", "0"], "link"),
        (["--cached-sums", "-1"], "--cached-sums"),
        (["--cpu-cache", "lots"], "cpu_cache must be a size"),
        (["--profile", "absent.toml"], "absent.toml"),
        (["--profile", "tiny.toml"], "do not fit into 2 banks"),
    ],
)
def test_a_mistake_gets_one_sentence(pairs, flags, words, capsys, monkeypatch):
    monkeypatch.chdir(pairs.parent)
    (pairs.parent / "tiny.toml").write_text("banks = 2\nbank_bytes = 1024\n")
    assert run(["pim", str(pairs), *BASKETS, *flags]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert words in err


def test_the_core_imports_neither_banks_nor_shards_and_the_extra_starts_no_ray():
    script = (
        "import sys, tierstore\n"
        "assert not {'tierstore._pim', 'tierstore._partitions'} & set(sys.modules)\n"
        "import tierstore.ray\n"
        "assert not {'tierstore._pim', 'ray'} & set(sys.modules)\n"
    )
    run_python(script)

import json
import os
import pty
import re
import subprocess
import sys

import pytest

from tests.planning.helpers import MOVIES, small_trace
from tests.support import data
from tierstore._cli.app import COMMANDS, run
from tierstore.traces import write_trace

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "small.parquet"
    write_trace(small_trace(), path)
    return str(path)


def as_json(capsys, *arguments):
    assert run([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_real_ratings_print_the_documented_json(capsys):
    flags = "--columns 1 --time 3 --dram 5% --batch 1024 --policy static,frequency,cxl-aware"
    printed = as_json(capsys, "replay", data(MOVIES), *flags.split())
    counts = {"tables": 1, "samples": 100_000, "lookups": 100_000, "distinct_rows": 10_506}
    assert printed["schema_version"] == 1
    assert printed["trace"] == {**counts, "generated": False}
    assert printed["tiers"] == [
        {"name": "dram", "capacity_bytes": 268_953, "emulated": False},
        {"name": "cxl", "capacity_bytes": 5_379_072, "emulated": True},
    ]
    result = printed["results"][1]
    assert (result["policy"], result["lookups"]) == ("frequency", 74_400)
    assert result["bytes_moved"] == 512 * result["rows_moved"] > 0
    assert result["lookup_share"].keys() == result["modelled"]["latency_ns"].keys()
    assert result["modelled"]["request_latency_ms"].keys() == {"p50", "p99"}
    assert result["measured"]["ns_per_lookup"] > 0


def test_without_a_trace_the_workload_is_said_to_be_generated(capsys):
    assert run(["replay", "--dry", "--policy", "static"]) == 0
    out, err = capsys.readouterr()
    assert "Generated trace" in out and "modelled" in out and "measured" not in out
    assert err == "" and "1000.0 KiB of CPU cache" in out


@pytest.mark.parametrize(
    ("dram", "standing"), [("0", "static ties with lru for fastest"), ("5%", "static is fastest")]
)
def test_a_policy_is_called_fastest_only_if_it_leads(capsys, trace, dram, standing):
    assert run(["replay", trace, "--dry", "--policy", "static,lru", "--dram", dram]) == 0
    assert standing in capsys.readouterr().out


def test_every_flag_reaches_the_settings(capsys, trace):
    flags = (
        "--policy frequency --policy interleave --set frequency.margin=2.5 "
        "--set interleave.weights=3:1 --tier dram=64KiB --tier cxl=100% --page-rows 4 --batch 500 "
        "--warmup 50% --dim 32 --dtype fp16 --cores 16 --cpu-cache 0 --migration-budget 1MiB "
        "--samples-per-second 5e4 --request-samples 20 --seed 7 --dry"
    )
    settings = as_json(capsys, "replay", trace, *flags.split())["settings"]
    expected = {"page_rows": 4, "batch": 500, "warmup": 0.5, "dim": 32, "dtype": "fp16", "seed": 7}
    expected |= {"cores": 16, "cpu_cache_bytes": 0, "migration_budget_bytes": 1 << 20, "dry": True}
    expected |= {"samples_per_second": 50_000, "request_samples": 20}
    assert {name: settings[name] for name in expected} == expected
    assert settings["tiers"] == {"dram": 65_536, "cxl": settings["size_bytes"]}
    assert settings["options"]["frequency"]["margin"] == 2.5
    assert settings["options"]["interleave"] == {"weights": "3:1"}


def test_a_policy_in_a_file_takes_options(capsys, trace, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import numpy as np\n"
        "from tierstore.policies import Moves\n"
        "class Everything:\n"
        "    def __init__(self, tier=0): self.tier = tier\n"
        "    def start(self, layout): return np.full(layout.page_count, self.tier, np.uint8)\n"
        "    def step(self, epoch): return Moves()\n"
    )
    name = f"{tmp_path}/mine.py:Everything"
    printed = as_json(capsys, "replay", trace, "--dry", "--policy", name, "--set", f"{name}.tier=1")
    assert printed["results"][0]["lookup_share"] == {"dram": 0, "cxl": 1}
    assert run(["replay", trace, "--dry", "--policy", name]) == 2
    assert re.search("mine.py:Everything.*past its capacity", capsys.readouterr().err)


def test_the_flags_that_plan_prints_replay_to_its_target(capsys, trace):
    assert run(["plan", trace, "--batch", "512", "--target", "90%"]) == 0
    flags = re.search(r"replay with (.*) and the same", capsys.readouterr().out)[1]
    (result,) = as_json(capsys, "replay", trace, "--batch", 512, "--dry", *flags.split())["results"]
    assert 0.9 <= result["modelled"]["relative_to_all_dram"] < 0.92


def test_analyze_prints_json(capsys, trace):
    printed = as_json(capsys, "analyze", trace, "--page-rows", "16,2")
    assert [curve["page_rows"] for curve in printed["tables"][0]["hit_curves"]] == [2, 16]
    assert sum(table["lookups"] for table in printed["tables"]) == printed["trace"]["lookups"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("rplay", "No such command"),
        ("replay --nope", "--nope"),
        ("replay --batch many", "--batch"),
        ("replay --warmup half", "like 0.25 or 25%"),
        ("replay missing.csv", "missing.csv"),
        ("replay --columns 1", "no trace is given"),
        ("replay --policy ,", "must not be empty"),
        ("replay --set margin=2", "POLICY.OPTION=VALUE"),
        ("replay --set frequency.margin", "POLICY.OPTION=VALUE"),
        ("replay --set frequency.nope=1", "no option 'nope'"),
        ("replay --set frequency.margin=wide", "margin"),
        ("replay --tier dram=", "NAME=CAPACITY"),
        ("replay --tier dram=1% --tier dram=2%", "more than once"),
        ("replay TRACE --dram 200%", "at most 100%"),
        ("replay TRACE --report TRACE", ".html"),
        ("replay TRACE --report no/such/folder.html", "no folder"),
        ("analyze", "Missing argument"),
        ("share model.tierstore", "--name"),
        ("analyze TRACE --page-rows one", "numbers like"),
        ("plan TRACE --target 95", "95%"),
        ("plan TRACE --price dram=$4 --price cxl=1", "plain numbers"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(capsys, trace, line, cause):
    assert run([trace if word == "TRACE" else word for word in line.split()]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith("error: ") and err.count("\n") == 1 and cause in err


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_each_that_prints_a_result_has_json(capsys, name):
    assert run([name, "--help"]) == 0
    printed = capsys.readouterr().out
    assert ("--json" in printed) == (name != "share")
    assert "\\[" not in printed


def test_ctrl_c_ends_a_command_with_status_130_and_no_traceback(capsys, trace, tmp_path):
    (tmp_path / "stopped.py").write_text(
        "class Stopped:\n"
        "    def start(self, layout): raise KeyboardInterrupt\n"
        "    def step(self, epoch): pass\n"
    )
    assert run(["replay", trace, "--dry", "--policy", f"{tmp_path}/stopped.py:Stopped"]) == 130
    assert capsys.readouterr() == ("", "")


def test_a_narrow_terminal_cuts_no_figure(capsys, trace, monkeypatch):
    monkeypatch.setattr("tierstore._cli.output.out._width", 30)
    assert run(["analyze", trace]) == 0
    assert f"{small_trace().tables[0].distinct_rows:,}" in capsys.readouterr().out


def test_a_terminal_gets_a_progress_bar_while_piped_json_stays_clean(trace):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "tierstore", "replay", trace, "--dry", "--json"]
    env = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=env) as process:
        os.close(terminal)
        shown = b""
        try:
            while part := os.read(reader, 4096):
                shown += part
        except OSError:  # how Linux says that the other end has closed
            pass
        finally:
            os.close(reader)
        assert json.load(process.stdout)["results"]
    assert b"Replaying" in shown and b"100%" in shown

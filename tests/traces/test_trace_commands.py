import json

import pytest

from tests.support import ROOT
from tests.traces.trace_support import samples_of
from tierstore._cli.app import run
from tierstore.traces import generate, open_trace
from tierstore.traces._formats import FORMATS


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch, write):
    monkeypatch.chdir(tmp_path)
    write("order,[red],<script>\n1,a,x\n2,b,x\n1,c,y\n")
    write("1\n2\n", "day_0")


def test_convert(capsys):
    line = "convert log.csv --output out.parquet --columns 1,2 --bag order --json"
    assert run(line.split()) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["trace"] == {
        "tables": 2,
        "samples": 2,
        "lookups": 6,
        "distinct_rows": 5,
        "generated": False,
    }
    original = open_trace("log.csv", columns="1,2", bag="order")
    assert samples_of(open_trace("out.parquet")) == samples_of(original)


def test_table_names_stay_text(capsys):
    assert run(["convert", "log.csv", "--output", "out.parquet", "--columns", "1,2"]) == 0
    printed = capsys.readouterr()
    assert all(name in printed.out and name in printed.err for name in ("[red]", "<script>"))


def test_generate(capsys):
    line = "generate g.parquet --workload zipf --samples 50 --skew 0.5 --seed 2"
    assert run(line.split()) == 0
    assert "generated zipf workload" in capsys.readouterr().out
    expected = generate("zipf", samples=50, skew=0.5, seed=2)
    assert samples_of(open_trace("g.parquet")) == samples_of(expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("convert log.csv --columns 1", "--output"),
        ("convert log.csv log.csv --columns 1", "--output"),
        ("convert log.csv --output log.csv --columns 1", "one of the files to read"),
        ("convert log.csv --output absent/out.parquet --columns 1", "no folder"),
        ("convert log.csv --output . --columns 1", "not a regular file"),
        ("convert log.csv --output out.parquet", "--columns"),
        ("convert log.csv --output out.csv --columns 1", "Parquet, not .csv"),
        ("convert log.csv --output day_0 --columns 1", "exists and is not Parquet"),
        ("generate log.csv", "Parquet, not .csv"),
        ("generate day_0", "exists and is not Parquet"),
        ("generate", "name one file"),
        ("generate mlperf", "--workload mlperf"),
        ("generate out.parquet --samples 0", "samples"),
    ],
)
def test_a_mistake_changes_nothing(capsys, tmp_path, arguments, cause):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run(arguments.split()) == 2
    assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "command",
    [
        "convert --output out.parquet",
        "analyze",
        "replay --dry",
        "pim --dry",
        "plan",
    ],
)
def test_every_command_takes_the_flags_that_settle_a_doubt(write, capsys, command):
    write("0,1\n" + "".join(f"u{n},{n % 7}:{n % 5}\nu{n},3\n" for n in range(2000)))
    arguments = [*command.split(), "log.csv", "--columns", "1", "--json"]
    for flags in ["--header"], ["--list-separator", ":"]:
        assert run(arguments) == 2
        assert f"pass {flags[0]}" in capsys.readouterr().err
        arguments += flags
    assert run(arguments) == 0
    trace = json.loads(capsys.readouterr().out)["trace"]
    assert (trace["samples"], trace["lookups"]) == (4000, 6000)


def test_the_help_and_the_manual_list_every_format(capsys):
    assert run(["convert", "--help"]) == 0
    printed = "".join(capsys.readouterr().out.split())
    manual = (ROOT / "docs" / "traces.md").read_text()
    assert all(f"{name}:" in printed and f"`{name}`" in manual for name in FORMATS)

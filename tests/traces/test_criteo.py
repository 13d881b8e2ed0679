import random
import re

import pytest

from tests.traces.trace_support import pattern, refusal, samples_of
from tierstore.traces import open_trace

_random = random.Random(0)
_HASHES = [
    "",
    "00123456",
    "12e45678",
    "12345678",
    *(f"{_random.getrandbits(32):08x}" for _ in range(9)),
]
IDS = [_random.choices(_HASHES, k=26) for _ in range(99)] + [["0a0b0c0d"] * 26]
LINES = ["\t".join(["1", *["7", ""] * 6, "3", *ids]) for ids in IDS]
HEADER = ",".join(["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))])


@pytest.mark.parametrize(
    "lines",
    [
        LINES,
        [line.rstrip("\t") for line in LINES],
        [line[2:] for line in LINES],
        [line[2:].rstrip("\t") for line in LINES],
        [",".join(re.split("[,\t]", line)[::-1]) for line in (HEADER, *LINES)],
        ["Clicks", HEADER, *(line.replace("\t", ",") for line in LINES)],
    ],
)
def test_an_empty_field_is_an_empty_bag(write, lines):
    trace = open_trace(write("\n".join(lines) + "\n"))
    assert trace.format == "criteo"
    assert pattern(samples_of(trace)) == pattern(
        [[id_] if id_ else [] for id_ in ids] for ids in IDS
    )


@pytest.mark.parametrize("columns", ["c2", "15"])
def test_ids_are_hexadecimal_modulo_the_declared_rows(write, columns):
    tables = {"C2": {"rows": 1000, "modulo": True}}
    trace = open_trace(write("\n".join(LINES)), columns=columns, tables=tables)
    assert samples_of(trace) == [[[int(ids[1], 16) % 1000] if ids[1] else []] for ids in IDS]


@pytest.mark.parametrize("lost", [1, 7, 9, 100, 240])
def test_a_cut_file_is_refused(write, lost):
    assert "line 100" in refusal(write("\n".join(LINES)[:-lost]))


@pytest.mark.parametrize("line", [LINES[-1][:-18], LINES[-1] + "\t1", LINES[-1][:-1] + "z"])
@pytest.mark.parametrize("at", [0, 50])
def test_a_malformed_line_is_named(write, line, at):
    assert f"line {at + 1}:" in refusal(write("\n".join([*LINES[:at], line, *LINES[at:]]) + "\n"))


def test_another_log_is_not_taken_for_criteo(write):
    assert "not Criteo's layout" in refusal(write("a,b\n1,2\n"), format="criteo")


def test_a_column_that_is_always_empty_shifts_nothing(write):
    lines = ["\t".join(["1", *"7" * 13, "", *ids[1:]]) for ids in IDS]
    trace = open_trace(write("\n".join(lines)))
    assert [table.rows > 0 for table in trace.tables] == [False] + [True] * 25


def test_a_renumbered_copy_is_decimal(write):
    path = write("\t".join(["1", *"7" * 13, *["12"] * 26]) + "\n")
    trace = open_trace(path, format="criteo", columns="C1", tables={"C1": {"rows": 20}})
    assert samples_of(trace) == [[[12]]]

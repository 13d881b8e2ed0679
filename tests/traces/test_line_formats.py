"""LIBSVM, LIBFFM, slots, Matrix Market, sequences and JSON Lines."""

import json
import re

import pytest

from tests.traces.trace_support import pattern, refusal, samples_of, sized
from tierstore.traces import open_trace
from tierstore.traces._formats import source

BAGS = [[(7 * user + n) % 23 + 7000 for n in range(1 + user % 5)] for user in range(30)]
EXPECTED = [[bag] for bag in BAGS]


@pytest.mark.parametrize(
    "content",
    [
        "1 3:1 12:0.5\n-1\n+1 3:-1e-3\n",
        "# made by hand\n2 qid:1 3:1 12:1 # doc 5:1\n0 qid:1\n1 qid:2 3:1 \n",
        "1,4\t3:1\t12:1\r\n0\r\n 3:1",
        "2:0.5 qid:1 3:1 12:1\n2\n1 3:1\n",
        "7:0.5 3:1 12:1\n2.5:1\n2:1 3:1\n",
        "sep=,\n1 3:1 12:1\n0\n1 3:1\n",
        "3:1 12:1\n5\n3:1\n",
        "3 13 600\n545, 32 3:1 12:1\n7\n1, 2, 3 3:1\n",
    ],
)
def test_libsvm(write, content):
    trace = open_trace(write(content), tables=sized("feature"))
    assert (trace.format, samples_of(trace)) == ("libsvm", [[[3, 12]], [[]], [[3]]])


def test_a_weight_is_no_id_in_libffm(write):
    trace = open_trace(write("1:0.5 0:3:1\n0:4:1 0:5:1\n"), tables=sized("0"))
    assert (trace.format, samples_of(trace)) == ("libffm", [[[3]], [[4, 5]]])


def test_libffm_has_a_table_for_each_field_however_late_it_comes(write):
    path = write("1 10:5:1 2:6:1 2:7:1\n" * 300 + "0 3:8:0.5\n")
    trace = open_trace(path, tables=sized("2", "3", "10"))
    assert (trace.format, trace.feature_names) == ("libffm", ("2", "3", "10"))
    assert samples_of(trace)[-2:] == [[[6, 7], [], [5]], [[], [8], []]]
    assert open_trace(path, columns="10").lookups == 300


@pytest.mark.parametrize("entry", ["12:", "12", "1:2:1", "12:x"])
def test_a_bad_entry_is_named(write, entry):
    assert f"line 3: '{entry}' is not id:value" in refusal(write(f"1 3:1\n0 4:1\n1 5:1 {entry}"))


def test_a_time_of_day_is_no_entry(write):
    assert open_trace(write("5 12:30:00\n6 12:31:00\n"), columns="0").format == "delimited"


@pytest.mark.parametrize(
    "line",
    ["{},2024-01-28 10:15:00", "{},2024-01-28 10:15", "{};28.01.2024 9:15:30.5",
     "{},28-Jan-24 10:15", "{},20240128 10:15:00", "{}\t2024-01-28T10:15"],
)  # fmt: skip
def test_a_log_that_ends_in_a_timestamp_has_no_entries(write, line):
    header = "item" + line[2] + "at\n"
    path = write(header + "".join(line.format(item) + "\n" for item in (7, 8, 7)))
    for options in {"tables": sized("item")}, {"tables": sized("item"), "columns": "item"}:
        assert samples_of(open_trace(path, **options)) == [[[7]], [[8]], [[7]]]
    assert "say with --columns" in refusal(path)


def test_a_slot_may_hold_a_date(write):
    assert "--format slots" in refusal(write("day:2024-01-28 10:45\nday:2024-01-29 10:46\n"))


@pytest.mark.parametrize("header", ["", "user items\n", "# 30 users\n"])
@pytest.mark.parametrize(
    ("first", "rest"),
    [(" ", " "), ("\t", "\t"), (",", ","), (";", ";"), ("|", "|"), ("::", "::"), ("\x01", "\x01"),
     (", ", ", "), (" ", ","), (": ", " "), (":", ","), ("\t", " "), (",", " "), ("|", ",")],
)  # fmt: skip
def test_sequences_with_any_delimiter(write, header, first, rest):
    lines = (f"{user}{first}{rest.join(map(str, bag))}\n" for user, bag in enumerate(BAGS))
    path = write(header + "".join(lines))
    assert samples_of(open_trace(path, format="sequences", tables=sized("item"))) == EXPECTED
    if first == rest:
        assert re.search("--format bags if .* --format sequences if", refusal(path))
        pooled = [[[user, *bag]] for user, bag in enumerate(BAGS)]
        assert samples_of(open_trace(path, format="bags", tables=sized("item"))) == pooled


@pytest.mark.parametrize(
    "owner", ["User {}", "Store {} North", "2024-01-01 10.{}", '"u {}"', "{1}nn L{1}e"]
)
@pytest.mark.parametrize(
    ("first", "rest"), [(",", ","), ("\t", "\t"), (",", " "), ("\t", ","), (": ", " ")]
)
def test_an_owner_may_have_spaces(write, owner, first, rest):
    owners = (owner.format(user, chr(0x410 + user)) for user in range(len(BAGS)))
    lines = (f"{next(owners)}{first}{rest.join(map(str, bag))}\n" for bag in BAGS)
    trace = open_trace(write("".join(lines)), format="sequences", tables=sized("item"))
    assert samples_of(trace) == EXPECTED


@pytest.mark.parametrize(
    ("line", "rest", "samples"),
    [
        ("guest 5 6", "u1 5\nu2 6 7", 3),
        ("guest tea", "u1 milk\nu2 tea soda", 3),
        ("ann7", "bob 5\ncid 6 7", 3),
        ("user,item_1,item_2", "1,5\n2,6,7", 2),
        ("Kunde Artikel", "ann 5\nbob 6 7", 2),
        ("user,items", "ann,tea\nbob,tea,milk", 2),
    ],
)
def test_a_first_line_is_skipped_only_as_a_header(write, line, rest, samples):
    trace = open_trace(write(f"{line}\n{rest}\n"), format="sequences")
    assert (trace.samples, len(trace.warnings)) == (samples, 1)
    for header in True, False:
        trace = open_trace(write(f"{line}\n{rest}\n"), format="sequences", header=header)
        assert trace.samples == 3 - header


def test_totals_are_no_sequence(write):
    trace = open_trace(write("1,5,6\n2,7\nTotal,12,6\n"), format="sequences")
    assert trace.lookups == 3


def test_a_header_does_not_make_owners_pass_for_ids(write):
    lines = (",".join(map(str, [user, *bag])) for user, bag in enumerate(BAGS))
    assert "--format sequences" in refusal(write("\n".join(["user,items", *lines])))


def test_sequences_of_words_and_of_nothing(write):
    trace = open_trace(write("ann\ttea milk\nbob\ncid\ttea\n"), format="sequences")
    assert pattern(samples_of(trace)) == [[[0, 1]], [[]], [[0]]]
    trace = open_trace(write("1\twhole milk,tea\n2\twhole milk\n"), format="sequences")
    assert pattern(samples_of(trace)) == [[[0, 1]], [[0]]]


SLOTS = "click:0 dense:0.5 dense:0 10:7 2:8 2:9\nclick:1 dense:1 dense:0 10:7 user:41\n"


def test_slots_are_tables_but_for_the_label_and_dense_features(write):
    trace = open_trace(write(SLOTS))
    assert (trace.format, trace.feature_names) == ("slots", ("user", "2", "10"))
    assert pattern(samples_of(trace)) == [[[], [0, 1], [2]], [[3], [], [2]]]
    assert "'click', 'dense' are not read" in trace.warnings[0]
    assert samples_of(open_trace(write(SLOTS), tables=sized("2"))) == [[[8, 9]], [[]]]
    assert open_trace(write(SLOTS), columns="click,2-10").feature_names == ("click", "2", "10")


def matrix(kind, size, *entries):
    return "\n".join([f"%%MatrixMarket matrix coordinate {kind}", "%", "% a 1", size, *entries, ""])


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        (matrix("real general", "4 9 3", "3 9 1.5", "1 2 1", "3 1 2"), [[1], [], [8, 0], []]),
        (matrix("pattern symmetric", "3 3 2", "2 1", "3 3"), [[1], [0], [2]]),
        (matrix("complex general", "1 2 1", " 1\t2  0.5 1"), [[1]]),
    ],
)
def test_each_row_of_a_matrix_is_a_sample(write, content, rows):
    trace = open_trace(write(content), tables=sized("item"))
    assert (trace.format, samples_of(trace)) == ("matrix-market", [[row] for row in rows])


def test_a_matrix_can_be_read_by_columns(write):
    path = write(matrix("integer general", "3 2 3", "1 2 7", "2 1 5", "3 2 9"))
    trace = open_trace(path, columns="0", bag="1", time="value", tables=sized("row"))
    assert samples_of(trace) == [[[1]], [[0, 2]]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (matrix("real general", "3 9 2", "1 2 1"), "1 entries, and its head promises 2"),
        (matrix("real general", "3 9 1", "4 2 1"), "line 5: '4' is not a row from 1 to 3"),
        (matrix("real general", "3 9 1", "1 0 1"), "line 5: '0' is not a column"),
        (matrix("real general", f"{10**12} 9 1", "1 1 1"), "the limit is"),
        ("%%MatrixMarket matrix array real general\n1 1\n5\n", "sparse"),
    ],
)
def test_a_bad_matrix_is_explained(write, content, cause):
    assert cause in refusal(write(content))


def test_json_lines_default_to_their_lists_of_ids(write, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", 200)
    records = [{"at": -n, "dense": [0.5], "items": bag} for n, bag in enumerate(BAGS)]
    path = write("\n\n".join(map(json.dumps, records)))
    trace = open_trace(path, tables=sized("items"))
    assert (trace.format, samples_of(trace)) == ("jsonl", EXPECTED)
    assert open_trace(path).feature_names == ("items",)
    assert samples_of(open_trace(path, time="at", tables=sized("items"))) == EXPECTED[::-1]


def test_json_ids_may_be_missing_mixed_and_of_64_bits(write):
    values = [2**64 - 1, 2**64 - 2, None, ["7", 7, 7.0], "a"]
    path = write("".join(json.dumps({"id": value}) + "\n" for value in values) + "{}")
    expected = [[[0]], [[1]], [[]], [[2, 2, 2]], [[3]], [[]]]
    assert pattern(samples_of(open_trace(path, columns="id"))) == expected


@pytest.mark.parametrize("line", ['{"id": [1', "[1]", '{"id": {"a": 1}}', '{"id": [[1]]}'])
def test_a_bad_json_line_is_named(write, line):
    assert "line 3:" in refusal(write('{"id": 1}\n\n' + line), columns="id")


def test_bags_of_names_with_spaces(write):
    baskets = write("citrus fruit,soda,ready soups\nwhole milk\nwhole milk,soda\n" * 5)
    trace = open_trace(baskets, format="bags")
    assert (trace.samples, trace.lookups, trace.distinct_rows) == (15, 30, 4)


@pytest.mark.parametrize("line", ["{0}: 7 {0} 9", "1 item:{0}:1 user:7:1"])
def test_a_line_of_several_fields_is_never_one_id_in_silence(write, line):
    content = "".join(line.format(n) + "\n" for n in range(30))
    assert "--format sequences" in refusal(write(content + "5\n" * 9))

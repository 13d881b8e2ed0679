"""Habits of the programs that write this field's files."""

import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.traces.trace_support import pattern, refusal, samples_of, sized, totals
from tierstore.traces import open_trace

BAGS = [[(7 * user + n) % 23 + 7000 for n in range(1 + user % 5)] for user in range(30)]
EXPECTED = pattern([[bag] for bag in BAGS])


def lines(owner, delimiter, id_="{}", bags=BAGS):
    return "".join(
        owner.format(user) + delimiter.join(map(id_.format, bag)) + "\n"
        for user, bag in enumerate(bags)
    )


@pytest.mark.parametrize("header", ["", "30 8000\n"])
@pytest.mark.parametrize("bags", [[[1, *sorted(b)] for b in BAGS], [b[::-1] for b in BAGS]])
def test_libsvm_without_labels_keeps_a_bias_and_ids_in_any_order(write, header, bags):
    trace = open_trace(write(header + lines("", " ", "{}:1", bags)), tables=sized("keys"))
    assert samples_of(trace) == [[bag] for bag in bags]


def test_a_weighted_label_may_be_the_same_throughout(write):
    assert open_trace(write("0:0.5 3:1\n" * 9), format="libsvm-weighted").lookups == 9


def test_a_label_before_a_comma_is_no_part_of_an_id(write):
    assert "'1,7000:1' is not id:value" in refusal(write(lines("1,", " ", "{}:1")))


@pytest.mark.parametrize(
    "content",
    [
        lines("u{} ", " ", "http://shop.example/{}"),
        lines("user:{} ", " ", "item:{}"),
        lines("user:{},", ","),
        lines("2024-01-01T10:{:02}:00 ", " "),
        lines("{} -> ", " "),
        lines("({0},9)\t", "\t"),
        lines("({0}, 9),", ","),
        lines("[u {}] ", " "),
        lines("{},[", ", ").replace("\n", "]\n"),
        lines("({}, (", ", ").replace("\n", ",))\n"),
        lines("({}, [", ", ").replace("\n", "])\n"),
        lines("('u{}', [", ", ", "'{}'").replace("\n", "]),\n"),
        lines("{}^", "^"),
        lines("{}\t", "^"),
        lines("{}\x01", "\x02", "B{}X"),
        "% bip unweighted\n% 90 30 23\n" + lines("{} ", " "),
        "#30 users 23 items\n" + lines("{} ", " "),
        "user,items\n" + lines("{},", ",").replace("\n9,", "\nuser,items\n9,"),
    ],
    ids=lambda content: content[:16],
)
def test_sequences(write, content):
    assert pattern(samples_of(open_trace(write(content), format="sequences"))) == EXPECTED


@pytest.mark.parametrize(
    ("format", "name", "owner"),
    [("sequences", ",", "{},"), ("sequences", "user,", "{},"), ("bags", "", "")],
)
def test_the_numbered_columns_of_pandas_are_no_bag(write, format, name, owner):
    padded = [(bag + [""] * 5)[:5] for bag in BAGS]
    path = write(f"{name}0,1,2,3,4\n" + lines(owner, ",", bags=padded))
    assert pattern(samples_of(open_trace(path, format=format))) == EXPECTED


def test_ids_numbered_as_first_seen_are_no_header(write):
    assert open_trace(write("0 1 2 3\n4 1\n5\n"), format="bags").lookups == 7
    assert open_trace(write("0,1,2\n5,,\n0,1,2\n"), format="bags").lookups == 4


@pytest.mark.parametrize("delimiter", ["^", "\x02"])
def test_lists_of_fuxictr_and_hive(write, delimiter):
    trace = open_trace(write(lines("{}\t", delimiter)), columns="1")
    assert pattern(samples_of(trace)) == EXPECTED
    assert open_trace(write("ticker\n^GSPC\nBRK^A\n"), columns="ticker").lookups == 2


@pytest.mark.parametrize(
    ("above", "below", "column"),
    [
        ("#version 2\n", "", "1"),
        ("#created 2020\n#user item\n", "", "1"),
        ("## user item\n", "", "item"),
        ("% bip\n% 3\n", "", "1"),
        ("user item\n", "# end\n", "item"),
        ("user item\n", "(3 rows)\n", "item"),
    ],
)
def test_remarks_are_no_records(write, above, below, column):
    content = above + "1 5\n2 6\n3 5\n" + below
    content = content if above[0] in "#%" else content.replace(" ", ",", 4)
    assert totals(open_trace(write(content), columns=column)) == (1, 3, 3, 2)


def test_a_record_may_start_with_a_hash(write):
    assert open_trace(write("#N/A,4\n1,5\n2,6\n"), columns="1").lookups == 3
    assert open_trace(write("#tea,4\n#milk,5\n# soda,6\n"), columns="1").lookups == 3


def test_a_title_in_tsv_may_start_with_a_quotation(write):
    path = write('id\ttitle\n1\t"Weird Al" live\n2\t"a\t""b"" c"\n3\t"Weird Al" live\n')
    assert pattern(samples_of(open_trace(path, columns="title"))) == [[[0]], [[1]], [[0]]]


@pytest.mark.parametrize("named", [True, False])
def test_criteos_header_is_no_record_though_its_names_are_hexadecimal(write, named):
    names = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    header = ",".join(names if named else map(str, range(40))) + "\n"
    part = header + (",".join(["1"] * 14 + ["68fd1e64"] * 26) + "\n") * 20
    assert totals(open_trace(write(part * 2))) == (26, 40, 40 * 26, 26)


def test_lists_that_cannot_be_ids_are_no_default(tmp_path):
    times = pa.array(BAGS, pa.list_(pa.timestamp("ms")))
    table = pa.table({"items": BAGS, "at": times, "events": [[{"kind": 1}]] * len(BAGS)})
    pq.write_table(table, tmp_path / "log.parquet")
    assert open_trace(tmp_path / "log.parquet").feature_names == ("items",)


def test_arrays_saved_one_after_another_are_refused(write):
    np.save(file := io.BytesIO(), np.arange(5))
    assert "several arrays" in refusal(write(file.getvalue() * 2))


def test_a_tar_archive_is_named(write, tmp_path):
    with tarfile.open(tmp_path / "logs.tar.gz", "w:gz") as archive:
        archive.add(write("1\n2\n"), "log.csv")
    assert "tar archive; unpack it" in refusal(tmp_path / "logs.tar.gz")

import bz2
import csv
import gzip
import io
import lzma
import re

import numpy as np
import pyarrow as pa
import pytest

from tests.traces.trace_support import pattern, refusal, samples_of, sized, totals
from tierstore.traces import open_trace
from tierstore.traces._formats import source

CLEAN = (
    "Order,ItemId,City,Customer\n"
    "1,85123A,Köln,17850\n"
    "1,71053,São Paulo,17850\n"
    "2,85123A,Köln,\n"
    "3,BANK CHARGES,Paris,13047\n"
)
EXPECTED = [
    [["85123A"], ["Köln"], [17850]],
    [["71053"], ["São Paulo"], [17850]],
    [["85123A"], ["Köln"], []],
    [["BANK CHARGES"], ["Paris"], [13047]],
]


def quoted(content):
    out = io.StringIO()
    csv.writer(out, quoting=csv.QUOTE_ALL).writerows(csv.reader(io.StringIO(content)))
    return out.getvalue()


COMPRESSORS = {
    "gzip": gzip.compress,
    "xz": lzma.compress,
    "bzip2": bz2.compress,
    "zstd": lambda content: pa.compress(content, "zstd", asbytes=True),
}
SAVED_AS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line break": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "colons": CLEAN.replace(",", "::"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "quotes": quoted(CLEAN),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n") + ",,,\n",
    "title": "Orders, March 2024\n\n" + CLEAN,
    "padded title": "Order report,,,\n,,,\n" + CLEAN,
    "comments": "# Exported: 2024-01-01\n# Source: shop\n" + CLEAN,
    "header after #": "# Source: shop\n# " + CLEAN + "# the end\n",
    "header among comments": "#\n# " + CLEAN.replace("\n", "\n#\n", 1),
    "header after # alone": "#" + CLEAN,
    "line break in header": CLEAN.replace("Order", '"Order\nnumber"'),
    "spaces before quotes": quoted(CLEAN).replace('","', '", "'),
    "column named #": CLEAN.replace(",", "\t").replace("Order", "#"),
    "fenced": f"```csv\n{CLEAN}```\n",
    "group names": "Details,,Buyer,\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "rule below header": CLEAN.replace("Customer\n", "Customer\n---,---,---,---\n"),
    "totals": CLEAN + "Total,,,48747\n",
    "header again": CLEAN.replace("2,85123A", CLEAN.split()[0] + "\n2,85123A"),
    "header case": CLEAN.replace("ItemId,City", "ITEM_ID, city "),
    "floats": CLEAN.replace("17850", "17850.0", 1).replace("13047", "1.3047e+04"),
    "decimal commas": CLEAN.replace(",", ";").replace("17850", "17850,0"),
    "missing as NA": CLEAN.replace("Köln,\n", "Köln,NA\n"),
    "escaped quotes": CLEAN.replace("\n1,", '\n"1 \\"a\\", b",'),
    "spaces after quotes": quoted(CLEAN).replace('","', '" ,"'),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-be"),
    **{name: compress(CLEAN.encode()) for name, compress in COMPRESSORS.items()},
}


@pytest.fixture(scope="module")
def clean_samples(tmp_path_factory):
    (path := tmp_path_factory.mktemp("clean") / "log.csv").write_bytes(CLEAN.encode())
    return samples_of(open_trace(path, columns="1-3"))


@pytest.mark.parametrize("columns", ["ItemId,City,Customer", "1-3"])
@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(write, clean_samples, way, columns):
    found = samples_of(open_trace(write(SAVED_AS[way]), columns=columns))
    assert pattern(found) == pattern(EXPECTED)
    assert found == clean_samples


@pytest.mark.parametrize(
    "cell",
    ["[3, 14, 3]", "[3 14 3]", "3|14|3", "3 14 3", "3,14,3", "3;14;3", "{3,14,3}", "(3, 14, 3)",
     "['3', '14', '3']", "['3' '14'\n '3']", "[3.0, 14.0, 3.0]", "[3, null, 14, 3]",
     "[np.int64(3), np.int64(14), np.int64(3)]", "tensor([ 3, 14,  3])", "c(3, 14, 3)",
     "array([3, 14, 3], dtype=int32)", "WrappedArray(3, 14, 3)"],
)  # fmt: skip
def test_a_cell_can_hold_a_list(write, cell):
    path = write(f'user,items\n1,"{cell}"\n2,\n3,[]\n4,9\n')
    trace = open_trace(path, tables=sized("items"))
    assert samples_of(trace) == [[[3, 14, 3]], [[]], [[]], [[9]]]


def test_names_with_spaces_and_commas_stay_whole(write):
    path = write('n,place\n1,"Korea, Republic of"\n2,New York\n3,"[""New York"", ""Rome""]"\n')
    assert pattern(samples_of(open_trace(path, columns="place"))) == [[[0]], [[1]], [[1, 2]]]


def test_a_column_of_lists_stays_one_to_its_end(write, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", 12)
    path = write("n\titems\n1\t1,2,3,4,5,6,7\n22222222222\t5,0\n33333333333\t12,345\n")
    assert samples_of(open_trace(path, tables=sized("items")))[1:] == [[[5, 0]], [[12, 345]]]


def test_ids_never_pass_through_floats(write):
    ids = [2**63 - 1, 2**63 - 2, 2**64 - 1, 2**64 - 2, -(2**53) - 1, -(2**53)]
    path = write("id\n" + "".join(f"{id_}\n{id_}.0\n" for id_ in ids))
    assert totals(open_trace(path)) == (1, 12, 12, 6)
    wrapped = open_trace(path, tables={"id": {"rows": 1009, "modulo": True}})
    assert samples_of(wrapped)[::2] == [[[id_ % 1009]] for id_ in ids]


def test_ids_that_only_look_alike_stay_apart(write):
    ids = ["7", "007", "1e3", "1000", "a", "A", str(2**64 + 7), "17.000", "17"]
    assert open_trace(write("\n".join(["id", *ids]))).distinct_rows == len(ids)


@pytest.mark.parametrize(
    ("content", "samples"),
    [("5\n6\n5\n", 3), ("item\n5\n6\n", 2), (",item\n0,5\n1,6\n", 2), (",0\n0,5\n1,6\n", 2),
     ("item,\n5,\n6,\n", 2),
     ("deadbeef\n0a1b2c3d\n9f8e7d6c\n", 3), ("cat\ndog\ncat\n", 3),
     ("userId\nu1\nu2\n", 2), ("id\n5\nid\n6\n", 2), ("My log\nitem\n5\n6\n", 2)],
)  # fmt: skip
def test_a_single_column_needs_no_options(write, content, samples):
    assert open_trace(write(content)).samples == samples


def test_a_name_that_is_asked_for_shows_the_header(write):
    assert open_trace(write("animal\ndog\ncat\n"), columns="animal").samples == 2
    assert open_trace(write("animal\ndog\ncat\n"), tables={"animal": {}}).samples == 2


@pytest.mark.parametrize("header", [None, True])
@pytest.mark.parametrize("columns", ["item", "2"])
@pytest.mark.parametrize(
    "content",
    [
        '"user" "item" "stars"\n"1" 11 501 5\n"2" 12 502 5\n"7" 11 501 4\n',
        '"user","item","stars"\n"a",11,501,5\n"b",12,502,5\n"c",11,501,4\n',
        "user\titem\tstars\n1\t11\t501\t5\n2\t12\t502\t5\n3\t11\t501\t4\n",
    ],
)
def test_the_header_of_r_leaves_out_the_row_names(write, content, columns, header):
    trace = open_trace(write(content), columns=columns, header=header, tables=sized("item"))
    assert samples_of(trace) == [[[501]], [[502]], [[501]]]


def test_a_backslash_before_a_closing_quote_escapes_nothing(write):
    path = write('path,id\n"C:\\",5\n"say \\""a\\""",6\n"D:\\",\\N\n')
    assert samples_of(open_trace(path, tables=sized("id"))) == [[[5]], [[6]], [[]]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("7", "expected 2 fields but found 1"),
        ("7,8,9", "expected 2 fields but found 3"),
        ('7,"8', "quote"),
        ('7,"8"9', "quote"),
        ("7,8\0", "NUL"),
        ("7,1.23457E+18", "scientific notation"),
        ('7,"[1, 2"', "lacks a bracket"),
        ("7,[1 2 ... 9]", "shortened"),
        ('7,"1,234"', "ambiguous"),
    ],
)
@pytest.mark.parametrize("block_characters", [64, 1 << 20])
def test_a_bad_line_is_named(write, monkeypatch, block_characters, line, cause):
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", block_characters)
    path = write("a,b\n" + "1,2\n" * 40 + '"two\nlines",2\n\n' + line + "\n3,4\n")
    message = refusal(path, columns="b")
    assert f"{path}, line 45" in message
    assert cause in message


def test_a_cut_last_line_is_named(write):
    assert "line 5: expected 4 fields but found 2" in refusal(write(CLEAN[:-20]), columns="1")


@pytest.mark.parametrize("way", COMPRESSORS)
@pytest.mark.parametrize("lost_bytes", [1, 9, 500])
def test_a_cut_compressed_file_gives_no_partial_answer(write, way, lost_bytes):
    content = "".join(f"{n * n}\n" for n in range(2000)).encode()
    path = write(COMPRESSORS[way](content)[:-lost_bytes])
    assert f"{path} is truncated" in refusal(path)


@pytest.mark.parametrize("encoding", ["gzip", "utf-16"])
def test_a_cut_file_is_told_about_where(write, monkeypatch, encoding):
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", 2000)
    monkeypatch.setattr(source, "_MAX_BLANK_CHARACTERS", 2000)
    text = "".join(f"{n * n}\n" for n in range(17_000))
    content = gzip.compress(text.encode()) if encoding == "gzip" else text.encode(encoding)
    line = re.search(r"truncated or corrupt after line (\d+):", refusal(write(content[:-9])))
    assert 15_000 < int(line[1]) < 17_000


def test_a_header_below_a_title_may_have_numbers_for_names(write):
    path = write("Sales in 2024,,\nitem,2023,2024\n5,1,2\n6,1,2\n")
    assert open_trace(path, columns="item").samples == 2


def test_reading_changes_nothing_in_the_process_and_takes_long_cells(write):
    limit = csv.field_size_limit()
    assert open_trace(write('id\n"' + "7," * 100_000 + '8"\n')).lookups == 100_001
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("content", "options", "line"),
    [
        ("Größe;b\n1;2\n", {"columns": "größe"}, 1),
        ("id\n" + "a1\n" * 5000 + "é1\n", {}, 5002),
        ("b,id\n1,5\nKöln,6\n", {"bag": "b"}, 3),
        ('{"id": "a"}\n{"id": ["b", "é"]}\n', {"columns": "id"}, 2),
        ("u1 tea\nu2 tea café\n", {"format": "sequences"}, 2),
        ("1 tea:1\n0 café:1\n", {}, 2),
    ],
    ids=range(6),
)
def test_what_is_read_must_be_utf8(write, content, options, line):
    message = refusal(write(content.encode("cp1252")), **options)
    assert re.search(f"line {line}: .* is not UTF-8; save the file as UTF-8", message)
    assert open_trace(write(content), **options).lookups


def test_columns_that_are_not_read_may_be_in_any_encoding(write):
    trace = open_trace(write(CLEAN.encode("latin-1")), columns="ItemId,Customer")
    assert pattern(samples_of(trace)) == pattern(sample[::2] for sample in EXPECTED)


@pytest.mark.parametrize("first", ["BZh", "BZh9x", "BZh91AY"])
def test_a_file_that_only_starts_as_bzip2_does_is_read_once_compressed(write, first):
    content = f"{first},1\nab,2\n".encode()
    assert "gzip it" in refusal(write(content), columns="0")
    assert totals(open_trace(write(gzip.compress(content)), columns="0")) == (1, 2, 2, 2)


@pytest.mark.parametrize("columns", ["1-3", "b-d", "b,2-3", "B - D"])
def test_columns_take_ranges(write, columns):
    trace = open_trace(write("a,b,c,d,e\n1,2,3,4,5\n"), columns=columns)
    assert trace.feature_names == ("b", "c", "d")


def test_a_name_with_a_hyphen_is_no_range(write):
    assert open_trace(write("a,b,a-b\n1,2,3\n"), columns="a-b").feature_names == ("a-b",)


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_what_savetxt_writes_is_read(tmp_path, delimiter):
    header = "made in 2024\n" + delimiter.join(["book", "pages"])
    path, table = tmp_path / "books.txt", [[1004, 0], [7, 1]]
    np.savetxt(path, table, delimiter=delimiter, header=header, footer="end")
    for columns in "book", "0":
        trace = open_trace(path, columns=columns, tables=sized("book"))
        assert samples_of(trace) == [[[1004]], [[7]]]


def test_the_comment_that_has_the_names_is_the_header(write):
    path = write("# user item\n# made today\n1 5\n2 6\n")
    assert samples_of(open_trace(path, columns="item", tables=sized("item"))) == [[[5]], [[6]]]


@pytest.mark.parametrize("columns", ["user_id,tags", "user_id:token,tags:token_seq", "0-1"])
def test_recboles_types_say_which_cells_are_lists(write, columns):
    path = write("user_id:token\ttags:token_seq\na,b\tblue soft\nc\t\na,b\tsoft\n")
    trace = open_trace(path, columns=columns)
    assert trace.feature_names == ("user_id", "tags")
    assert pattern(samples_of(trace)) == [[[0], [1, 2]], [[3], []], [[0], [2]]]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["", "id\n1\n"])
def test_endless_blank_lines_are_refused(write, start):
    path = write(gzip.compress(start.encode() + b"\n" * (1 << 24), 1))
    assert "blank lines run past the limit" in refusal(path)


def test_an_endless_line_is_refused(write, monkeypatch):
    monkeypatch.setattr(source, "MAX_LINE_CHARACTERS", 1000)
    monkeypatch.setattr(source, "_MAX_BLANK_CHARACTERS", 1000)  # the size of a file's head
    assert "line 2: the line is longer" in refusal(write("id\n" + "1" * 3000))


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (CLEAN, {}, "say with --columns"),
        (CLEAN, {"columns": "Item"}, "no column 'Item'; its columns are 'Order', 'ItemId'"),
        ("a,b\n7,tea\n8,milk\n9,tea\n", {"columns": "milk"}, "no column 'milk'"),
        ("1,13\n2,14\n3,15\n", {"columns": "-1"}, "by position, from 0"),
        ("1,13\n2,14\n3,15\n", {"columns": "1-3"}, "no column '3'"),
        (CLEAN, {"columns": "City-ItemId"}, "runs backwards"),
        (b"\x93NUMPY" + bytes(122), {"format": "int64-le"}, "leave --format out"),
        (CLEAN, {"columns": "4"}, "no column '4'"),
        (CLEAN, {"columns": "1,ItemId"}, "twice"),
        (CLEAN, {"columns": "1,"}, "empty column name"),
        (CLEAN, {"columns": [1.5]}, "must name a column"),
        (CLEAN, {"format": "excel"}, "format must be one of"),
        (CLEAN, {"columns": "1", "seed": -1}, "seed"),
        (CLEAN, {"columns": "1", "header": "yes"}, "header"),
        (CLEAN, {"columns": "1", "list_separator": "comma"}, "a mark such as ':'"),
        (CLEAN, {"columns": "1", "list_separator": ""}, "a mark such as ':'"),
        (CLEAN, {"columns": "1", "list_separator": 1}, "a mark such as"),
        (CLEAN, {"columns": "City", "header": False}, "no header"),
        ("a,b\n7,5,1\n7,6,1\n", {"columns": "b"}, "one field short"),
        ("id\n9007199254740994.0\n", {}, "lost its last digits"),
        ('{"id": 1.2345678901234568e18}\n', {}, "lost its last digits"),
        ("1,2\n3,4\n", {"columns": "item"}, "no header"),
        ("id,id\n1,2\n", {"columns": "id"}, "both named"),
        ("a,b\n", {"columns": "a"}, "holds no lookups"),
        ("", {}, "empty"),
        ("\n\n", {}, "empty"),
        ('[{"id": 1}]\n', {}, "one whole object on each line"),
        ("{'id': [1, 2]}\n", {}, "one whole object on each line"),
        (bytes(range(256)), {}, "--format"),
    ],
)
def test_mistakes_are_explained(write, content, options, cause):
    assert cause in refusal(write(content), **options)

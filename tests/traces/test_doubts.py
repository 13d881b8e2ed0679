"""A file is read right, or refused with flags that read it right."""

import csv
import gzip
import io
import json
import re
import shlex
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.traces.trace_support import pattern, refusal, samples_of, totals
from tierstore import TierStoreError
from tierstore.traces import open_trace


def advice(message):
    """Return the options of each reading that a refusal offers."""
    assert "\n" not in message
    readings = []
    for flags in re.findall(r"(?:pass|; or) (--.+?) if ", message):
        words, options = iter(shlex.split(flags)), {}
        for flag in words:
            if flag.endswith("header"):
                options["header"] = flag == "--header"
            else:
                options[flag[2:].replace("-", "_")] = next(words)
        readings.append(options)
    return readings


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


BASKETS = "red apple,rye bread,tea\nmilk\nred apple,milk\ngreen tea,milk,jam,tea\nmilk\n"
WEIGHTED = "1:0.5 3:1\n1:0.2 4:1\n0:0.9 3:1\n"
# The file, the options given, and (tables, samples, lookups, distinct rows) for each reading.
DOUBTS = {
    "numbered columns": ("0,1\n7,5\n8,5\n0,1\n", {"columns": "1"}, [(1, 3, 3, 2), (1, 4, 4, 2)]),
    "a numbered column": ("0\n501\n502\n", {}, [(1, 2, 2, 2), (1, 3, 3, 3)]),
    "years as names": ("item,2024\n5,1\n6,1\n", {"columns": "0"}, [(1, 2, 2, 2), (1, 3, 3, 3)]),
    "a word": ("word\nthe\nsum\nthe\n", {}, [(1, 3, 3, 2), (1, 4, 4, 3)]),
    "a usual name that recurs": ("name\ndog\nname\n", {}, [(1, 2, 2, 2), (1, 3, 3, 2)]),
    "words": ("who,what\nann,tea\nbob,tea\n", {"columns": "1"}, [(1, 2, 2, 1), (1, 3, 3, 2)]),
    "codes": ("V1,V2\nann,tea\nbob,tea\n", {"columns": "1"}, [(1, 2, 2, 1), (1, 3, 3, 2)]),
    "words above bags": ("wer was\nann tea\n", {"format": "bags"}, [(1, 1, 2, 2), (1, 2, 4, 4)]),
    "numbers above bags": ("0,1\n7,5\n", {"format": "bags"}, [(1, 1, 2, 2), (1, 2, 4, 4)]),
    **{
        f"joined by {mark}": (
            "u,ids\na,1#2#3\nb,2\nc,3#1\n".replace("#", mark),
            {"columns": "ids"},
            [(1, 3, 6, 3), (1, 3, 3, 3)],
        )
        for mark in (":", "/", "-", "_", ".", "::", " > ", "\\", "、")
    },
    **{
        f"words joined by {mark}": (
            'n,tags\n1,"green tea#milk"\n2,milk\n3,"jam#green tea#rye"\n'.replace("#", mark),
            {"columns": "tags"},
            [(1, 3, 6, 4), (1, 3, 3, 3)],
        )
        for mark in (", ", ",", "; ", "/", " / ", "^")
    },
    "tags": ("n,a\n1,tea rye\n2,rye\n3,tea\n", {"columns": "a"}, [(1, 3, 4, 2), (1, 3, 3, 3)]),
    "weights": ("n,ids\n1,5:0.5 6:0.25\n2,5:0.5\n", {"columns": "ids"}, [(1, 2, 3, 2)]),
    "counts": ('n,ids\n1,"5:2,6:1"\n2,5:2\n', {"columns": "ids"}, [(1, 2, 3, 2)]),
    "weights of an owner": ("u1\t5:2 6:1\nu2\t5:2\n", {"format": "sequences"}, [(1, 2, 3, 2)]),
    "a word above codes": ("guest\nu1\nu2\nu1\n", {}, [(1, 3, 3, 2), (1, 4, 4, 3)]),
    "a name that recurs": ("user,to\na,to\nb,c\n", {"columns": "1"}, [(1, 2, 2, 2), (1, 3, 3, 2)]),
    "ended by marks": ("ids\n1/2/\n2/\n", {}, [(1, 2, 3, 2), (1, 2, 2, 2)]),
    "numbered names": ("c1,c2\nc7,c5\nc8,c5\n", {"columns": "1"}, [(1, 2, 2, 1), (1, 3, 3, 2)]),
    "numbers above words": ("7,9\na,b\nc,b\nd,b\n", {"columns": "1"}, [(1, 3, 3, 1), (1, 4, 4, 2)]),
    "joined codes": ("ids\ni1/i2\ni2\n", {}, [(1, 2, 3, 2), (1, 2, 2, 2)]),
    "joined in JSON": ('{"a": "1-2"}\n{"a": "2"}\n', {}, [(1, 2, 3, 2), (1, 2, 2, 2)]),
    "thousands": ('n,id\n1,"1,234"\n2,234\n', {"columns": "id"}, [(1, 2, 3, 2), (1, 2, 2, 2)]),
    "slots or values": (
        "click:0 1:7001 2:8001\nclick:1 1:7002 2:8002\nclick:0 1:7003 2:8001\n",
        {},
        [(1, 3, 9, 3), (2, 3, 6, 5)],
    ),
    "labelled slots": ("1 1:70 2:80\n0 1:71 2:81\n", {}, [(1, 2, 4, 2), (2, 2, 4, 4)]),
    "a label slot": ("y:0 a:7\ny:1 a:8\n", {"format": "slots"}, [(1, 2, 2, 2), (2, 2, 4, 4)]),
    "a weight": (WEIGHTED, {}, [(1, 3, 3, 2), (1, 3, 6, 4)]),
    "a weight in libsvm": (WEIGHTED, {"format": "libsvm"}, [(1, 3, 3, 2), (1, 3, 6, 4)]),
    "an owner": ("1 5 6\n2 5\n1 7 8 9\n", {}, [(1, 3, 9, 7), (1, 3, 6, 5), (1, 3, 3, 3)]),
    "an owner and colons": ("u1:5:6\nu2:5\n", {}, [(1, 2, 5, 4), (1, 2, 3, 2), (1, 2, 2, 2)]),
    "commas or spaces": (BASKETS, {}, [(1, 5, 11, 6), (1, 5, 9, 7), (1, 5, 6, 4), (1, 4, 4, 3)]),
    "some spaces": ("a\na\nb\nb a\n", {}, [(1, 4, 5, 2), (1, 4, 1, 1), (1, 4, 4, 3)]),
    "an array": (npy(np.arange(12).reshape(4, 3) % 2), {}, [(3, 4, 12, 6), (1, 4, 12, 2)]),
    "one object": ('{"ann": [1, 2], "bob": [2]}', {}, [(2, 1, 3, 3)]),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_each_piece_of_advice_gives_its_reading(write, doubt):
    content, options, expected = DOUBTS[doubt]
    path, found = write(content), []
    for reading in advice(refusal(path, **options)):
        try:
            trace = open_trace(path, **options | reading)
        except TierStoreError as error:  # the header is a doubt of its own
            trace = open_trace(path, **options | reading | advice(str(error))[0])
        found.append(totals(trace))
        assert all(re.match("Sizes are lower|The columns .* not read", w) for w in trace.warnings)
    assert found == expected


@pytest.mark.parametrize(
    "cells",
    [["2024-01-02", "2024-1-3"], ["10.0.0.1", "10.0.0.2"], ["1.5", "2"], ["-1", "5"],
     ["9/11", "300", "Alien", "Heat", "Up"], ["a.org/b", "a.org/b/c", "a.org", "d.org/c"],
     ["Heat", "Matrix, The", "Birds, The", "AC/DC"], ["whole milk", "milk", "rye bread"]],
)  # fmt: skip
def test_marks_that_never_vary_or_stand_among_words_are_no_doubt(write, cells):
    assert open_trace(write("\t1\n".join(["id", *cells, ""])), columns="id").lookups == len(cells)


@pytest.mark.parametrize(
    ("content", "cause", "format"),
    [
        ("u1\t10:01:00\nu2\t10:02:30\nu1\t11:00:00\n", "'10:01:00' could be a time", "libffm"),
        ("17\t10:01\n23\t10:02\n17\t11:00\n", "'10:01' could be a time", "libsvm"),
        ("17 9:01:00 9:05:00\n23 9:02:30 9:09:00\n17 9:59:00 9:59:30\n", "a time", "libffm"),
        ("u1,71,Halo 3:1\nu2,72,Halo 2:1\nu1,9,Tetris\n", "'u1,71,Halo' may be no label", "libsvm"),
        ("u1\titem:5\nu2\titem:7\nu1\titem:9\n", "'u1' may be no label", "libsvm"),
    ],
)
def test_columns_with_colons_are_not_taken_for_labels_and_entries(write, content, cause, format):
    path = write(content)
    message = refusal(path)
    assert cause in message
    as_entries, as_columns = advice(message)
    assert open_trace(path, **as_entries).format == format
    assert totals(open_trace(path, **as_columns, columns="0")) == (1, 3, 3, 2)


def test_a_column_beside_times_of_day_is_read_by_its_name(write):
    path = write("user\ttime\nu1\t10:01:00\nu2\t10:02:30\nu1\t11:00:00\n")
    assert totals(open_trace(path, columns="user")) == (1, 3, 3, 2)
    assert totals(open_trace(path, columns="time", bag="user", list_separator="none"))[1] == 2


def test_a_doubtful_header_is_named_before_what_would_follow_from_it(write):
    paths = write("5\n6\n", "part-0"), write("guest\nu1\n", "part-1")
    assert "part-1, line 1: 'guest' could be a header" in refusal(paths)
    assert "could be a header" in refusal(paths[1], tables={"item": {"dim": 8}})


def test_a_list_separator_is_the_only_one_but_for_brackets(write):
    path = write('n\tid\n1\ta b/c,d\n2\t["a b", "e"]\n')
    trace = open_trace(path, columns="id", list_separator="/")
    assert pattern(samples_of(trace)) == [[[0, 1]], [[0, 2]]]
    assert open_trace(path, columns="id", list_separator="none").lookups == 2


# Each writer takes bags and a source of choices. It returns a file, the options that say what
# to read, and those that say how, which a user gives only when a refusal asks for them.


def as_delimited(bags, draw):
    delimiter = draw(st.sampled_from(",;\t|"))
    mark = draw(st.sampled_from([*"|,; ^:/-", "[]"]))
    cells = [str(bag) if mark == "[]" else mark.join(map(str, bag)) for bag in bags]
    header = draw(st.sampled_from([[], [["user", "items", "n"]], [["0", "1", "2"]]]))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    records = [[f"u{n}", cell, "1"] for n, cell in enumerate(cells)]
    csv.writer(out := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
        header + records
    )
    return out.getvalue(), {"columns": "1"}, {"header": bool(header), "list_separator": mark}


def as_lines(bags, draw):
    mark = draw(st.sampled_from([*" ,;\t|^\x01:", "::", ", "]))
    owner = draw(st.sampled_from([None, "{}", "u{}", "({},1)"]))
    fields = ([owner.format(n + 900), *bag] if owner else bag for n, bag in enumerate(bags))
    text = "".join(mark.join(map(str, line)) + "\n" for line in fields)
    how = {"format": "sequences" if owner else "bags", "header": False, "list_separator": mark}
    return text, {}, how


def as_tuples(bags, draw):
    return "".join(f"{pair}\n" for pair in enumerate(bags)), {}, {}


def as_pairs(bags, draw):
    format, label, entry = draw(
        st.sampled_from(
            [
                ("libsvm", "{}", "{}:1"),
                ("libsvm", "{}", "{}:0.5"),
                ("libsvm-weighted", "{}:0.5", "{}:1"),
                ("libsvm-unlabelled", "", "{}:1"),
                ("libffm", "{}", "3:{}:1"),
                ("slots", "click:{}", "item:{}"),
                ("slots", "{}", "1:{}"),
            ]
        )
    )
    lines = (" ".join([label.format(n % 2), *map(entry.format, bag)]) for n, bag in enumerate(bags))
    return "\n".join(lines) + "\n", {}, {"format": format}


def as_jsonl(bags, draw):
    return "".join(json.dumps({"n": n, "items": bag}) + "\n" for n, bag in enumerate(bags)), {}, {}


def as_matrix(bags, draw):
    entries = [f"{row + 1} {id_ + 1}\n" for row, bag in enumerate(bags) for id_ in bag]
    head = f"%%MatrixMarket matrix coordinate pattern general\n{len(bags)} 2000 {len(entries)}\n"
    return head + "".join(entries), {}, {}


def as_parquet(bags, draw):
    cell = draw(st.sampled_from([list, str, lambda bag: "|".join(map(str, bag)).encode()]))
    pq.write_table(pa.table({"items": list(map(cell, bags))}), out := io.BytesIO())
    return out.getvalue(), {}, {}


def as_arrays(bags, draw):
    if len(set(map(len, bags))) == 1:
        return npy(np.array(bags)), {}, {"format": "npy-bags"}
    np.savez(out := io.BytesIO(), indices=np.concatenate(bags), lengths=list(map(len, bags)))
    return out.getvalue(), {}, {}


BAG = st.lists(st.integers(2, 12) | st.integers(2, 1999), min_size=1, max_size=4, unique=True)


@pytest.mark.parametrize(
    "writer",
    [as_delimited, as_lines, as_tuples, as_pairs, as_jsonl, as_matrix, as_parquet, as_arrays],
)
@given(st.lists(BAG, max_size=8), st.data())
def test_every_format_reads_back_the_same_or_is_refused(writer, bags, data):
    # Numbers that are joined in one count throughout are one id, as a date is.
    bags = [*bags, [40, 41, 42], [43]] if writer is not as_arrays else [[40, 41], *bags]
    content, options, how = writer(bags, data.draw)
    if isinstance(content, str):
        encoding = data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
        content = content.encode(encoding)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        path.write_bytes(data.draw(st.sampled_from([bytes, gzip.compress]))(content))
        try:
            trace = open_trace(path, **options)
        except TierStoreError as error:
            assert re.search("--(format|columns|header|list-separator)", str(error))
            trace = open_trace(path, **options | how)
        assert pattern(samples_of(trace)) == pattern([bag] for bag in bags)

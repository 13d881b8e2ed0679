"""Whatever the bytes, a reader gives a sound trace or one of the project's errors."""

import csv
import functools
import gzip
import io
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.traces.test_archives import INDICES, LENGTHS, OFFSETS, npz, torch_file
from tests.traces.test_criteo import LINES
from tests.traces.trace_support import pattern, samples_of
from tierstore._base.errors import TierStoreError
from tierstore.traces import open_trace
from tierstore.traces._ids import TEXT, parse_integers
from tierstore.traces._tables import KeyNumbers

pytestmark = pytest.mark.slow

LOG = b'b,id,at\n1,"[1, 2]",2024-01-02 10:00\n2,x|7.0,13/01/2024\n1,1e+2,3 Jan 2024\n'
ORIGINALS = {
    "delimited": lambda: LOG,
    "gzip": lambda: gzip.compress(LOG, mtime=0),
    "utf-16": lambda: LOG.decode().encode("utf-16"),
    "criteo": lambda: "\n".join(LINES[-3:]).encode(),
    "parquet": (Path(__file__).parent / "files" / "version-1.parquet").read_bytes,
    "npz": lambda: npz(indices=INDICES, offsets=OFFSETS, lengths=LENGTHS),
    "npy": lambda: zipfile.ZipFile(io.BytesIO(npz(ids=LENGTHS))).read("ids.npy"),
    "libffm": lambda: b"1 0:5:1 2:7:0.5\n0 0:6:1\n",
    "slots": lambda: b"click:1 a:7 a:8 2:x\nclick:0 a:7\n",
    "matrix": lambda: b"%%MatrixMarket matrix coordinate real symmetric\n3 3 2\n2 1 1\n3 3 .5\n",
    "jsonl": lambda: b'{"a": [1, "x"], "b": 2}\n{"a": null}\n',
    "torch": torch_file,
    "old torch": lambda: torch_file(_use_new_zipfile_serialization=False),
}
OPTIONS = [
    {},
    {"columns": "0"},
    {"columns": "1", "bag": 0},
    {"columns": "id", "bag": "b", "time": "at"},
    {"columns": "0", "time": 1},
    {"tables": {"t": {"rows": 9, "columns": [0], "modulo": True}}},
    *({"format": name} for name in ("criteo", "sequences", "bags", "libsvm", "libffm", "jsonl")),
    {"format": "slots"},
    {"header": True, "list_separator": ":"},
    {"header": False, "list_separator": " ", "format": "bags"},
    {"header": True, "format": "sequences"},
]
PIECES = st.sampled_from(
    [
        *"\n\n,,;\t |\"'[](){}.-+e/:\r\0\ufeffé#",
        "::",
        "0",
        "1",
        "17",
        "2024",
        "id",
        "b",
        "at",
        "NA",
        "Jan",
    ]
)


def read(content, **options):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "trace")).write_bytes(content)
        trace = open_trace(path, **options)
        return trace, samples_of(trace)


def check(content, options):
    try:
        trace, samples = read(content, **options)
    except TierStoreError as error:
        assert "trace" in str(error) or "--" in str(error)
        return
    rows = [
        (table, row)
        for s in samples
        for table, bag in zip(trace.features, s, strict=True)
        for row in bag
    ]
    assert (len(samples), len(rows), len(set(rows))) == (
        trace.samples,
        trace.lookups,
        trace.distinct_rows,
    )
    assert all(0 <= row < trace.tables[table].rows for table, row in rows)


@functools.cache
def original(kind):
    return ORIGINALS[kind]()


@given(st.lists(PIECES, max_size=40).map("".join).map(str.encode) | st.binary())
def test_arbitrary_content(content):
    for options in OPTIONS:
        check(content, options)


@given(st.lists(st.tuples(*[st.lists(PIECES, max_size=7).map("".join)] * 2), max_size=4))
def test_arbitrary_cells(cells):
    csv.writer(out := io.StringIO()).writerows([("id", "at"), *cells])
    for time in None, "at":
        check(out.getvalue().encode(), {"columns": "id", "time": time})


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("kind", ORIGINALS)
@given(
    st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 2), st.binary(max_size=2)), max_size=3)
)
def test_damaged_files(kind, edits):
    content = bytearray(original(kind))
    for position, lost, gained in edits:
        position %= len(content)
        content[position : position + (len(gained) if lost == 2 else lost)] = gained
    check(bytes(content), OPTIONS[3] if kind in ("delimited", "gzip", "utf-16") else {})


@given(
    st.lists(
        st.tuples(
            *[st.lists(st.integers(-(2**63), 2**63 - 1), max_size=3)] * 2, st.text('ab ,;\t"\né')
        ),
        max_size=9,
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "latin-1"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_is_read_back(records, delimiter, encoding, quoting):
    records = [([1], [2], "note"), *records]
    writer = csv.writer(out := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([("left", "right", "note"), *records])
    _, samples = read(out.getvalue().encode(encoding), columns="left,right")
    assert pattern(samples) == pattern(record[:2] for record in records)


@given(
    st.lists(
        st.integers(-(2**65), 2**65) | st.sampled_from([2**64, 2**64 - 1, -(2**63), -(2**63) - 1])
    )
)
def test_integers_are_parsed_exactly_or_not_at_all(values):
    numbers, _, kinds = parse_integers(pa.array(map(str, values), pa.string()))
    found = [None if kind == TEXT else int(n) for n, kind in zip(numbers, kinds, strict=True)]
    assert found == [value % 2**64 if -(2**63) <= value < 2**64 else None for value in values]


@given(st.lists(st.lists(st.integers(-5, 5) | st.integers(-(2**63), 2**63 - 1))))
def test_keys_are_numbered_as_a_dictionary_would(parts):
    index, seen = KeyNumbers(), {}
    for keys in parts:
        expected = [seen.setdefault(key, len(seen)) for key in keys]
        assert index.add(np.array(keys, np.int64)).tolist() == expected

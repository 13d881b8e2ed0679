import dataclasses
import decimal
import json
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.traces.trace_support import pattern, refusal, samples_of, sized
from tierstore.traces import TraceTable, generate, open_trace, write_trace
from tierstore.traces import _trace as blocks


@pytest.fixture
def parquet(tmp_path):
    def parquet(columns, header=None, name="log.parquet"):
        metadata = None if header is None else {"tierstore.trace": json.dumps(header)}
        pq.write_table(pa.table(columns, metadata=metadata), tmp_path / name, row_group_size=2)
        return tmp_path / name

    return parquet


def test_a_file_of_version_1_stays_readable():
    trace = open_trace(Path(__file__).parent / "files" / "version-1.parquet")
    assert trace.tables == (
        TraceTable("user", 10, 4, "fp32", 16, True, 3),
        TraceTable("item", 100, 8, "int8", 1, True, 3),
    )
    assert samples_of(trace) == [[[1], [10, 20]], [[2], []], [[3], [99]]]
    assert [batch.samples for batch in trace.batches(None)] == [2, 1]


def test_any_writer_can_make_a_native_file(parquet):
    header = {"version": 1, "tables": [{"name": "item", "rows": 50, "columns": ["a.b", "a"]}]}
    trace = open_trace(parquet({"label": [0, 1], "a.b": [[4, 9], None], "a": [[], [49]]}, header))
    assert (trace.format, trace.features, trace.tables[0].rows) == ("native", (0, 0), 50)
    assert samples_of(trace) == [[[4, 9], []], [[], [49]]]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([7, None, 9, 7], pa.int16()),
        pa.array([7.0, float("nan"), 9.0, 7.0]),
        pa.array(["7", "", "9", "7.0"]),
        pa.array(["[7]", None, "[9]", "7"], pa.large_string()),
        pa.array(["7", None, "9", "7"]).dictionary_encode(),
        pa.array([decimal.Decimal(7), None, 9, 7], pa.decimal128(22, 2)),
        pa.array([[7], None, [None, 9], [7]], pa.large_list(pa.uint64())),
        pa.array([["7"], [], ["9"], ["7"]]),
        pa.array([[7], [None], [9], [7]], pa.list_(pa.int32(), 1)),
        pa.array([b"7", None, b"9", b"7"]),
        pa.array([b"[7]", b"[]", b"9|", b"7"]),
    ],
    ids=lambda column: str(column.type),
)
def test_ids_of_every_type(parquet, column):
    path, expected = parquet({"id": column}), [[[7]], [[]], [[9]], [[7]]]
    assert samples_of(open_trace(path, tables=sized("id"))) == expected
    assert pattern(samples_of(open_trace(path))) == pattern(expected)


def test_binary_cells_hold_lists_unless_they_are_hashes(parquet):
    assert open_trace(parquet({"id": [b"1,2", b"3|4|5"]})).lookups == 5
    assert open_trace(parquet({"id": [b"1:2", b"3"]}), list_separator=":").lookups == 3
    assert "--list-separator ':'" in refusal(parquet({"id": [b"1:2", b"3"]}))
    assert open_trace(parquet({"id": [b"\0,\0\1", b"\0|\0\2", b"\xff,\xfe"]})).lookups == 3


def test_unsigned_hashes_keep_every_bit(parquet):
    path = parquet({"id": pa.array([2**64 - 1, 2**64 - 2], pa.uint64())})
    assert open_trace(path).distinct_rows == 2
    trace = open_trace(path, tables={"id": {"rows": 1000, "modulo": True}})
    assert samples_of(trace) == [[[615]], [[614]]]


def test_list_columns_are_the_default_and_the_rest_is_reported(parquet):
    trace = open_trace(parquet({"label": [1], "dense": [[0.5]], "item": [[3]]}))
    assert trace.feature_names == ("item",)
    assert "'label', 'dense' are not read" in trace.warnings[0]


@pytest.mark.parametrize(
    ("columns", "header", "cause"),
    [
        ({"id": [1.0, 2.0, 2.5]}, None, "row 3, column 'id': the id 2.5 is not a whole number"),
        ({"id": [2.0**60]}, None, "lost its last digits"),
        ({"id": [{"a": 1}]}, None, "cannot be ids"),
        ({"id": [[[1]]]}, None, "cannot be ids"),
        ({"a": [1], "b": [2]}, None, "say with --columns"),
        (
            {"id": [[1], [], [5]]},
            {"version": 1, "tables": [{"name": "id", "rows": 5}]},
            "row 3: id 5",
        ),
        ({"id": [[1]]}, {"version": 3}, "version 3"),
        ({"id": [[1]]}, {"version": 1}, "'tables' is missing"),
        ({"id": [[1]]}, [], "malformed trace metadata"),
    ],
)
def test_bad_files_are_explained(parquet, columns, header, cause):
    assert cause in refusal(parquet(columns, header))


def test_a_converted_log_replays_as_the_log_does(write, tmp_path):
    log = write("u,a,b\nann,x|y,y\nbob,,z\nann,z,\n")
    trace = open_trace(
        log, columns="u,a,b", tables={"item": {"columns": ["a", "b"], "dim": 8}}, seed=3
    )
    write_trace(trace, tmp_path / "out.parquet")
    again = open_trace(tmp_path / "out.parquet")
    assert (again.tables, again.features, again.warnings) == (
        trace.tables,
        trace.features,
        trace.warnings,
    )
    assert samples_of(again) == samples_of(trace)
    resized = open_trace(tmp_path / "out.parquet", tables=sized("item", rows=500)).tables[1]
    assert resized == dataclasses.replace(trace.tables[1], rows=500, declared=True)


def test_logs_converted_apart_cannot_be_joined(write, tmp_path):
    for name in "ab":
        write_trace(open_trace(write(f"id\n{name}1\n")), tmp_path / f"{name}.parquet")
    assert "convert the original logs together" in refusal(sorted(tmp_path.glob("*.parquet")))


def test_damage_is_detected(tmp_path):
    write_trace(generate(samples=500), path := tmp_path / "trace.parquet")
    content, trace = path.read_bytes(), open_trace(path)
    path.write_bytes(content[:-10])
    assert f"{path} is truncated" in refusal(path)
    with pytest.raises(ValueError, match="has changed since"):
        next(trace.batches())
    path.write_bytes(content[:5000] + bytes([content[5000] ^ 1]) + content[5001:])
    assert "corrupt" in refusal(path)


@pytest.mark.parametrize(
    "error",
    [pa.ArrowMemoryError("malloc failed"), OSError("ZSTD: Allocation error : not enough memory")],
)
def test_a_lack_of_memory_is_not_called_damage(parquet, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", fail)
    with pytest.raises(MemoryError):
        open_trace(parquet({"id": [1]}))


def test_endless_empty_rows_are_refused(parquet, monkeypatch):
    monkeypatch.setattr(blocks, "_MAX_EMPTY_BAGS", 5)
    assert "the limit is 5 empty bags" in refusal(parquet({"id": [None] * 9 + [1]}))


def test_a_failed_write_leaves_the_old_file(write, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    path = write("old", "trace.parquet")
    with pytest.raises(KeyboardInterrupt):
        write_trace(generate(samples=10), path, progress=interrupt)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@pytest.mark.slow
def test_memory_does_not_grow_with_the_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_LOOKUPS", 20_000)
    peaks = []
    for samples in 2_000, 20_000:
        write_trace(generate("zipf", samples=samples, rows=1000), path := tmp_path / "t.parquet")
        tracemalloc.start()
        before = pa.total_allocated_bytes()
        held = max(pa.total_allocated_bytes() - before for _ in open_trace(path).batches(100))
        peaks.append(held + tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]

import gzip
import struct

import numpy as np
import pytest

from tests.traces.trace_support import pattern, refusal, samples_of, sized
from tierstore.traces import open_trace
from tierstore.traces._formats.raw import KEY_TYPES


def test_a_folder_is_read_in_natural_order(write, tmp_path):
    for day, name in (10, "day=10/part-0.csv"), (3, "day=2/part-10.csv"), (2, "day=2/part-9.csv"):
        write(f"id\n{day}\n", name)
    for name in "_SUCCESS", ".part-0.crc", "README.md", "tables.toml":
        write("not a trace", name)
    write("", "day=3/part-0.csv")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert samples_of(open_trace(tmp_path, tables=sized("id"))) == [[[2]], [[3]], [[10]]]


def test_files_are_read_as_given_and_matched_by_column_name(write):
    paths = write("a,b\n1,2\n", "z.csv"), write(gzip.compress(b"B;A\n4;3\n"), "y.csv.gz")
    assert samples_of(open_trace(paths, tables=sized("a", "b"))) == [[[1], [2]], [[3], [4]]]


def test_files_with_other_columns_are_refused(write):
    paths = write("a,b\n1,2\n", "1.csv"), write("c,d\n1,2\n", "2.csv")
    assert "2.csv has the id columns 'c'" in refusal(paths, columns="0")


def test_missing_paths_are_named(tmp_path):
    assert "no file or folder" in refusal(tmp_path / "absent")
    assert "holds no trace files" in refusal(tmp_path)
    assert "no trace file was given" in refusal([])
    assert "must be a string or a Path" in refusal(7)


@pytest.mark.parametrize("format", KEY_TYPES)
def test_raw_keys(write, format):
    keys = np.array([5, -1, 5, 2**31 - 1, -(2**31)], KEY_TYPES[format])
    trace = open_trace(write(keys.tobytes()), format=format)
    assert pattern(samples_of(trace)) == [[[0]], [[1]], [[0]], [[2]], [[3]]]
    wrapped = open_trace(
        write(keys.tobytes()), format=format, tables={"t": {"rows": 7, "modulo": True}}
    )
    assert samples_of(wrapped) == [[[key % 7]] for key in keys.tolist()]
    assert "into key 5" in refusal(write(keys.tobytes()[:-1]), format=format)
    assert "--bag and --time need" in refusal(write(keys.tobytes()), format=format, time=0)


def test_oracle_general_is_told_from_its_content(write):
    keys, later = [2**64 - 1, 5, 2**64 - 1, 6, 5], [2, 4, -1, -1, 2**63 - 1]
    content = b"".join(
        struct.pack("<IQIq", 9, key, 64, at) for key, at in zip(keys, later, strict=True)
    )
    trace = open_trace(write(content))
    assert trace.format == "oracle-general"
    assert pattern(samples_of(trace)) == pattern([[key]] for key in keys)
    assert "into key 5" in refusal(write(content[:-1]))


@pytest.mark.parametrize("format", KEY_TYPES)
@pytest.mark.parametrize("first", [0, 1000, 2**30])
def test_raw_keys_are_never_guessed(write, format, first):
    keys = np.arange(first, first + 600).astype(KEY_TYPES[format])
    assert "name their type with --format" in refusal(write(keys.tobytes()))


def test_keys_that_only_start_as_gzip_does_are_read_once_compressed(write):
    content = b"\x1f\x8b\1\0" * 3
    assert "gzip it" in refusal(write(content), format="int32-le")
    assert open_trace(write(gzip.compress(content)), format="int32-le").samples == 3


def test_a_name_does_not_make_a_file_compressed(write):
    assert open_trace(write("id\n1\n", "log.csv.gz")).samples == 1


@pytest.mark.parametrize("size", [1, 7, 100, 10**6])
def test_batches_of_any_size_hold_the_same_samples(write, size):
    trace = open_trace(write("a,b\n" + "1|2,3\n,4\n" * 50), tables=sized("a", "b"))
    assert samples_of(trace, size) == [[[1, 2], [3]], [[], [4]]] * 50
    first = next(trace.batches(2))
    assert (first.ids(1).tolist(), first.lengths(0).tolist()) == ([3, 4], [2, 0])
    first.indices[:] = 0
    assert next(trace.batches(2)).indices.tolist() == [1, 2, 3, 4]

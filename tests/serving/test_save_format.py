"""The bytes of a save: what is written is what is read, and any damage is refused by name."""

import json
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierstore._base.errors import FileFormatError, TierStoreError
from tierstore._base.formats import FORMATS
from tierstore._store.mapped import shared_mapping
from tierstore._store.saving import read_store, write_store
from tierstore._store.table import Table

VERSION_1 = Path(__file__).parent / "fixtures" / "version-1.tierstore"


def weights(rows, dim, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, dim), np.float32)


def all_rows(table):
    return table.packed_rows(0, table.shape.rows)


def read_everything(path, in_place=False):
    with read_store(path, in_place=in_place) as saved:
        return {name: all_rows(table) for name, table in saved.tables.items()}, saved.heat


def rewrite_header(path, change):
    """Change the JSON of a save with a 4 KiB header, and give it a checksum that matches."""
    content = path.read_bytes()
    fields = json.loads(content[20:4096])
    change(fields)
    text = json.dumps(fields).encode().ljust(4076)
    path.write_bytes(content[:16] + struct.pack("<I", zlib.crc32(text)) + text + content[4096:])


@pytest.fixture
def small(tmp_path):
    tables = {"user": Table(weights(5, 8), page_rows=1), "item": Table(weights(3, 6), dtype="int4")}
    write_store(tmp_path / "small", tables, np.arange(6, dtype=np.float32))
    return tmp_path / "small"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Rows of 404 bytes, which straddle both the blocks and the writer's chunks."""
    path, table = tmp_path_factory.mktemp("large") / "save", Table(weights(23_000, 101))
    write_store(path, {"item": table}, None)
    return path, all_rows(table)


@pytest.mark.parametrize("in_place", [False, True])
def test_tables_come_back_in_order_with_their_settings(tmp_path, in_place):
    tables = {name: Table(weights(37, 11), dtype=name, page_rows=4) for name in FORMATS}
    tables['../"odd"\n\udc80 名'] = Table(weights(9, 1), mode="mean", padding_idx=-1)
    tables["empty"] = Table(weights(0, 4))
    write_store(tmp_path / "save", tables, None)
    with read_store(tmp_path / "save", in_place=in_place) as saved:
        assert list(saved.tables) == list(tables)
        assert saved.heat is None
        for found, table in zip(saved.tables.values(), tables.values(), strict=True):
            assert (found.shape, found.mode) == (table.shape, table.mode)
            assert found.padding_idx == table.padding_idx
            np.testing.assert_array_equal(all_rows(found), all_rows(table))


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "f8", "i2", "i8", "u1", "u8"])
def test_heat_of_any_number_type_loses_nothing(tmp_path, dtype):
    limits = np.finfo(dtype) if "f" in dtype else np.iinfo(dtype)
    heat = np.array([limits.min, 0, 3, 0, limits.max, 0], dtype)[::2]
    write_store(tmp_path / "save", {"t": Table(weights(3, 4), page_rows=1)}, heat)
    assert read_everything(tmp_path / "save")[1].tolist() == heat.tolist()


def test_a_part_of_the_heat_can_be_read(small):
    with read_store(small) as saved:
        assert saved.read_heat(2, 5).tolist() == [2, 3, 4]
        with pytest.raises(ValueError, match="the heat has length 6"):
            saved.read_heat(2, 7)


def test_fingerprints_differ_when_rows_or_names_do(tmp_path):
    fingerprints = []
    for name, seed in [("a", 0), ("a", 0), ("b", 0), ("a", 1)]:
        write_store(tmp_path / "save", {name: Table(weights(4, 4, seed))}, None)
        with read_store(tmp_path / "save") as saved:
            fingerprints.append(saved.fingerprint)
    assert [fingerprints.index(found) for found in fingerprints] == [0, 0, 2, 3]


@given(st.integers(0, 23_000), st.integers(0, 2_000))
def test_any_range_of_rows_can_be_read(large, start, count):
    path, rows = large
    stop = min(start + count, len(rows))
    with read_store(path) as saved:
        assert np.array_equal(saved.tables["item"].packed_rows(start, stop), rows[start:stop])


def test_a_range_is_refused_only_if_its_own_blocks_are_damaged(large, tmp_path):
    content = bytearray(large[0].read_bytes())
    content[4096 + 10_000 * 404] ^= 1
    (tmp_path / "save").write_bytes(content)
    with read_store(tmp_path / "save") as saved:
        assert np.array_equal(saved.tables["item"].packed_rows(0, 9_000), large[1][:9_000])
        with pytest.raises(FileFormatError, match=r"corrupted.*'item'"):
            saved.tables["item"].packed_rows(10_001, 10_002)
    with pytest.raises(FileFormatError, match=r"corrupted.*'item'"):
        read_store(tmp_path / "save", in_place=True)


@pytest.mark.slow
@pytest.mark.parametrize(("in_place", "step"), [(False, 1), (True, 13)])
def test_a_flipped_bit_in_any_byte_is_refused(small, in_place, step):
    content = small.read_bytes()
    with small.open("r+b", buffering=0) as file:
        for at, byte in list(enumerate(content))[::step]:  # both ways check a block alike
            os.pwrite(file.fileno(), bytes([byte ^ 1 << at % 8]), at)
            with pytest.raises(FileFormatError, match=r"small .*(corrupted|newer|truncated)"):
                read_everything(small, in_place)
            os.pwrite(file.fileno(), bytes([byte]), at)
    assert list(read_everything(small, in_place)[0]) == ["user", "item"]


def test_a_file_cut_at_any_length_is_refused_as_truncated(small):
    size = small.stat().st_size
    for length in sorted({*range(30), *range(0, size, 64), *range(size - 30, size)}, reverse=True):
        os.truncate(small, length)
        with pytest.raises(FileFormatError, match="small is truncated"):
            read_store(small)


def test_a_file_cut_after_it_was_opened_is_refused(small):
    with read_store(small) as saved:
        os.truncate(small, 4100)
        with pytest.raises(FileFormatError, match="small was truncated"):
            all_rows(saved.tables["user"])


def test_bytes_after_the_end_are_refused(small):
    small.write_bytes(small.read_bytes() + b"\n")
    with pytest.raises(FileFormatError, match="small is corrupted"):
        read_store(small)


def test_a_newer_version_is_refused_before_anything_else_is_read(tmp_path):
    (tmp_path / "save").write_bytes(b"TIERSAVE" + struct.pack("<I", 3) + b"\xff" * 8)
    with pytest.raises(FileFormatError, match=r"version 3, which is newer.*upgrade"):
        read_store(tmp_path / "save")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("rows", value) for value in (-1, 1 << 70, 5.0, "5", None)],
        *[("dim", 0), ("dim", 1 << 20), ("dtype", "object"), ("dtype", []), ("mode", "median")],
        *[("page_rows", 3), ("page_rows", None), ("padding_idx", 5), ("padding_idx", -1)],
        *[("name", "item"), ("name", 7), ("name", [])],
        *[("block_bytes", 0), ("block_bytes", 1 << 50), ("heat_dtype", "O"), ("heat_dtype", None)],
        *[("tables", 3), ("tables", [3]), ("tables", [{}]), ("tables", [])],
    ],
)
def test_a_header_that_another_program_wrote_wrongly_is_refused(small, field, value):
    rewrite_header(small, lambda f: (f if field in f else f["tables"][0]).update({field: value}))
    with pytest.raises(FileFormatError, match=r"small is (corrupted|truncated)"):
        read_store(small)


def test_fields_that_this_version_does_not_know_are_ignored(small):
    rewrite_header(small, lambda fields: fields.update(comment="from a later release"))
    assert list(read_everything(small)[0]) == ["user", "item"]


def test_what_is_not_a_save_is_refused(tmp_path):
    np.save(tmp_path / "array.npy", weights(4, 4))
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "array.npy", tmp_path / "pipe", tmp_path):
        with pytest.raises(FileFormatError, match="not a tierstore save"):
            read_store(path)


@pytest.mark.parametrize(
    ("path", "kind"),
    [("absent/save", FileNotFoundError), (3, TypeError), ("", ValueError), ("a\0", ValueError)],
)
def test_a_bad_path_is_a_clear_error(tmp_path, monkeypatch, path, kind):
    monkeypatch.chdir(tmp_path)
    for call in (lambda: read_store(path), lambda: write_store(path, {}, None)):
        with pytest.raises(kind) as caught:
            call()
        assert isinstance(caught.value, TierStoreError)
    assert os.listdir() == []


def test_hot_pages_are_written_a_second_time_side_by_side(tmp_path):
    tables = {
        "a": Table(weights(9_001, 101), page_rows=4),
        "none": Table(weights(8, 3), page_rows=1),
        "b": Table(weights(7, 5), dtype="int8", page_rows=2),
    }
    hot = np.array([0, 5, *range(600, 700), 2250, 2259, 2262])
    write_store(tmp_path / "save", tables, np.ones(2263), hot_pages=hot, direct=True)
    content = (tmp_path / "save").read_bytes()
    with read_store(tmp_path / "save", in_place=True) as saved:
        origin = shared_mapping(saved.tables["a"]._source).origin
        assert saved.heat.tolist() == [1] * 2263
    pages = [
        *np.pad(all_rows(tables["a"]), ((0, 3), (0, 0))).reshape(2251, -1),
        *all_rows(tables["none"]),
        *np.pad(all_rows(tables["b"]), ((0, 1), (0, 0))).reshape(4, -1),
    ]
    copy = origin.file_map.sections[-1]
    assert content[8] == 2 and origin.hot_pages.tolist() == hot.tolist()
    assert content[copy.offset :][: copy.data_bytes] == b"".join(pages[page] for page in hot)


def test_a_save_without_hot_pages_is_of_version_1(small):
    assert small.read_bytes()[8] == 1


def test_the_committed_version_1_file_still_opens():
    values = (np.arange(48, dtype=np.float32).reshape(6, 8) * 5) % 16
    values[:, 0], values[:, 1] = 0, 15  # exact in every format but int8
    with read_store(VERSION_1) as saved:
        assert list(saved.tables) == ["fp32", "fp16", "bf16", "int8", "int4"]
        assert saved.heat.tolist() == list(range(15))
        for name, table in saved.tables.items():
            assert (table.shape.dtype, table.shape.page_rows) == (name, 2)
            assert (table.mode, table.padding_idx) == ("mean", 4)
            np.testing.assert_allclose(FORMATS[name].decode(all_rows(table), 8), values, atol=1e-5)

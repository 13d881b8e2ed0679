"""The bytes of a save: what is written is what is read, and any damage is refused by name."""

import contextlib
import json
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tierstore as ts
from tests.reference import EVERY_DTYPE
from tests.stores import Scripted, assert_same_bits, make_store
from tierstore import Table

VERSION_1 = Path(__file__).parent / "files" / "version-1.tierstore"
IN_MEMORY, IN_PLACE = [ts.Tier("dram")], [ts.Tier("flash", in_place=True, direct=True)]


def weights(rows, dim, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, dim), np.float32)


def write(path, tables, heat=None):
    """Save tables with this heat, and return their rows as the store had them."""
    policy = Scripted()
    policy.heat = lambda: heat
    with make_store(tables, IN_MEMORY, policy) as store:
        store.save(path)
        return all_rows(store)


def open_save(path, tiers=IN_MEMORY, policy="static"):
    return ts.Store.open(path, tiers, policy, interval_seconds=None)


def all_rows(store):
    return {name: store.gather(name, np.arange(table.rows)) for name, table in store.tables.items()}


def read_everything(path, tiers=IN_MEMORY):
    with open_save(path, tiers) as store:
        return all_rows(store)


def heat_in(path):
    """Return the heat that a policy is started with."""
    open_save(path, policy=(policy := Scripted())).close()
    return policy.layout.heat


@contextlib.contextmanager
def refused(words):
    with pytest.raises(ValueError, match=words) as caught:
        yield
    assert isinstance(caught.value, ts.TierStoreError)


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
    write(tmp_path / "small", tables, np.arange(6, dtype=np.float32))
    return tmp_path / "small"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Rows of 404 bytes, which straddle both the blocks and the writer's chunks."""
    path = tmp_path_factory.mktemp("large") / "save"
    write(path, {"item": (rows := weights(23_000, 101))})
    with open_save(path, IN_PLACE) as store:
        yield path, rows, store


@pytest.mark.parametrize("tiers", [IN_MEMORY, IN_PLACE], ids=["in memory", "in place"])
def test_tables_come_back_in_order_with_their_settings(tmp_path, tiers):
    tables = {name: Table(weights(37, 11), dtype=name, page_rows=4) for name in EVERY_DTYPE}
    tables['../"odd"\n\udc80 名'] = Table(weights(9, 1), mode="mean", padding_idx=-1, page_rows=2)
    tables["empty"] = Table(weights(0, 4), page_rows=1)
    expected = write(tmp_path / "save", tables)
    assert heat_in(tmp_path / "save") is None
    with open_save(tmp_path / "save", tiers) as opened, make_store(tables) as built:
        assert list(opened.tables.items()) == list(built.tables.items())
        for name, rows in all_rows(opened).items():
            assert_same_bits(rows, expected[name])


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "f8", "i2", "i8", "u1", "u8"])
def test_heat_of_any_number_type_loses_nothing(tmp_path, dtype):
    limits = np.finfo(dtype) if "f" in dtype else np.iinfo(dtype)
    heat = np.array([limits.min, 0, 3, 0, limits.max, 0], dtype)[::2]
    write(tmp_path / "save", {"t": Table(weights(3, 4), page_rows=1)}, heat)
    assert heat_in(tmp_path / "save").tolist() == heat.tolist()


@given(st.integers(0, 23_000), st.integers(0, 2_000))
def test_any_range_of_rows_can_be_read(large, start, count):
    _, rows, store = large
    ids = np.arange(start, min(start + count, len(rows)))
    assert_same_bits(store.gather("item", ids), rows[ids])


def test_a_range_is_refused_only_if_its_own_blocks_are_damaged(large, tmp_path):
    content = bytearray(large[0].read_bytes())
    content[4096 + 10_000 * 404] ^= 1
    (tmp_path / "save").write_bytes(content)
    with open_save(tmp_path / "save", IN_PLACE) as store:
        assert_same_bits(store.gather("item", np.arange(9_000)), large[1][:9_000])
        with pytest.raises(ts.TierStoreError, match=r"corrupted.*'item'"):
            store.gather("item", [10_001])
    with refused(r"corrupted.*'item'"):
        open_save(tmp_path / "save")


@pytest.mark.slow
@pytest.mark.parametrize(("tiers", "step"), [(IN_MEMORY, 1), (IN_PLACE, 13)])
def test_a_flipped_bit_anywhere_is_refused(small, tiers, step):
    content = small.read_bytes()
    # Every byte of the header, the rows, the heat and the checksums, and some of their padding.
    places = [at for at in range(len(content)) if at < 4096 or at % 4096 < 160 or at % 61 == 0]
    with small.open("r+b", buffering=0) as file:
        for at in places[::step]:  # both ways check a block alike
            os.pwrite(file.fileno(), bytes([content[at] ^ 1 << at % 8]), at)
            with refused(r"small .*(corrupted|newer|truncated)"):
                read_everything(small, tiers)
            os.pwrite(file.fileno(), content[at : at + 1], at)
    assert list(read_everything(small, tiers)) == ["user", "item"]


def test_a_file_cut_at_any_length_is_refused_as_truncated(small):
    size = small.stat().st_size
    for length in sorted({*range(30), *range(0, size, 64), *range(size - 30, size)}, reverse=True):
        os.truncate(small, length)
        with refused("small is truncated"):
            open_save(small)


def test_a_file_cut_after_it_was_opened_is_refused(small):
    class Cutting(Scripted):
        def start(self, layout):  # after the header is read, and before the rows are
            os.truncate(small, 4100)
            return super().start(layout)

    with refused("small was truncated"):
        open_save(small, policy=Cutting())


def test_bytes_after_the_end_are_refused(small):
    small.write_bytes(small.read_bytes() + b"\n")
    with refused("small is corrupted"):
        open_save(small)


def test_a_newer_version_is_refused_before_anything_else_is_read(tmp_path):
    (tmp_path / "save").write_bytes(b"TIERSAVE" + struct.pack("<I", 99) + b"\xff" * 8)
    with refused(r"version 99, which is newer.*upgrade"):
        open_save(tmp_path / "save")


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
    with refused(r"small is (corrupted|truncated)"):
        open_save(small)


def test_a_save_of_no_tables_is_refused_by_open_and_by_reload(small):
    rewrite_header(small, lambda fields: fields.update(tables=[]))
    os.truncate(small, 4096)
    with refused("tables is empty"):
        open_save(small)
    with make_store({"t": weights(4, 4)}) as store, refused("tables is empty"):
        store.reload(small)


def test_fields_that_this_version_does_not_know_are_ignored(small):
    rewrite_header(small, lambda fields: fields.update(comment="from a later release"))
    assert list(read_everything(small)) == ["user", "item"]


def test_what_is_not_a_save_is_refused(tmp_path):
    np.save(tmp_path / "array.npy", weights(4, 4))
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "array.npy", tmp_path / "pipe", tmp_path):
        with refused("not a tierstore save"):
            open_save(path)


@pytest.mark.parametrize(
    ("path", "kind"),
    [("absent/save", FileNotFoundError), (3, TypeError), ("", ValueError), ("a\0", ValueError)],
)
def test_a_bad_path_is_a_clear_error(tmp_path, monkeypatch, path, kind):
    monkeypatch.chdir(tmp_path)
    for call in (lambda: open_save(path), lambda: write(path, {"t": weights(1, 1)})):
        with pytest.raises(kind) as caught:
            call()
        assert isinstance(caught.value, ts.TierStoreError)
    assert os.listdir() == []


def test_hot_pages_are_written_a_second_time_side_by_side(tmp_path):
    # Only a model of 32 MiB or more, over a file, has such a copy.
    rows = {"a": weights(84_001, 101), "none": weights(8, 3), "b": weights(7, 5)}
    page_rows = {"a": 4, "none": 1, "b": 2}
    hot = {"a": [0, 5, *range(600, 700), 21_000], "b": [0, 3]}  # each ends in a short page
    tables = {name: Table(rows[name], page_rows=page_rows[name]) for name in rows}
    tiers = [ts.Tier("dram", "5%"), ts.Tier("flash", path=tmp_path)]
    with make_store(tables, tiers, "frequency", sample_rate=1) as store:
        for name, pages in hot.items():
            store.gather(name, np.repeat(pages, 9) * page_rows[name])
        store.rebalance()
        store.save(tmp_path / "save")
    content = (tmp_path / "save").read_bytes()
    assert content[8] == 2
    assert [t.get("hot_pages") for t in json.loads(content[20:4096])["tables"]] == [103, None, 2]
    numbers = np.array([*hot["a"], 21_009, 21_012], "<u4").tobytes()
    copy = b"".join(
        np.pad(rows[name], ((0, 3), (0, 0)))[page * page_rows[name] :][: page_rows[name]].tobytes()
        for name, pages in hot.items()
        for page in pages
    )
    assert content.find(numbers.ljust(4096, b"\0") + copy) % 4096 == 0
    assert np.flatnonzero(heat_in(tmp_path / "save")).astype("<u4").tobytes() == numbers


def test_a_save_without_hot_pages_is_of_version_1(small):
    assert small.read_bytes()[8] == 1


def test_the_committed_version_1_file_still_opens():
    values = (np.arange(48, dtype=np.float32).reshape(6, 8) * 5) % 16
    values[:, 0], values[:, 1] = 0, 15  # exact in every format but int8
    assert heat_in(VERSION_1).tolist() == list(range(15))
    with open_save(VERSION_1) as store:
        assert list(store.tables) == ["fp32", "fp16", "bf16", "int8", "int4"]
        for name, table in store.tables.items():
            assert (table.dtype, table.page_rows) == (name, 2)
            assert (table.mode, table.padding_idx) == ("mean", 4)
            np.testing.assert_allclose(store.gather(name, range(6)), values, atol=1e-5)

"""The index from keys to rows, against a dictionary."""

import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.keys.indexes import new_index, random_keys, upsert
from tierstore._base.errors import CapacityError, InvalidTypeError, InvalidValueError
from tierstore._base.raw import address_of
from tierstore._keys.buckets import MOST_ROWS, compiled_probe, find_rows, index_bytes, key_count
from tierstore._keys.given import given_key, read_keys
from tierstore._keys.index import KeyIndex

EDGES = [0, 1, -1, 2**31, 2**32, -(2**63), 2**63 - 1]
KEYS = EDGES + list(range(2, 50))


def reaches(memory):
    return memory[64:].view(np.uint32)[15::16]


@pytest.mark.slow
@given(
    max_rows=st.integers(0, 40),
    seed=st.integers(0, 2**64 - 1),
    steps=st.lists(st.tuples(st.booleans(), st.lists(st.sampled_from(KEYS), max_size=30))),
)
def test_an_index_is_a_dictionary_that_gives_out_the_lowest_free_rows(max_rows, seed, steps):
    (index, memory), expected = new_index(max_rows, seed=seed), {}
    for is_upsert, keys in steps:
        new = [key for key in dict.fromkeys(keys) if key not in expected]
        if not is_upsert:
            freed = [expected.pop(key) for key in keys if key in expected]
            assert index.delete(keys).tolist() == freed
        elif len(expected) + len(new) > max_rows:
            before = memory.copy()
            with pytest.raises(CapacityError, match=f"{len(new)} more .* max_rows of {max_rows}"):
                index.reserve(keys)
            assert (memory == before).all()
        else:
            free = sorted(set(range(max_rows)) - set(expected.values()))
            expected.update(zip(new, free, strict=False))
            assert upsert(index, keys).tolist() == [expected[key] for key in keys]
        assert index.find(KEYS).tolist() == [expected.get(key, -1) for key in KEYS]
        assert len(index) == len(expected)
        listed = list(zip(*(part.tolist() for part in index.items()), strict=True))
        assert listed == sorted(expected.items(), key=lambda item: item[1])
    index.delete(KEYS)
    assert not memory[64:].any()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("count", [0, 1, 31, 32, 33, 5000])
def test_the_probe_gives_rows_and_counts_unknown_keys(dtype, count):
    index, _ = new_index(3000)
    index.build(np.arange(-1500, 1500))
    keys = np.random.default_rng(count).integers(-3000, 3000, count).astype(dtype)
    rows, known = np.full(count + 1, -7), (keys >= -1500) & (keys < 1500)
    arguments = address_of(keys), keys.itemsize, count, address_of(rows), 12345
    assert compiled_probe().ctypes(index.address, *arguments) == (~known).sum()
    assert rows.tolist() == [*np.where(known, keys + 1500, 12345), -7]


def test_a_reader_needs_only_a_read_only_mapping_at_any_address(tmp_path):
    keys, path = random_keys(1000), tmp_path / "index"
    memory = np.memmap(path, np.uint8, "w+", shape=index_bytes(1000))
    index = KeyIndex("t", memory, 1000, seed=5, wait_for_readers=lambda: None)
    with path.open("rb") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    index.build(keys)
    assert find_rows(address_of(mapped), keys).tolist() == list(range(1000))
    assert key_count(mapped) == 1000


def test_a_freed_row_is_given_out_only_after_a_wait_for_readers():
    waits = []
    index, _ = new_index(4, wait=lambda: waits.append(len(index)))
    upsert(index, [1, 2, 3])
    index.delete([2])
    upsert(index, [1])
    assert waits == []
    assert index.reserve([9]).rows.tolist() == [1]
    assert waits == [2]
    assert upsert(index, [8, 7]).tolist() == [1, 3]  # the first reservation was dropped
    assert waits == [2]


def test_a_rebuilt_index_has_the_same_rows_and_the_same_gaps():
    keys, (index, _), (again, _) = random_keys(10_000), new_index(10_000), new_index(12_000, seed=2)
    index.build(keys)
    index.delete(keys[[5, 4096, 9999]])
    again.build(*index.items())
    assert (again.find(keys) == index.find(keys)).all()
    assert upsert(again, [1, 2, 3, 4]).tolist() == [5, 4096, 9999, 10_000]


@pytest.mark.parametrize("rows", [[0, 0], [0, 4], [-1, 0], [0]])
def test_rows_that_cannot_be_right_are_refused(rows):
    with pytest.raises(InvalidValueError, match="a row of its own"):
        new_index(4)[0].build([1, 2], np.array(rows))


def test_a_repeated_key_is_named_as_it_was_given():
    with pytest.raises(InvalidValueError, match=f"{2**64 - 1} is repeated, at positions 1 and 3"):
        new_index(4)[0].build([7, -1, 8, 2**64 - 1])


def test_sizes_are_bounded():
    assert new_index(10_000)[0].nbytes <= 20 * 10_000
    with pytest.raises(InvalidValueError, match=f"at most {MOST_ROWS}"):
        KeyIndex("t", np.zeros(128, np.uint8), 2**32, seed=0, wait_for_readers=lambda: None)


@pytest.mark.parametrize("shift", [0, 8, 20, 32, 40, 47])
def test_keys_with_a_pattern_spread_as_random_ones_do(shift):
    count = 100_000
    (index, memory), (plain, plain_memory) = new_index(count), new_index(count)
    index.build(np.arange(count) << shift)
    plain.build(random_keys(count))
    assert reaches(memory).mean() < 1.15 * reaches(plain_memory).mean()


def test_probes_are_no_longer_after_every_key_was_replaced_many_times():
    count, rng = 20_000, np.random.default_rng(0)
    keys, (index, memory), (fresh, fresh_memory) = random_keys(count), *map(new_index, [count] * 2)
    index.build(keys)
    for step in range(300):
        rows = np.sort(rng.choice(count, 1000, replace=False))
        index.delete(keys[rows])
        keys[rows] = random_keys(1000, step + 1)
        upsert(index, keys[rows])
    fresh.build(keys)
    assert (index.find(keys) == np.arange(count)).all()
    assert reaches(memory).mean() < 1.1 * reaches(fresh_memory).mean()


@given(st.lists(st.integers(-(2**63), 2**64 - 1) | st.sampled_from([*EDGES, 2**63, 2**64 - 1])))
def test_a_key_is_its_64_bits_and_is_shown_as_given(keys):
    unsigned = np.array([key % 2**64 for key in keys], np.uint64)
    forms = keys, tuple(keys), np.array(keys, object), unsigned, unsigned.astype(">u8")
    for form in (*forms, unsigned.view(np.int64), np.repeat(unsigned, 2)[::2]):
        bits = read_keys("keys", form)
        assert bits.flags.c_contiguous
        assert bits.tolist() == unsigned.view(np.int64).tolist()
        assert [given_key(form, at) for at in range(len(keys))] == [int(key) for key in form]


def test_narrow_and_nested_keys_keep_their_values():
    assert read_keys("keys", np.array([2**32 - 1], np.uint32)).tolist() == [2**32 - 1]
    assert read_keys("keys", np.array([-1], np.int8)).tolist() == [-1]
    assert read_keys("keys", [[1, 2**64 - 2], [-3, 4]]).tolist() == [[1, -2], [-3, 4]]


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ([1.0], InvalidTypeError, "not float64"),
        ([2**63, 0.5], InvalidTypeError, "not float64"),
        (np.zeros(0), InvalidTypeError, "not float64"),
        ([True], InvalidTypeError, "not bool"),
        (["7"], InvalidTypeError, "must hold integers"),
        ([1, None], InvalidTypeError, "not NoneType"),
        (None, InvalidTypeError, "not NoneType"),
        ([1, 2**64], InvalidValueError, f"position 1 is {2**64}"),
        ([-(2**63) - 1], InvalidValueError, "64 bits"),
    ],
)
def test_what_is_no_key_is_refused(keys, error, message):
    with pytest.raises(error, match=message):
        read_keys("keys", keys)

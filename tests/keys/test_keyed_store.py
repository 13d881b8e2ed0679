"""Keyed tables, through the public API."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tierstore as ts
from tests.keys.indexes import random_keys
from tests.keys.keyed import KEYS, pool_known, spelling
from tests.processes import run_python
from tests.reference import DTYPES, MODES, assert_close, pool
from tests.stores import Scripted, assert_same_bits, make_store, new_name, random_table, two_tiers
from tests.support import ROOT, need
from tierstore.traces import open_trace

DIM, BIG = 5, 2**64 - 3
ROWS = np.random.default_rng(0).standard_normal((len(KEYS), DIM), np.float32)
BY_KEY = dict(zip(KEYS, ROWS, strict=True))
QUIET = {"interval_seconds": None}


def keyed_store(tiers=None, policy="static", store_options=None, **options):
    table = ts.Table(ROWS, keys=KEYS, **options)
    return make_store({"t": table}, tiers, policy, **store_options or {})


def ones(count, dim=DIM):
    return np.ones((count, dim), np.float32)


def test_a_key_is_its_64_bits_however_it_is_written():
    unsigned = np.array(KEYS, np.uint64)
    with keyed_store() as store:
        for keys in (KEYS, unsigned, unsigned.view(np.int64), unsigned.view(np.int64).tolist()):
            assert_same_bits(store.gather("t", keys), ROWS)
        assert_same_bits(store.gather("t", [-1, 2**64 - 1, 0]), ROWS[[10, 10, 0]])
        assert_same_bits(store.gather("t", np.int32([-1, 2**31 - 1])), ROWS[[10, 3]])
        assert_same_bits(store.gather("t", np.uint32([2**32 - 1])), ROWS[[5]])
        assert_same_bits(store.gather("t", 2**63), ROWS[7])


@pytest.mark.slow
def test_keys_may_be_tensors():
    torch, unsigned = need("torch"), np.array(KEYS, np.uint64)
    for keys in map(torch.from_numpy, (unsigned, unsigned.view(np.int64))):
        with make_store({"t": ts.Table(ROWS, keys=keys)}) as store:
            store.delete("t", keys[:1])
            store.upsert("t", keys[:1], torch.ones(1, DIM))
            assert_same_bits(store.gather("t", keys), np.r_[ones(1), ROWS[1:]])


@pytest.mark.parametrize("mode", [*MODES, "weighted"])
@pytest.mark.parametrize("missing", ["skip", ROWS[0] * 3], ids=["skip", "row"])
def test_an_unknown_key_is_left_out_or_stood_in_for(mode, missing):
    keys, starts = [77, KEYS[3], KEYS[9], BIG, KEYS[3], 77, 78], [0, 4, 4, 5]
    weights = np.arange(1, 8, dtype=np.float32) if mode == "weighted" else None
    mode, rows = "sum" if mode == "weighted" else mode, BY_KEY
    if not isinstance(missing, str):
        rows = BY_KEY | dict.fromkeys([77, 78, BIG], missing)
    with keyed_store(missing=missing) as store:
        pooled = store.lookup("t", keys, starts, mode=mode, per_sample_weights=weights)
        assert_close(pooled, pool_known(rows, DIM, keys, starts, mode=mode, weights=weights))
        assert store.stats().tables["t"].skipped_ids == (4 if rows is BY_KEY else 0)
        assert_close(store.gather("t", [77]), pool_known(rows, DIM, [77], [0]))


@pytest.mark.parametrize("key", [BIG, -3, 77])
def test_an_unknown_key_can_raise_and_is_shown_as_it_was_given(key):
    out = np.full((1, DIM), 7, np.float32)
    with keyed_store(missing="raise") as store:
        for call in (
            lambda: store.lookup("t", [[2**63, key]], out=out),
            lambda: store.lookup_batch([2**63, key], [0, 2]),
            lambda: store.gather("t", np.array([key], np.int64 if key < 0 else np.uint64)),
        ):
            with pytest.raises(LookupError, match=f"'t'.* {key}\\b") as raised:
                call()
            assert isinstance(raised.value, ts.TierStoreError)
        assert (out == 7).all()
        assert store.stats().lookups == 0


@pytest.mark.parametrize("ids", [[1, BIG], [BIG, -1], np.array([BIG], np.uint64)], ids=str)
def test_a_row_number_past_63_bits_is_shown_as_it_was_given(ids):
    with make_store({"t": ROWS}) as store:
        with pytest.raises(IndexError, match=f"is {BIG}"):
            store.gather("t", ids)
        with pytest.raises(IndexError, match=f"is {BIG}"):
            store.update("t", ids, ones(len(ids)))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keys": [5, BIG, -3]}, "-3 is repeated"),
        ({"keys": [BIG, 5, BIG]}, f"{BIG} is repeated"),
        ({"keys": [1, 2]}, "keys"),
        ({"keys": [[1, 2, 3]]}, "keys"),
        ({"keys": [1.0, 2.0, 3.0]}, "integers"),
        ({"keys": [1, 2, 2**64]}, "64 bits"),
        ({"keys": [1, 2, 3], "max_rows": 2}, "max_rows"),
        ({"keys": [1, 2, 3], "max_rows": 2**40}, "max_rows"),
        ({"keys": [1, 2, 3], "missing": "zero"}, "missing"),
        ({"keys": [1, 2, 3], "missing": [1.0, 2.0]}, "missing"),
        ({"max_rows": 9}, "keys"),
        ({"missing": "raise"}, "keys"),
    ],
)
def test_a_table_that_cannot_be_right_is_refused(options, words):
    with pytest.raises(ts.TierStoreError, match=words):
        make_store({"t": ts.Table(ones(3), **options)})


@pytest.mark.parametrize("threading", ["batch", "table"])
def test_keyed_and_numbered_tables_mix_in_one_call_on_any_threads(threading):
    rng, bags = np.random.default_rng(0), 3000
    tables = {"t": ts.Table(ROWS, keys=KEYS, mode="mean"), "n": ROWS}
    numbers = rng.integers(len(KEYS), size=(3, bags * 2))
    keys = np.array(KEYS, np.uint64)[numbers]
    keys[1], keys[2, ::3], numbers[2, ::3] = numbers[1], 77, -1
    starts, modes = np.arange(bags) * 2, ["mean", "sum", "mean"]
    expected = [
        pool(ROWS, n, starts, mode=m, skip=True) for n, m in zip(numbers, modes, strict=True)
    ]
    with make_store(tables, threads=2, threading=threading) as store:
        batch = keys.ravel(), np.arange(3 * bags + 1) * 2
        store.prefetch(*batch, tables=["t", "n", "t"])
        assert_close(store.lookup_batch(*batch, tables=["t", "n", "t"]), np.hstack(expected))
        assert store.stats().skipped_ids == bags * 2 // 3
        with pytest.raises(IndexError, match="'n' has 24 rows"):
            store.lookup_batch([77, 77], [0, 1, 2])


def test_a_table_starts_empty_and_grows_to_max_rows_and_no_further():
    with make_store({"t": ts.Table(ones(0), keys=[], max_rows=3)}) as store:
        assert not store.lookup("t", [[0, 1]]).any()
        store.upsert("t", [0, BIG, 0], ROWS[:3])
        with pytest.raises(ts.TierStoreError, match="max_rows of 3"):
            store.upsert("t", [0, 8, 9], ones(3))
        assert_same_bits(store.gather("t", [0, BIG, 8, 9]), np.r_[ROWS[[2, 1]], 0 * ones(2)])
        store.delete("t", [BIG, BIG, 123])
        store.upsert("t", [8, 9], ROWS[:2])
        assert_same_bits(store.gather("t", [BIG, 8, 9]), np.r_[0 * ones(1), ROWS[:2]])


def test_a_bad_change_changes_nothing():
    tables = {"t": ts.Table(ROWS, keys=KEYS, dtype="int8", max_rows=99), "n": ROWS}
    with make_store(tables) as store:
        before = store.gather("t", [*KEYS, 77, BIG])
        for change, words in [
            (lambda: store.upsert("t", [77, BIG], [[1] * DIM, [np.nan] * DIM]), f"{BIG} has the"),
            (lambda: store.upsert("t", [0, 77], ones(3)), "shape"),
            (lambda: store.upsert("t", [0.5], ones(1)), "integers"),
            (lambda: store.update("t", [0, BIG], ones(2)), str(BIG)),
            (lambda: store.delete("t", [0, 2**64]), "64 bits"),
            (lambda: store.upsert("n", [0], ones(1)), "keys"),
            (lambda: store.delete("n", [0]), "keys"),
            (lambda: store.delete("x", [0]), "no table 'x'"),
        ]:
            with pytest.raises(ts.TierStoreError, match=words):
                change()
        assert_same_bits(store.gather("t", [*KEYS, 77, BIG]), before)


def test_the_callers_keys_may_change_after_the_store_is_built():
    keys = np.array(KEYS, np.uint64)
    with make_store({"t": ts.Table(ROWS, keys=keys)}) as store:
        keys[:] = 0
        assert_same_bits(store.gather("t", KEYS), ROWS)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_row_format_gives_by_key_what_it_gives_by_number(dtype):
    def table(**options):
        return random_table(np.random.default_rng(0), len(KEYS), DIM, dtype, **options)[0]

    with make_store({"t": table(keys=KEYS), "n": table()}) as store:
        store.delete("t", KEYS[:3])
        store.upsert("t", KEYS[4::-1], ROWS[4::-1])
        store.update("n", range(5), ROWS[:5])
        assert_same_bits(store.lookup("t", [KEYS]), store.lookup("n", [range(len(KEYS))]))


@pytest.mark.parametrize("kind", ["one tier", "flash", "flash through the page cache"])
def test_keys_change_on_every_kind_of_tier(kind, tmp_path):
    flash = ts.Tier("flash", path=tmp_path, direct=kind == "flash")
    tiers = [ts.Tier("dram")] if kind == "one tier" else [ts.Tier("dram", "10%"), flash]
    rng, keys = np.random.default_rng(0), random_keys(900)
    rows = rng.standard_normal((900, DIM), np.float32)
    table = ts.Table(rows[:500], keys=keys[:500], max_rows=800, missing=ones(1)[0])
    with make_store({"t": table}, tiers, "frequency") as store:
        store.gather("t", keys)
        store.delete("t", keys[:200])
        store.upsert("t", keys[400:], rows[400:] * 2)
        expected = np.r_[ones(200), rows[200:400], rows[400:] * 2]
        for _ in range(2):
            store.prefetch(keys, [0, len(keys)])
            assert_same_bits(store.gather("t", keys), expected)
            store.rebalance()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("missing", ["skip", "raise", ROWS[5]], ids=["skip", "raise", "row"])
def test_a_save_keeps_the_keys_and_the_settings(tmp_path, in_place, missing):
    tiers = [ts.Tier("dram", "10%"), ts.Tier("file", in_place=True)] if in_place else two_tiers()
    with keyed_store(missing=missing, max_rows=30) as store:
        store.delete("t", KEYS[1:4])
        store.upsert("t", [BIG], ones(1))
        store.save(tmp_path / "model")
        with ts.Store.open(tmp_path / "model", tiers, **QUIET) as opened:
            keys = [KEYS[0], *KEYS[4:], BIG]
            assert_same_bits(opened.gather("t", keys), np.r_[ROWS[:1], ROWS[4:], ones(1)])
            if isinstance(missing, str) and missing == "raise":
                with pytest.raises(LookupError):
                    opened.gather("t", KEYS[2:3])
            else:
                assert_same_bits(opened.gather("t", KEYS[1:4]), store.gather("t", KEYS[1:4]))
            if not in_place:
                opened.upsert("t", range(100, 108), ones(8))
                with pytest.raises(ts.TierStoreError, match="max_rows of 30"):
                    opened.upsert("t", [99], ones(1))


def test_a_stored_save_of_version_2_opens_whole():
    path = ROOT / "tests" / "store" / "saving" / "files" / "version-2.tierstore"
    assert path.read_bytes()[8] == 2
    with ts.Store.open(path, **QUIET) as store:
        found = store.gather("keyed", [2**64 - 1, 0, 7, 2**63])
        assert found[:, :2].tolist() == [[0, 1], [-1, -1], [8, 9], [12, 13]]  # 0 was deleted
        assert (store.tables["keyed"].max_rows, store.stats().tables["keyed"].keys) == (6, 3)
        assert store.tables["fp8"].dtype == "fp8"
        assert store.gather("fp8", [0]).tolist() == [[448, -2, 0.5, 0]]


def test_a_damaged_key_in_a_save_is_noticed(tmp_path):
    path = tmp_path / "model"
    with keyed_store() as store:
        store.save(path)
    path.write_bytes(path.read_bytes().replace(KEYS[-1].to_bytes(8, "little"), b"damaged!"))
    with pytest.raises(ts.TierStoreError, match="corrupted"):
        ts.Store.open(path)


@pytest.mark.slow
def test_a_save_made_while_keys_change_gives_each_key_its_own_row(tmp_path):
    count, stop = 60_000, threading.Event()
    keys, rows = random_keys(2 * count), np.repeat(np.arange(1.0, 2 * count + 1)[:, None], DIM, 1)

    def churn():
        halves = [np.s_[:count:9], np.s_[count::9]]
        while not stop.is_set():
            store.delete("t", keys[halves[0]])
            store.upsert("t", keys[halves[1]], rows[halves[1]])
            halves.reverse()

    table = ts.Table(rows[:count], keys=keys[:count])
    with make_store({"t": table}) as store, ThreadPoolExecutor(1) as threads:
        churning = threads.submit(churn)
        try:
            for _ in range(5):
                store.save(tmp_path / "model")
                with ts.Store.open(tmp_path / "model", **QUIET) as opened:
                    found = opened.gather("t", keys)
                known = found.any(axis=1)
                assert np.array_equal(found[known], rows[known])
                assert known.sum() in (count, count - len(keys[:count:9]))
        finally:
            stop.set()
        churning.result()


def hot_store(keys, policy="frequency"):
    table = ts.Table(ones(len(keys), 64), keys=keys)
    return make_store({"t": table}, two_tiers("10%"), policy, sample_rate=1)


def dram_lookups(store, keys):
    before = store.stats().tiers["dram"].lookups
    store.gather("t", keys)
    return store.stats().tiers["dram"].lookups - before


@pytest.mark.parametrize("policy", ["frequency", "learned", "cxl-aware"])
def test_a_reused_row_does_not_inherit_heat(policy):
    keys = random_keys(200)
    with hot_store(keys[:100], policy) as store:
        for _ in range(4):
            store.gather("t", np.tile(keys[50:60], 500))
            store.rebalance()
        assert np.flatnonzero(store.placement("t") == 0).tolist() == list(range(50, 60))
        store.gather("t", np.tile(keys[50:60], 500))  # sampled, and not yet seen by the policy
        store.delete("t", keys[50:60])
        store.upsert("t", keys[100:110], ones(10, 64))
        for _ in range(2):
            store.gather("t", np.tile(keys[70:80], 10))
            store.rebalance()
        assert np.flatnonzero(store.placement("t") == 0).tolist() == list(range(70, 80))


def test_heat_follows_the_key_through_a_save_and_a_reload(tmp_path):
    keys = random_keys(100)
    with hot_store(keys) as store:
        store.gather("t", np.tile(keys[50:60], 50))
        store.rebalance()
        store.delete("t", keys[:20])
        store.save(tmp_path / "model")
        with ts.Store.open(tmp_path / "model", two_tiers("10%"), sample_rate=1, **QUIET) as opened:
            assert dram_lookups(opened, keys[50:60]) == 10
        store.reload({"t": ts.Table(ones(100, 64), keys=keys[::-1])})
        assert np.flatnonzero(store.placement("t") == 0).tolist() == list(range(40, 50))


def test_a_policy_that_knows_nothing_of_keys_keeps_working():
    with keyed_store(policy=Scripted(), max_rows=40) as store:
        store.delete("t", KEYS[:5])
        store.upsert("t", range(100, 110), ones(10))
        store.gather("t", range(100, 110))
        store.rebalance()
        assert store.stats().policy_errors == 0


def test_a_streamed_reload_never_pairs_a_key_with_another_keys_row():
    with keyed_store() as store:
        store.reload({"t": ts.Table(ROWS[::-1] * 2, keys=[BIG, *KEYS[-2::-1]])}, atomic=False)
        assert_same_bits(store.gather("t", [*KEYS[:-1], BIG]), ROWS * 2)
        assert not store.gather("t", KEYS[-1]).any()


def test_a_recording_of_keys_replays(tmp_path):
    rng = np.random.default_rng(0)
    with keyed_store(max_rows=30) as store, store.record(tmp_path / "trace.parquet"):
        for step in range(20):
            store.upsert("t", [1000 + step % 5], ones(1))
            keys = [*(KEYS[i] for i in rng.integers(len(KEYS), size=9)), 1000 + step % 5]
            store.lookup("t", spelling(rng, keys), [0, 4])
    trace = open_trace(tmp_path / "trace.parquet")
    assert sum(len(batch.indices) for batch in trace.batches(8)) == 200
    assert ts.replay(trace, policies=["frequency"], dram="20%").results


@pytest.mark.slow
def test_an_attached_process_reads_by_key_and_cannot_change_them():
    script = f"""
        import sys, pytest, tierstore as ts
        with ts.Store.attach(sys.argv[1]) as store:
            print(store.gather("t", [{BIG}, 0])[:, 0].tolist())
            with pytest.raises(ts.TierStoreError, match="owner"):
                store.delete("t", [1])
    """
    name = new_name()
    with keyed_store(store_options={"share": name}) as store:
        store.delete("t", [0])
        store.upsert("t", [BIG], ones(1))
        assert run_python(script, name) == "[1.0, 0.0]"
        assert store.stats().skipped_ids == 1


def test_the_index_takes_at_most_20_bytes_a_key_and_is_reported():
    count = 200_000
    with (
        make_store({"t": ts.Table(ones(count), keys=random_keys(count))}) as keyed,
        make_store({"t": ts.Table(ones(count), page_rows=1)}) as numbered,
    ):
        assert 12 <= (keyed.stats().metadata_bytes - numbered.stats().metadata_bytes) / count <= 20

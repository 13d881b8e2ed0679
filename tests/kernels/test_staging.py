"""Pooling rows that a stager brings into memory, with a stager written in Python."""

import contextlib
import ctypes

import numpy as np
import pytest

import tierstore as ts
from tests.faults import read_rows_at
from tests.reference import MODES
from tests.stores import assert_same_bits, make_store, random_batch, random_table
from tierstore._base.raw import address_of
from tierstore._kernels.staging import STAGED_IDS
from tierstore._store.requests import batch_request

ROWS, FAR = 300, 1 << 60
SHAPES = [("fp32", 300), ("int8", 21), ("fp32", 16)]
WIDEST_BYTES = 1200


class Stager:
    """Copies at most `most` rows a turn into a buffer of its holder's, over the last turn's."""

    def __init__(self, most):
        self.most, self.buffers, self.staged_rows, self.failure = most, {}, 0, None
        self.function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(self.stage)

    def stage(self, _, held, window, count):
        if not count:
            self.buffers.pop(held, None)
            return 0
        buffer = self.buffers.setdefault(held, np.empty((self.most, WIDEST_BYTES), np.uint8))
        buffer[:] = 255
        addresses = np.ctypeslib.as_array((ctypes.c_int64 * count).from_address(window))
        far = np.flatnonzero(addresses < 0)
        for place, at in zip(buffer, far, strict=False):
            ctypes.memmove(place.ctypes.data, int(addresses[at]) + FAR, WIDEST_BYTES)
            addresses[at] = place.ctypes.data
            self.staged_rows += 1
        return self.failure or (int(far[self.most]) if len(far) > self.most else count)


def tables(modes):
    rng, made = np.random.default_rng(0), {}
    for index, ((dtype, dim), mode) in enumerate(zip(SHAPES, modes, strict=True)):
        # With rows to spare after the last, for the stager to copy too much from.
        packed = random_table(rng, 2 * ROWS, dim, dtype)[0]._read_rows(0, 2 * ROWS)[:ROWS]
        options = {"dim": dim, "dtype": dtype, "mode": mode, "padding_idx": 5}
        made[f"t{index}"] = ts.Table.from_packed(packed, layout="torch", **options)
    return made


@contextlib.contextmanager
def staged_store(made, stager, **options):
    with make_store(made, **options) as store:
        lookups = store._reader.lookups
        sources = [address_of(table._source.parts[0]) - FAR for table in made.values()]
        read_rows_at(store, sources)
        address = ctypes.cast(stager.function, ctypes.c_void_p).value
        lookups.use_stager(address, 0, lambda status: OSError(-status, "staging failed"))
        yield store
    assert not stager.buffers


@pytest.mark.slow
@pytest.mark.parametrize("modes", [MODES, MODES[::-1], MODES[1:] + MODES[:1], ["sum"] * 3])
@pytest.mark.parametrize(
    ("most", "threads", "threading"), [(1, 1, "auto"), (7, 2, "batch"), (1000, 2, "table")]
)
def test_bags_that_are_staged_in_pieces_keep_their_bits(modes, most, threads, threading):
    rng, made, stager = np.random.default_rng(1), tables(modes), Stager(most)
    indices, offsets = random_batch(rng, [ROWS + 20] * 3, 20, longest=12)
    indices[rng.random(len(indices)) < 0.2] = 5
    weights = rng.random(len(indices), np.float32) if "max" not in modes else None
    options = {"out_of_range": "skip", "threads": threads, "threading": threading}
    with make_store(made, **options) as plain, staged_store(made, stager, **options) as store:
        assert_same_bits(
            store.lookup_batch(indices, offsets, per_sample_weights=weights),
            plain.lookup_batch(indices, offsets, per_sample_weights=weights),
        )
        ours, theirs = store.stats(), plain.stats()
        assert (ours.lookups, ours.skipped_ids) == (theirs.lookups, theirs.skipped_ids)
        assert stager.staged_rows > 0


@pytest.mark.slow
def test_a_bag_may_be_longer_than_a_window():
    made, stager = tables(MODES), Stager(100)
    batch = random_batch(np.random.default_rng(2), [ROWS] * 3, 2, longest=STAGED_IDS * 3 // 2)
    assert np.diff(batch[1]).max() > STAGED_IDS
    with make_store(made) as plain, staged_store(made, stager, threads=1) as store:
        assert_same_bits(store.lookup_batch(*batch), plain.lookup_batch(*batch))


def test_faults_are_named_and_what_was_held_is_freed():
    stager = Stager(2)
    with staged_store(tables(MODES), stager) as store:
        with pytest.raises(IndexError, match="position 4"):
            store.lookup("t0", [1, 2, 3, 4, ROWS], [0])
        for offsets in ([0, 4, 1], [0, 9, 2]):
            with pytest.raises(ValueError, match="offsets"):
                store.lookup("t0", [0, 1, 2, 3, 4], offsets)
        stager.failure = -5
        with pytest.raises(OSError, match=r"5\] staging failed"):
            store.gather("t0", [1])
        assert store.stats().lookups == 0


def test_staging_alone_passes_over_bad_ids_and_counts_nothing():
    stager = Stager(2)
    with staged_store(tables(MODES), stager) as store:
        request = batch_request([1, 2, -1, 3, 5, ROWS, 4, 6], [0, 4, 4, 8], None, 3)
        store._reader.lookups.stage(store._reader.lookups.features.for_batch(None), request)
        assert (stager.staged_rows, store.stats().lookups) == (5, 0)

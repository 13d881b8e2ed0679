"""Small stores, random bags and a scripted policy, for the tests of the store and the kernel."""

import contextlib
import uuid
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

import tierstore as ts
from tests.processes import run_python, start_python  # noqa: F401
from tests.reference import random_rows
from tierstore.policies import Moves

# Each has a loop of its own to compile. They lie around the sizes of a vector and of a block.
DIMS = (1, 2, 3, 5, 8, 13, 16, 21, 33, 64, 65, 96, 97, 128, 161, 300, 1025)
dims = st.sampled_from(DIMS)
rngs = st.integers(0, 2**32).map(np.random.default_rng)
# Long bags and runs of empty ones both carry the prefetcher's look-ahead over bag boundaries.
bag_lengths = st.lists(st.one_of(st.integers(0, 3), st.integers(0, 90)), max_size=10)


def two_tiers(dram="30%"):
    return [ts.Tier("dram", dram), ts.Tier("slow", emulated=True)]


def make_store(tables, tiers=None, policy="static", **options):
    """Return a store on two tiers whose pages move only when a test says so."""
    return ts.Store(tables, tiers or two_tiers(), policy, **{"interval_seconds": None} | options)


def new_name():
    """Return a name to share a store under, which no other test has."""
    return f"test-{uuid.uuid4().hex}"


def files_of(name):
    """Return what a shared store has left in shared memory."""
    return sorted(Path("/dev/shm").glob(f"*{name}*"))


@contextlib.contextmanager
def unused_name():
    """Yield a name for a store, and remove whatever a killed owner left under it."""
    try:
        yield (name := new_name())
    finally:
        for path in files_of(name):
            path.unlink(missing_ok=True)


def random_table(rng, rows, dim, dtype, **options):
    """Return a table of random rows, and the values that it holds."""
    packed, values = random_rows(rng, rows, dim, dtype)
    return ts.Table.from_packed(packed, dim=dim, dtype=dtype, layout="torch", **options), values


def random_bags(rng, rows, lengths, id_type=np.int64, offset_type=np.int64):
    """Return ids, and the start of each bag."""
    starts = np.cumsum([0, *lengths])
    return rng.integers(rows, size=starts[-1]).astype(id_type), starts[:-1].astype(offset_type)


def random_batch(rng, rows_of_features, samples, longest=6):
    """Return ids and offsets as `lookup_batch` takes them."""
    lengths = rng.integers(longest + 1, size=(len(rows_of_features), samples))
    ids = [rng.integers(r, size=n.sum()) for r, n in zip(rows_of_features, lengths, strict=True)]
    return np.concatenate(ids), np.concatenate([[0], lengths.cumsum()])


def feature_bags(indices, offsets, feature, samples):
    """Return one feature's ids and bag starts, and where its ids lie in the batch."""
    bounds = offsets[feature * samples : (feature + 1) * samples + 1]
    span = slice(bounds[0], bounds[-1])
    return indices[span], bounds[:-1] - bounds[0], span


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype == np.float32
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


class Scripted:
    """Fills the tiers in order, and then makes the moves that a test puts in `answer`."""

    def __init__(self):
        self.answer, self.epochs = Moves(), []

    def start(self, layout):
        self.layout = layout
        self.page_bytes = np.repeat(layout.page_bytes, np.diff(layout.page_offsets))
        self.first_placement = self.pack(range(layout.page_count))
        return self.first_placement.copy()

    def step(self, epoch):
        self.epochs.append(epoch)
        answer, self.answer = self.answer, Moves()
        return answer

    def pack(self, order):
        """Give each page in turn the first tier with room. Returns None if one finds none."""
        free, placement = self.layout.capacity_bytes.copy(), np.zeros(len(order), np.uint8)
        for page in order:
            if not len(roomy := np.flatnonzero(free >= self.page_bytes[page])):
                return None
            placement[page] = roomy[0]
            free[roomy[0]] -= self.page_bytes[page]
        return placement

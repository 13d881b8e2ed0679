"""What the policy sees of heavy traffic under the default sample rate."""

import numpy as np
import pytest

import tierstore as ts
from tests import faults
from tests.stores import Scripted, make_store

ROWS = 64


def last_epoch(bag_sizes, samples, calls):
    """Return the second of two like epochs, in which an id's page is its place in its bag."""
    policy, table = Scripted(), ts.Table(np.ones((2 * ROWS, 1), np.float32), page_rows=2)
    odd = np.arange(samples)[:, None] % 2  # so that no bag repeats the one before
    indices = np.concatenate([2 * np.arange(size) + odd for size in bag_sizes], axis=None)
    offsets = np.cumsum([0, *np.repeat(bag_sizes, samples)])
    with make_store({f"t{i}": table for i in range(len(bag_sizes))}, policy=policy) as store:
        for _ in range(2):
            for _ in range(calls):
                store.lookup_batch(indices, offsets)
            store.rebalance()
    return policy.epochs[-1]


@pytest.mark.parametrize(("samples", "calls"), [(1, 20_000), (4001, 5)])
def test_every_position_of_every_feature_is_as_likely_to_be_sampled(samples, calls):
    bag_sizes = [1, 64, 3, 17, 32]
    epoch = last_epoch(bag_sizes, samples, calls)
    assert epoch.sample_rate < 0.2
    read = [ROWS * table + at for table, size in enumerate(bag_sizes) for at in range(size)]
    np.testing.assert_array_equal(np.sort(epoch.pages), read)
    np.testing.assert_allclose(epoch.counts / epoch.sample_rate, samples * calls, rtol=0.3)
    assert epoch.counts.sum() / epoch.sample_rate == pytest.approx(epoch.lookups, rel=0.04)


@pytest.mark.parametrize("calls", [2, 20, 32])
def test_steady_heavy_traffic_from_one_thread_gives_a_full_sample(calls):
    epoch = last_epoch([64], 4096, calls)
    assert epoch.counts.sum() == pytest.approx(faults.most_sampled_ids(), rel=0.02)
    assert epoch.counts.sum() / epoch.sample_rate == pytest.approx(epoch.lookups, rel=0.02)

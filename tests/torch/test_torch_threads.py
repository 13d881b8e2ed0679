"""Lookups on torch's own threads."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tierstore as ts
from tests.support import need

torch = need("torch")
tier = need("tierstore.torch").tier
ROWS = torch.randn(5000, 64)
pytestmark = pytest.mark.slow
IDS = torch.randint(5000, (300, 100))  # large enough to be cut up
OFFSETS = torch.arange(300) * 100


@pytest.fixture(autouse=True)
def restored_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def tiered(**options):
    bag = torch.nn.EmbeddingBag.from_pretrained(ROWS, mode="sum")
    return bag, tier(bag, **options)


@pytest.mark.parametrize("threading_", ["auto", "batch", "table"])
@pytest.mark.parametrize("threads", [2, 5])
def test_any_team_gives_the_same_bits_and_the_store_starts_no_worker(threads, threading_):
    expected = tiered(threads=1)[0](IDS)
    torch.set_num_threads(threads)
    before = set(threading.enumerate())
    bag, store = tiered(threading=threading_, interval_seconds=None)
    for samples in (300, 7, 3, 1):
        assert torch.equal(bag(IDS[:samples]), expected[:samples])
        assert torch.equal(bag(IDS[:samples].ravel(), OFFSETS[:samples]), expected[:samples])
    assert not [t for t in set(threading.enumerate()) - before if "worker" in t.name]
    with pytest.raises(IndexError):
        bag(torch.cat([IDS, IDS[:1] + 5000]))
    with pytest.raises(IndexError):
        bag(torch.cat([IDS.ravel(), IDS[0] + 5000]), OFFSETS)
    store.close()
    with pytest.raises(ts.TierStoreError, match="closed"):
        bag(IDS)


def test_a_store_that_is_given_threads_uses_its_own():
    before = set(threading.enumerate())
    bag, _ = tiered(threads=2, interval_seconds=None)
    bag(IDS)
    assert set(threading.enumerate()) - before


def test_request_threads_share_a_model_while_pages_move():
    torch.set_num_threads(2)
    tiers = [ts.Tier("dram", "10%"), ts.Tier("cxl", emulated=True)]
    bag, store = tiered(tiers=tiers, policy="lru", interval_seconds=None)
    requests = [(IDS + shift) % 1000 + shift * 200 for shift in range(20)]
    expected, first = [bag(ids) for ids in requests], store.placement("weight")
    store.rebalance()
    with ThreadPoolExecutor(3) as pool:
        for found, pooled, ids in zip(pool.map(bag, requests), expected, requests, strict=True):
            bag(ids)  # so that this epoch has pages to move, though the threads may have ended
            store.rebalance()
            assert torch.equal(found, pooled)
    assert (store.placement("weight") != first).any()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_the_parents_team():
    torch.set_num_threads(2)
    bag, _ = tiered()
    expected = bag(IDS).numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(bag(IDS.ravel(), OFFSETS).numpy(), expected)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0

"""Tiered models in a server: on a shared store, exported, on flash, and during a rollout."""

import copy
import gc
import itertools
import pickle
import secrets
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import tierstore as ts
from tests import faults
from tests.processes import run_python
from tests.support import need

torch = need("torch")
tier = need("tierstore.torch").tier
Model = need("tests.torch.models").Model
nn, same = torch.nn, torch.testing.assert_close
IDS = torch.tensor([[3, 1, 4], [1, 5, 9]])
pytestmark = pytest.mark.slow


@pytest.fixture
def shared():
    """A model as it was, the same one on a shared store, and that store's name."""
    model, name = Model(), f"test-{secrets.token_hex(4)}"
    original = copy.deepcopy(model)
    with tier(model, share=name):
        yield original, model, name


def test_a_worker_binds_to_an_attached_store_and_cannot_load_rows(shared):
    original, _, name = shared
    worker = Model("meta")
    with tier(worker, store=ts.Store.attach(name), checkpoint=original.state_dict()):
        same(worker(IDS), original(IDS))
        same(worker.state_dict(), original.state_dict())
        with pytest.raises(RuntimeError, match="attached"):
            worker.load_state_dict(Model().state_dict())
        same(worker(IDS), original(IDS))


def test_a_model_on_a_shared_store_pickles_without_its_rows(shared):
    original, model, _ = shared
    pickled = pickle.dumps(model.bag)
    assert original.bag.weight[0].detach().numpy().tobytes() not in pickled
    same(pickle.loads(pickled).double()(IDS), original.bag.double()(IDS))
    same(pickle.loads(pickle.dumps(model.rows))(IDS), original.rows(IDS))


RUN = """
import sys, torch, tierstore.torch
for path in sys.argv[1:]:
    torch.save(torch.export.load(path).module()(torch.tensor([[3, 1, 4]] * 5)), path + ".out")
"""


def test_another_process_runs_an_exported_program_by_attaching(shared, tmp_path):
    original, model, _ = shared
    paths = [tmp_path / "loose.pt2", tmp_path / "strict.pt2"]
    for path, strict in zip(paths, (False, True), strict=True):
        batch = ({0: torch.export.Dim("batch")},)
        program = torch.export.export(model, (IDS,), dynamic_shapes=batch, strict=strict)
        torch.export.save(program, path)
        assert original.bag.weight[0].detach().numpy().tobytes() not in path.read_bytes()
    run_python(RUN, *paths)
    for path in paths:
        same(torch.load(f"{path}.out"), original(IDS[:1].expand(5, 3)))


def test_in_a_rollout_each_response_comes_from_one_model():
    versions = [Model() for _ in range(4)]
    expected, stores, done = [version(IDS) for version in versions], [], threading.Event()

    def load(version):
        model = Model("meta")
        stores.append(weakref.ref(tier(model, checkpoint=version.state_dict())))
        return model

    def serve():
        seen = set()
        while not done.is_set():
            scores = current(IDS)
            (number,) = (n for n, found in enumerate(expected) if torch.allclose(scores, found))
            seen.add(number)
            served[number].set()
        return seen

    current, served = load(versions[0]), [threading.Event() for _ in versions]
    with ThreadPoolExecutor(2) as pool:
        workers = [pool.submit(serve) for _ in range(2)]
        for number, version in enumerate(versions):
            current = load(version)
            served[number].wait(30)
        done.set()
    assert set(itertools.chain(*(worker.result() for worker in workers))) == {0, 1, 2, 3}
    gc.collect()
    assert [store() is None for store in stores] == [True] * 4 + [False]


@pytest.mark.parametrize("place", ["safetensors", "pt", "own file"])
def test_a_model_serves_from_flash_and_a_prefetch_spares_its_reads(place, tmp_path):
    original, model, path = Model(), Model("meta"), tmp_path / "model"
    save = need("safetensors.torch").save_file if place == "safetensors" else torch.save
    save(original.state_dict(), path)
    where = {"path": tmp_path} if place == "own file" else {"in_place": True, "direct": True}
    tiers = [ts.Tier("dram", 0), ts.Tier("flash", **where)]
    with tier(model, checkpoint=path, tiers=tiers, interval_seconds=None) as store:
        model.rows.weight.prefetch(IDS)
        faults.finish_prefetches(store)
        reads = store.stats().tiers["flash"].reads
        same(model.rows(IDS), original.rows(IDS))
        assert store.stats().tiers["flash"].reads == reads > 0
        same(model(IDS), original(IDS))

"""Workers that follow a shared model from version to version."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tierstore as ts
from tests.processes import run_python, wait_until
from tests.stores import files_of, make_store
from tests.support import need

torch = need("torch")
nn = torch.nn
from tests.torch.saved_models import IDS, Model, Odd, Version, ones, own  # noqa: E402
from tierstore.torch import attach  # noqa: E402


def test_a_call_keeps_its_version_through_a_rollout_which_then_frees_it(versions, name):
    first, second = versions
    with own(first, name) as owner, attach(Model, name) as served:
        assert served.version == owner.stats().version == first.label

        def roll_out():
            owner.reload(second.path)
            wait_until(lambda: served.version == second.label)
            assert torch.equal(served(IDS), second.scores)
            assert owner.stats().outdated_processes == 1

        scores = served(IDS, between=roll_out)
        assert torch.equal(scores, first.scores) and not scores.requires_grad
        wait_until(lambda: owner.stats().outdated_processes == 0)
        assert owner.stats().lookups == 2 * (IDS.numel() + len(IDS))
    with pytest.raises(ts.TierStoreError, match="closed"):
        served(IDS)


def test_no_call_waits_for_a_load(versions, name):
    first, second = versions
    is_building, may_build = threading.Event(), threading.Event()

    def build():
        is_building.set()
        may_build.wait(60)
        return Model()

    may_build.set()
    with own(first, name) as owner, attach(build, name) as served:
        may_build.clear(), is_building.clear()
        owner.reload(second.path)
        assert is_building.wait(120)
        assert torch.equal(served(IDS), first.scores)
        may_build.set()
        wait_until(lambda: torch.equal(served(IDS), second.scores))


def test_every_thread_gets_whole_versions(versions, name):
    is_done = threading.Event()

    def call():
        seen = set()
        while not is_done.wait(0.001):
            scores = served(IDS)
            (match,) = (v.label for v in versions if torch.equal(scores, v.scores))
            seen.add(match)
        return seen

    with own(versions[0], name) as owner, attach(Model, name) as served:
        with ThreadPoolExecutor(4) as pool:
            callers = [pool.submit(call) for _ in range(4)]
            try:
                for turn in range(1, 7):
                    owner.reload((version := versions[turn % 2]).path)
                    wait_until(lambda: served.version == version.label)
            finally:
                is_done.set()
        assert set.union(*(each.result() for each in callers)) == {v.label for v in versions}


MISFITS = {
    "rows": lambda path: Version(path, Model(rows=200)).path,
    "width": lambda path: Version(path, Model(dim=8)).path,
    "dense": lambda path: Version(path, Model(hidden=4)).path,
    "another model": lambda path: Version(path, Odd()).path,
    "tables alone": lambda _: dict.fromkeys("ab", np.ones((100, 16), np.float32)),
}


@pytest.mark.parametrize("misfit", MISFITS.values(), ids=MISFITS)
def test_a_save_that_does_not_fit_is_never_served(versions, name, misfit, tmp_path, caplog):
    first, second = versions
    with own(first, name) as owner, attach(Model, name) as served:
        owner.reload(misfit(tmp_path / "misfit"))
        wait_until(lambda: served.errors)
        assert torch.equal(served(IDS), first.scores) and served.version == first.label
        assert "is not served" in caplog.text and owner.stats().outdated_processes == 1
        with pytest.raises(ts.TierStoreError):
            attach(Model, name)
        owner.reload(second.path)
        wait_until(lambda: served.version == second.label)
        assert torch.equal(served(IDS), second.scores) and served.errors == 1


def test_a_served_model_sees_updates_outlives_its_owner_and_follows_the_next(versions, name):
    first, second = versions
    with own(first, name) as owner, attach(Model, name) as served:
        owner.update("b", [1], np.zeros((1, 16)))
        updated = served(IDS)
        assert updated[0] != first.scores[0] and updated[1] == first.scores[1]
        owner.close()
        assert torch.equal(served(IDS), updated)
        with ts.Store.open(second.path, share=name, discard_changes=True):
            wait_until(lambda: served.version == second.label)
            assert torch.equal(served(IDS), second.scores)


def test_a_served_model_keeps_unsaved_updates_that_a_removed_name_hid(versions, name):
    first, second = versions
    with own(first, name) as owner, attach(Model, name) as served:
        owner.update("b", [1], np.zeros((1, 16)))
        updated = served(IDS)
        owner.close()
        for path in files_of(name):
            path.unlink()
        with own(second, name):
            wait_until(lambda: served.errors)
            assert torch.equal(served(IDS), updated)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_reach_the_build(versions, name, mode):
    with own(versions[0], name), mode(), attach(Model, name) as served:
        assert torch.equal(served(IDS), versions[0].scores)


def test_a_worker_allocates_no_table_and_shares_the_dense_layers(versions, name):
    def build():
        model = Model().to("cpu").cpu()
        model.a.weight.data = torch.tensor(ones())  # as facebookresearch/dlrm does
        assert model.a.weight.is_meta and model.b.weight.is_meta
        return model

    with own(versions[0], name), attach(build, name) as served, served.pinned() as (model, _):
        address = model.top[0].weight.data_ptr()
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            assert "/dev/shm/" in line or not start <= address < end
        model.top[0].weight.zero_()  # reaches no other worker
        with attach(build, name) as other:
            assert torch.equal(other(IDS), versions[0].scores)


def headed():
    """Its head has the shape of its table, and so is not allocated either."""
    return nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 100))


def headed_on(device):
    with torch.device(device):
        return headed()


@pytest.mark.parametrize(
    "build",
    [
        lambda device: headed().to(torch.bfloat16),
        lambda device: headed().half(),
        lambda device: headed().to(device),
        lambda device: headed().to(device).double(),
        lambda device: copy.deepcopy(headed_on(device)),
    ],
)
def test_a_worker_has_the_dtype_and_device_that_it_is_built_with(
    build, other_device, name, tmp_path
):
    version, stock = Version(tmp_path / "save", headed()), build(other_device)
    stock.load_state_dict(version.state)
    ids = IDS.to(stock[1].bias.device)
    with own(version, name), attach(lambda: build(other_device), name) as served:
        with served.pinned() as (model, _):
            for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
                assert (ours.dtype, ours.device) == (theirs.dtype, theirs.device)
        torch.testing.assert_close(served(ids).cpu(), stock(ids).cpu())


def test_attach_names_what_is_wrong(name, versions):
    with pytest.raises(ts.TierStoreError, match="no store is shared"):
        attach(Model, name)
    with own(versions[0], name) as owner:
        for build in (Model(), "Model", lambda: None):
            with pytest.raises(TypeError, match="build must"):
                attach(build, name)
        assert owner.stats().processes == 1


def test_a_whole_model_is_never_streamed(versions, name):
    tables = dict.fromkeys("ab", np.ones((100, 16), np.float32))
    with own(versions[0], name) as whole, make_store(tables) as plain:
        for store, source in ((whole, tables), (plain, versions[1].path)):
            with pytest.raises(ts.TierStoreError, match="swapped at once"):
                store.reload(source, atomic=False)


@pytest.mark.slow
def test_a_forked_worker_follows_without_being_called_and_can_use_threads(name, tmp_path):
    code = """
        import os, sys, warnings, torch, tierstore as ts
        from tests.processes import wait_until
        from tierstore.torch import attach
        from torch import nn
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        name, first, second, label = sys.argv[1:]
        torch.set_num_threads(2)
        build = lambda: nn.Sequential(nn.EmbeddingBag(100, 512), nn.Linear(512, 512))
        owner, served = ts.Store.open(first, share=name), attach(build, name)
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            os.read(reading, 1)
            print(served.version == label, served(torch.ones(512, 3, dtype=int)).shape[0])
            sys.exit()
        owner.reload(second)
        wait_until(lambda: owner.stats().processes == 3 and not owner.stats().outdated_processes)
        os.write(writing, b"x")
        assert os.waitpid(child, 0)[1] == 0
    """
    first, second = (
        Version(tmp_path / each, nn.Sequential(nn.EmbeddingBag(100, 512), nn.Linear(512, 512)))
        for each in "12"
    )
    assert run_python(code, name, first.path, second.path, second.label) == "True 512"

"""A whole model in one save, and workers that follow it from version to version."""

import copy
import gc
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tierstore as ts
from tests.processes import run_python, wait_until
from tests.stores import files_of, make_store, two_tiers, unused_name
from tests.support import need

torch = need("torch")
nn = torch.nn
from tierstore.torch import attach, save, store_of, tier  # noqa: E402

IDS = torch.tensor([[1, 2, 3], [50, 99, 7]])


class Model(nn.Module):
    def __init__(self, rows=100, dim=16, hidden=8):
        super().__init__()
        self.a, self.b = nn.EmbeddingBag(rows, dim, mode="sum"), nn.Embedding(rows, dim)
        self.top = nn.Sequential(
            nn.Linear(2 * dim, hidden), nn.BatchNorm1d(hidden), nn.Dropout(), nn.Linear(hidden, 1)
        )
        self.top[1].running_mean.normal_()
        self.register_buffer("shift", torch.arange(1.0, 2.0), persistent=False)
        self.scale = torch.full((1,), 3.0)

    def forward(self, ids, between=lambda: None):
        first = self.a(ids)
        between()
        return self.scale * self.top(torch.cat([first, self.b(ids[:, 0])], 1)) + self.shift


@pytest.fixture
def name():
    with unused_name() as chosen:
        yield chosen
        gc.collect()
        assert files_of(chosen) == []


class Version:
    """A save of a new model, and what that model answered before it was tiered."""

    def __init__(self, path, model=None, **options):
        self.path, self.model = path, (model or Model()).eval().requires_grad_(False)
        self.scores, self.state = self.model(IDS), copy.deepcopy(self.model.state_dict())
        with tier(self.model, **options):
            self.label = save(self.model, path)


@pytest.fixture
def versions(tmp_path):
    return Version(tmp_path / "1"), Version(tmp_path / "2")


def own(version, name):
    return ts.Store.open(version.path, two_tiers(), share=name)


# Saving


def test_a_save_holds_the_whole_model_and_opens_as_any_other(versions, tmp_path):
    first, second = versions
    assert first.label != second.label
    with tier(model := Model().eval(), checkpoint=first.path) as store:
        assert torch.equal(model(IDS), first.scores)
        assert store.stats().version == first.label
    with ts.Store.open(first.path) as store:
        assert np.array_equal(store.gather("b", np.arange(100)), first.state["b.weight"])
        store.save(tmp_path / "again")
    with tier(model := Model().eval(), checkpoint=tmp_path / "again", dtype="fp16"):
        torch.testing.assert_close(model(IDS), first.scores, atol=0.05, rtol=0)


def test_a_save_keeps_the_heat(tmp_path):
    model = Model(rows=10_000).eval()
    with tier(model, tiers=two_tiers("5%"), policy="frequency", interval_seconds=None) as store:
        model(torch.full((50, 3), 9000))
        store.rebalance()
        save(model, tmp_path / "save")
    with ts.Store.open(tmp_path / "save", two_tiers("5%")) as store:
        assert store.placement("a")[9000] == 0


def test_saving_holds_no_table_in_memory(tmp_path):
    model = nn.Sequential(nn.Embedding(500_000, 32), nn.Linear(32, 1)).eval()
    with tier(model):
        save(model, tmp_path / "compiles")
        tracemalloc.start()
        save(model, tmp_path / "save")
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < 16 << 20


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.small = nn.Embedding(100, 4), nn.Embedding(100, 2)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("narrow", torch.randn(3, 2).to(torch.bfloat16).T)
        self.register_buffer("flags", torch.rand(5) > 0.5)
        self.register_buffer("nothing", torch.zeros(0, 3))
        self.notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state

    def forward(self, ids):
        return self.second(self.first(self.table(ids))) + self.small(ids)[..., :1]


def test_ties_odd_tensors_extra_state_and_excluded_tables_come_back(tmp_path, name):
    model = Odd()
    model.notes = {"path": "/no/file", 7: (1.5, None, [True]), "t": torch.ones(2), "d": torch.int8}
    version = Version(tmp_path / "save", model, exclude="small")
    with own(version, name), attach(Odd, name) as served, served.pinned() as (attached, _):
        tier(loaded := Odd().eval(), checkpoint=version.path)
        for each in (loaded, attached):
            assert list(store_of(each).tables) == ["table"]
            assert each.second.weight is each.first.weight
            assert str(each.notes) == str(model.notes)
            for key in ("narrow", "flags", "nothing"):
                assert torch.equal(each.get_buffer(key), version.state[key])
            assert torch.equal(each(IDS), version.scores)


@pytest.mark.filterwarnings("ignore")
def test_quantised_dense_layers_come_back(tmp_path, name):
    def build():
        model = nn.Sequential(nn.EmbeddingBag(100, 16), nn.Linear(16, 2))
        return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)

    version = Version(tmp_path / "save", build())
    with own(version, name), attach(build, name) as served:
        assert torch.equal(served(IDS), version.scores)


def test_state_that_would_need_a_pickle_is_refused(tmp_path):
    model = Odd().eval()
    model.notes = {"when": Path()}
    with tier(model), pytest.raises(ts.TierStoreError, match="'_extra_state' holds a PosixPath"):
        save(model, tmp_path / "save")
    assert not (tmp_path / "save").exists()


def test_damaged_dense_layers_are_refused(versions):
    content = bytearray(versions[0].path.read_bytes())
    content[content.index(versions[0].state["top.0.bias"].numpy().tobytes())] ^= 1
    versions[0].path.write_bytes(content)
    with pytest.raises(ts.TierStoreError, match=r"other state .* checksum"):
        ts.Store.open(versions[0].path)


def test_a_save_of_version_3_opens():
    def build():
        return nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 1))

    path = Path(__file__).parent / "files" / "version-3-model.tierstore"
    with tier(model := build().eval(), checkpoint=path) as store:
        assert model(torch.arange(4))[:, 0].tolist() == [102, 108, 114, 120]
        assert store.stats().version == "18d348e7d3ac9dde"


# Following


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


# A plain tiered model


def ones(dim=16, rows=100):
    return np.ones((rows, dim), np.float32)


OTHER_TABLES = {
    "columns": lambda: {"a": ones(8), "b": ones(24)},
    "keyed": lambda: {"a": ts.Table(ones(), keys=np.arange(100) + 5000), "b": ones()},
}


@pytest.mark.parametrize("how", OTHER_TABLES)
@pytest.mark.parametrize("where", ["owner", "worker", "copy", "pickle", "compiled"])
def test_a_reload_of_other_shapes_makes_the_call_raise_until_it_is_undone(name, how, where):
    model = Model().eval().requires_grad_(False)
    with tier(model, share=name) as owner, ts.Store.attach(name) as worker:
        if where == "worker":
            tier(model := Model().eval(), store=worker)
        model = {
            "copy": copy.deepcopy,
            "pickle": lambda model: pickle.loads(pickle.dumps(model)),
            "compiled": lambda model: torch.compile(model, backend="eager"),
        }.get(where, lambda model: model)(model)
        owner.reload({"a": ones(), "b": ones()})
        scores = model(IDS)
        owner.reload(OTHER_TABLES[how]())
        for _ in range(2):
            with pytest.raises(ts.TierStoreError, match=f"table 'a' .*{how}"):
                model(IDS)
        assert worker.gather("b", [1]).all()
        owner.reload({"a": ones(rows=200), "b": ones()})
        assert torch.equal(model(IDS), scores)


def test_a_reload_that_brings_other_dense_layers_makes_the_call_raise(versions, tmp_path):
    first, second = versions
    with tier(model := Model().eval(), checkpoint=first.path) as store:
        store.reload(second.path)
        for each in (model, copy.deepcopy(model)):
            with pytest.raises(ts.TierStoreError, match=r"'top\.0\.weight'.*torch\.attach"):
                each(IDS)
        with pytest.raises(ts.TierStoreError, match="dense layers"):
            tier(Model().eval(), store=store)
        with pytest.raises(ts.TierStoreError, match="dense layers"):
            save(model, tmp_path / "mixed")
        model.top.load_state_dict({k[4:]: v for k, v in second.state.items() if "top." in k})
        assert torch.equal(model(IDS), second.scores)

        retrained = Model()
        retrained.top.load_state_dict(model.top.state_dict())
        store.reload((third := Version(tmp_path / "3", retrained)).path)
        assert torch.equal(model(IDS), third.scores)


def test_a_reload_that_brings_other_extra_state_makes_the_call_raise(tmp_path):
    model, other = Odd(), Odd()
    model.notes = {"temperature": 1.0, "shape": (1, 2)}
    other.load_state_dict(model.state_dict() | {"_extra_state": model.notes | {"temperature": 2.0}})
    first, second = Version(tmp_path / "1", model), Version(tmp_path / "2", other)
    with tier(model := Odd().eval(), checkpoint=first.path) as store:
        store.save(tmp_path / "unchanged")
        store.reload(second.path)
        with pytest.raises(ts.TierStoreError, match="'_extra_state' differs"):
            model(IDS)


def test_a_store_never_saves_dense_layers_that_its_model_has_left(versions, tmp_path):
    first, second = versions
    with tier(model := Model().eval(), checkpoint=first.path) as store:
        model.load_state_dict(second.state)
        with pytest.raises(ts.TierStoreError, match=r"tierstore\.torch\.save"):
            store.save(tmp_path / "save")
        save(model, tmp_path / "save")
    with tier(model := Model().eval(), checkpoint=tmp_path / "save"):
        assert torch.equal(model(IDS), second.scores)


def test_an_owners_load_never_gives_workers_rows_without_their_dense_layers(versions, name):
    first, second = versions
    model = Model().eval()
    with tier(model, checkpoint=first.path, share=name), attach(Model, name) as served:
        with pytest.raises(ts.TierStoreError, match="roll that file out"):
            model.load_state_dict(second.state)
        assert torch.equal(served(IDS), first.scores) and torch.equal(model(IDS), first.scores)
        model.load_state_dict(first.state | {"b.weight": second.state["b.weight"]})
        assert torch.equal(served(IDS), model(IDS)) and not torch.equal(model(IDS), first.scores)


@pytest.mark.slow
def test_an_exported_program_that_starts_after_a_rollout_raises(tmp_path, name):
    def build():
        return nn.Sequential(nn.Embedding(100, 4), nn.Linear(4, 1)).eval().requires_grad_(False)

    code = """
        import sys, pytest, torch, tierstore.torch
        with pytest.raises(tierstore.TierStoreError, match="dense layers"):
            torch.export.load(sys.argv[1]).module()(torch.ones(2, 3, dtype=int))
        print(torch.export.load(sys.argv[2]).module()(torch.tensor([[1, 2, 3], [50, 99, 7]])).sum())
    """
    first, second = (Version(tmp_path / each, build()) for each in "12")
    with own(first, name) as owner:
        for version in (first, second):
            owner.reload(version.path)
            tier(model := build(), checkpoint=version.path, store=owner)
            torch.export.save(torch.export.export(model, (IDS,)), f"{version.path}.pt2")
        assert run_python(code, f"{first.path}.pt2", f"{second.path}.pt2") == str(
            second.scores.sum()
        )


def test_a_whole_models_save_goes_only_with_a_store_of_its_version(versions):
    first, second = versions
    with ts.Store.open(first.path) as store:
        tier(model := Model().eval(), checkpoint=first.path, store=store)
        assert torch.equal(model(IDS), first.scores)
        with pytest.raises(ts.TierStoreError, match="another version"):
            tier(Model().eval(), checkpoint=second.path, store=store)


@pytest.mark.parametrize(("rows", "changed"), [(20_000, [12_345]), (300_000, slice(0, None, 500))])
def test_a_version_that_changes_few_rows_is_noticed(rows, changed):
    ours = {"weight": torch.rand(rows, 16)}
    (theirs := copy.deepcopy(ours))["weight"][changed] += 1
    with tier(nn.Embedding(rows, 16, device="meta"), checkpoint=ours) as store:
        with pytest.raises(ts.TierStoreError, match="another version"):
            tier(nn.Embedding(rows, 16, device="meta"), checkpoint=theirs, store=store)
        store.update(*store.tables, np.zeros(rows, int), ones(rows=rows))  # one row, many times
        tier(nn.Embedding(rows, 16, device="meta"), checkpoint=ours, store=store)
        with pytest.raises(ts.TierStoreError, match="another version"):
            others = {"weight": ours["weight"] + 1}
            tier(nn.Embedding(rows, 16, device="meta"), checkpoint=others, store=store)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16", "fp8", "int8", "int4"])
@pytest.mark.parametrize("rows", [100, 20_000])
def test_a_store_of_another_version_is_noticed(dtype, rows):
    first, second = Model(rows), Model(rows)
    ours, theirs = (copy.deepcopy(model.state_dict()) for model in (first, second))
    partly = ours | {
        "b.weight": torch.cat([ours["b.weight"][: rows // 2], second.b.weight[rows // 2 :]])
    }
    with tier(first.eval(), dtype=dtype) as store:
        tier(Model(rows), checkpoint=ours, store=store)
        tier(Model(rows), checkpoint=ours | {"a.weight": ours["a.weight"].bfloat16()}, store=store)
        for other in (theirs, partly):
            with pytest.raises(ts.TierStoreError, match="another version"):
                tier(Model(rows), checkpoint=other, store=store)
        store.update("a", np.arange(rows // 2), ones(rows=rows // 2))
        tier(Model(rows), checkpoint=ours, store=store)
        with pytest.raises(ts.TierStoreError, match="another version"):
            tier(Model(rows), checkpoint=theirs, store=store)
        tables = {key: ts.Table(theirs[f"{key}.weight"], dtype=dtype) for key in "ab"}
        store.reload(tables, atomic=False)  # which is no live update
        with pytest.raises(ts.TierStoreError, match="another version"):
            tier(Model(rows), checkpoint=ours, store=store)

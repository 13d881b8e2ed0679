"""A tiered model never answers from a store that holds another version."""

import copy
import pickle

import numpy as np
import pytest

import tierstore as ts
from tests.processes import run_python
from tests.support import need

torch = need("torch")
nn = torch.nn
from tests.torch.saved_models import IDS, Model, Odd, Version, ones, own  # noqa: E402
from tierstore.torch import attach, save, tier  # noqa: E402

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

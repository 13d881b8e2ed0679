"""Loading a state dict into a tiered model, and binding a model to tables that are stored."""

import copy

import numpy as np
import pytest

import tierstore as ts
from tests.support import need

torch = need("torch")
tier = need("tierstore.torch").tier
Model = need("tests.torch.models").Model
nn, same = torch.nn, torch.testing.assert_close
IDS = torch.tensor([[3, 1, 4], [1, 5, 9]])
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_loads_whole_or_in_part(assign):
    model, other = Model(), Model()
    tier(model)
    model.load_state_dict(other.state_dict(), assign=assign)
    same(model(IDS), other(IDS))
    assert model.load_state_dict({}, strict=False).missing_keys == list(other.state_dict())
    model.rows.load_state_dict({"weight": torch.ones(40, 8)})
    assert model.rows(IDS).eq(2).all()


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.update({"rows.weight": torch.zeros(3, 8)}), r"'rows'.*\[40, 8\]"),
        (lambda state: state["rows.weight"][-1].fill_(1e9), "row 39.*'rows'"),
        (lambda state: state.update({"rows.weight": None}), "rows.weight.*tensor"),
        (lambda state: state.update({"last.bias": torch.zeros(2)}), "last.bias"),
        (lambda state: state.pop("last.bias"), "Missing.*last.bias"),
        (lambda state: state.pop("rows.weight"), "Missing.*rows.weight"),
        (lambda state: state.update({"bag.extra": torch.zeros(2)}), "Unexpected.*bag.extra"),
    ],
)
def test_a_refused_state_dict_changes_nothing(change, cause, assign):
    model, state = Model(), Model().state_dict()
    tier(model, dtype="fp16")
    before, parameter = copy.deepcopy(model.state_dict()), model.first.weight
    change(state)
    with pytest.raises(RuntimeError, match=cause):
        model.load_state_dict(state, assign=assign)
    same(model.state_dict(), before, atol=0, rtol=0)
    assert model.first.weight is parameter


def test_a_store_that_fails_at_the_second_table_is_put_back(monkeypatch):
    tier(model := Model())
    before, update = copy.deepcopy(model.state_dict()), ts.Store.update

    def fail(store, table, ids, rows):
        if table == "rows":
            raise MemoryError
        update(store, table, ids, rows)

    monkeypatch.setattr(ts.Store, "update", fail)
    with pytest.raises(MemoryError):
        model.load_state_dict(Model().state_dict())
    same(model.state_dict(), before, atol=0, rtol=0)


def test_a_state_dict_reads_a_table_only_when_it_is_used(tmp_path):
    original = Model()
    model, other = copy.deepcopy(original), Model("meta")
    with tier(model):
        unused, edited = model.state_dict(), model.state_dict()
        torch.save(model.state_dict(), tmp_path / "model.pt")
        need("safetensors.torch").save_file(model.state_dict(), tmp_path / "model.safetensors")
        other.load_state_dict(model.state_dict(), assign=True)
        edited["rows.weight"] = edited["rows.weight"].clone()
        edited["rows.weight"][3] = 1
        model.load_state_dict(edited)
        assert model.rows(torch.tensor(3)).eq(2).all()
    same(torch.load(tmp_path / "model.pt"), original.state_dict())
    same(need("safetensors.torch").load_file(tmp_path / "model.safetensors"), original.state_dict())
    same(other(IDS), original(IDS))
    assert (unused["bag.weight"].shape, unused["bag.weight"].dtype) == ((50, 8), torch.float32)
    with pytest.raises(ts.TierStoreError, match="closed"):
        unused["bag.weight"].sum()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda rows: rows[3].zero_(),
        lambda rows: rows.copy_(torch.ones(40, 8)),
        lambda rows: rows.detach().mul_(2),
        lambda rows: rows.__setitem__(3, 1.0),
        lambda rows: rows.numpy().fill(0),
    ],
)
def test_a_write_to_a_state_dict_that_torch_would_make_to_the_model_raises(write, mode):
    tier(model := Model())
    with mode(), pytest.raises(ValueError, match=r"'rows'.*clone|read-only"):
        write(model.state_dict()["rows.weight"])


def test_a_model_that_is_assigned_a_tiered_state_dict_trains_its_own_tables():
    tier(model := Model())
    scores, other = model(IDS), Model("meta")
    other.load_state_dict(model.state_dict(), assign=True)
    other(IDS).sum().backward()
    torch.optim.SGD([other.bag.weight], lr=1).step()
    assert not other(IDS).equal(scores)
    same(model(IDS), scores)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, store: store.update("rows", [3], zeros(1)),
        lambda model, store: store.reload({"bag": zeros(50), "rows": zeros(40)}),
        lambda model, store: model.load_state_dict(Model().state_dict()),
    ],
)
def test_a_state_dict_never_gives_rows_from_after_it_was_taken(change):
    rows = (model := Model()).rows.weight.detach().clone()
    store = tier(model)
    unread, read = model.state_dict(), model.state_dict()
    same(read["rows.weight"], model.state_dict()["rows.weight"])
    change(model, store)
    same(read["rows.weight"], rows)
    with pytest.raises(ts.TierStoreError, match=r"'rows' has changed since state_dict.*clone"):
        unread["rows.weight"].sum()


def test_a_copy_blocks_loading_until_it_is_dropped():
    model, other = Model(), Model()
    tier(model)
    scores, twin = model(IDS), copy.deepcopy(model)
    twin.cycle = [twin]
    for loader in (model.load_state_dict, twin.load_state_dict):
        with pytest.raises(RuntimeError, match="copy of the model"):
            loader(other.state_dict())
    same([model(IDS), twin(IDS)], [scores, scores])
    del twin
    model.load_state_dict(other.state_dict())
    same(model(IDS), other(IDS))


@pytest.fixture
def saved(tmp_path):
    """A model, a save of its tables, and a file of its other weights."""
    original = Model()
    tier(copy.deepcopy(original)).save(tmp_path / "tables")
    dense = {k: v for k, v in original.state_dict().items() if k.startswith(("first", "last"))}
    torch.save(dense, tmp_path / "dense.pt")
    return original, tmp_path / "tables", tmp_path / "dense.pt"


def test_a_model_binds_to_an_opened_save(saved):
    original, tables, dense = saved
    model, store = Model("meta"), ts.Store.open(tables)
    with pytest.raises(ts.TierStoreError, match=r"'first.weight' is on the meta.*checkpoint"):
        tier(model, store=store)
    assert tier(model, store=store, checkpoint=dense) is store
    same(model(IDS), original(IDS))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"bag": ("fp32", 8), "rows": ("fp32", 8)}),
        ({"page_rows": {"bag": 2}}, {"bag": ("fp32", 2), "rows": ("fp32", 8)}),
        ({"include": "rows", "dtype": "fp16"}, {"rows": ("fp16", 16)}),
    ],
)
def test_a_save_is_a_checkpoint_of_the_tables(options, expected, saved):
    original, tables, _ = saved
    store = tier(model := Model(), checkpoint=tables, **options)
    assert {name: (t.dtype, t.page_rows) for name, t in store.tables.items()} == expected
    same(model.rows(IDS), original.rows(IDS), atol=0.01, rtol=0)
    with pytest.raises(ts.TierStoreError, match=r"'first.weight'.*only tables.*store="):
        tier(Model("meta"), checkpoint=tables)


def test_a_bound_model_pools_with_its_own_padding_and_not_the_stores():
    model = Model()
    scores, rows = model(IDS), {name: getattr(model, name).weight for name in ("bag", "rows")}
    tier(model, store=ts.Store({name: ts.Table(rows[name], padding_idx=1) for name in rows}))
    same(model(IDS), scores)


@pytest.mark.parametrize(
    ("shape", "cause"), [((39, 8), r"\[39, 8\]"), ((40, 16), "16"), (None, "no such")]
)
def test_a_state_dict_names_a_table_that_a_reload_has_reshaped(shape, cause):
    model, state = Model(), Model().state_dict()
    store = tier(model)
    store.reload({"bag": zeros(50)} | ({"rows": zeros(*shape)} if shape else {}))
    cause = rf"'rows' is .*8.* in the model.*reload.*{cause}"
    with pytest.raises(ts.TierStoreError, match=cause):
        model.state_dict()
    with pytest.raises(RuntimeError, match=cause):
        model.load_state_dict(state)
    assert not store.gather("bag", [0]).any()


def zeros(rows, dim=8):
    return np.zeros((rows, dim), np.float32)


@pytest.mark.parametrize(
    ("tables", "options", "cause"),
    [
        ({"bag": zeros(50)}, {}, r"no table 'rows', only \['bag'\]"),
        ({"bag": zeros(50), "rows": zeros(41)}, {}, r"'rows' is \[41, 8\].*\[40, 8\]"),
        ({"bag": zeros(50), "rows": zeros(40)}, {"dtype": "int8"}, "dtype is for a new store"),
        ({"bag": zeros(50), "rows": zeros(40)}, {"threads": 1}, "threads is for a new store"),
    ],
)
def test_a_store_that_does_not_fit_is_named_and_stays_open(tables, options, cause):
    model, store = Model(), ts.Store(tables)
    scores = model(IDS)
    with pytest.raises(ts.TierStoreError, match=cause):
        tier(model, store=store, **options)
    assert torch.equal(model(IDS), scores)
    assert not store.gather("bag", [0]).any()

"""Tiered modules against the torch modules that they replace."""

import copy
import gc
import inspect
import io
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tierstore as ts
from tests.support import need

torch = need("torch")
tier, store_of = need("tierstore.torch").tier, need("tierstore.torch").store_of
nn, same = torch.nn, torch.testing.assert_close
IDS, OFFSETS = torch.tensor([3, 1, 4, 1, 5, 9, 2, 6]), torch.tensor([0, 3, 3, 7])
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated"),
]


def pair(model, **options):
    """Return the original and the store of a model, which is tiered."""
    original = copy.deepcopy(model.eval())
    tiers = [ts.Tier("dram", "30%"), ts.Tier("cxl", emulated=True)]
    return original, tier(model, **{"tiers": tiers, "interval_seconds": None} | options)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(50, 8, mode="sum")
        self.inner = nn.Sequential(nn.Embedding(40, 8))
        self.head = nn.Linear(8, 1)

    def forward(self, ids, offsets):
        return self.head(self.bag(ids, offsets) + self.inner(ids).mean(0))


@given(
    bags=st.lists(st.lists(st.integers(0, 19), max_size=6), min_size=1, max_size=5),
    mode=st.sampled_from(["sum", "mean", "max"]),
    padding_idx=st.sampled_from([None, 0, -1]),
    last=st.booleans(),
    weighted=st.booleans(),
    index=st.sampled_from([torch.int32, torch.int64]),
)
def test_bags_pool_as_torch_does(bags, mode, padding_idx, last, weighted, index):
    bag = nn.EmbeddingBag(20, 8, mode=mode, padding_idx=padding_idx, include_last_offset=last)
    nn.init.normal_(bag.weight)  # the padding row too
    original, store = pair(bag)
    ids = torch.tensor([i for ids in bags for i in ids], dtype=index)
    offsets = torch.tensor([0, *map(len, bags if last else bags[:-1])]).cumsum(0).to(index)
    weights = torch.rand(len(ids)) if weighted and mode == "sum" else None
    with store, torch.inference_mode():
        same(bag(ids, offsets, weights), original(ids, offsets, weights))
        same(bag(input=IDS.view(4, 2).t()), original(input=IDS.view(4, 2).t()))


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 3, 4)])
def test_embeddings_keep_the_shape_of_their_ids_and_their_padding_row(shape):
    embedding = nn.Embedding.from_pretrained(torch.randn(3, 8), padding_idx=1)
    original, _ = pair(embedding)
    ids = torch.randint(3, shape)
    assert torch.equal(embedding(ids), original(ids))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("convert_first", [True, False])
def test_outputs_have_the_models_dtype(dtype, convert_first):
    model = Model().to(dtype).to(dtype if convert_first else torch.float32)
    original, _ = pair(model)
    model, original = model.to(dtype), original.to(dtype)
    same(model.inner(IDS), original.inner(IDS))
    same(model.bag(IDS, OFFSETS), original.bag(IDS, OFFSETS), atol=0.04, rtol=0)


def test_tables_are_named_by_path_and_modules_keep_their_signatures():
    model = Model()
    original, store = pair(model, dtype={"inner.0": "int8"})
    assert {name: t.dtype for name, t in store.tables.items()} == {"bag": "fp32", "inner.0": "int8"}
    for new, old in ((model.bag, original.bag), (model.inner[0], original.inner[0])):
        names = [list(inspect.signature(module.forward).parameters) for module in (new, old)]
        assert names[0] == names[1]
        assert (new.num_embeddings, new.embedding_dim) == old.weight.shape
    same(model(IDS, OFFSETS), original(IDS, OFFSETS), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("options", "tables"),
    [
        ({"include": "bag"}, ["bag"]),
        ({"include": "inner"}, ["inner.0"]),
        ({"include": ["*.0", "bag.weight"]}, ["bag", "inner.0"]),
        ({"exclude": "b?g"}, ["inner.0"]),
        ({"include": "*", "exclude": ("inner.*", "head")}, ["bag"]),
    ],
)
def test_patterns_choose_the_tables(options, tables):
    model = Model()
    original, store = pair(model, **options)
    assert list(store.tables) == tables
    left = {
        key for key, p in model.named_parameters() if type(p) is nn.Parameter and "head" not in key
    }
    assert left == {f"{name}.weight" for name in ("bag", "inner.0") if name not in tables}
    same(model(IDS, OFFSETS), original(IDS, OFFSETS))


@pytest.mark.parametrize("odd", [lambda: nn.Embedding(4, 4, max_norm=1), lambda: on_a_gpu()])
def test_an_excluded_module_is_not_refused(odd):
    model = Model()
    model.odd = odd()
    assert list(tier(model, exclude="odd").tables) == ["bag", "inner.0"]


def test_a_table_tied_to_a_dense_layer_stays_and_the_log_says_why(caplog):
    model = Model()
    model.odd = tied_to_a_linear()
    original, store = pair(model)
    assert list(store.tables) == ["bag", "inner.0"]
    assert model.odd[0].weight is model.odd[1].weight
    assert "'odd.0' is tied to 'odd.1.weight'" in caplog.text
    same(model.odd(IDS % 4), original.odd(IDS % 4))


def test_page_rows_is_one_number_or_one_for_each_table():
    for page_rows, expected in ((2, [2, 2]), ({"inner.0": 1}, [8, 1])):
        tables = tier(Model(), page_rows=page_rows).tables
        assert [table.page_rows for table in tables.values()] == expected


def test_the_original_weights_are_freed_and_the_model_keeps_its_store():
    model = Model()
    storage = torch.multiprocessing.reductions.StorageWeakRef(model.bag.weight.untyped_storage())
    original, store = pair(model)
    assert storage.expired()
    store = weakref.ref(store)
    gc.collect()
    same(model(IDS, OFFSETS), original(IDS, OFFSETS))
    del model
    assert store() is None


def test_ids_and_results_cross_without_copies(monkeypatch):
    model, seen = Model(), []
    pair(model)
    lookup = ts.Store.lookup

    def spy(store, table, indices, *rest, **options):
        seen.extend([indices, lookup(store, table, indices, *rest, **options)])
        return seen[-1]

    monkeypatch.setattr(ts.Store, "lookup", spy)
    pooled = model.bag(IDS, OFFSETS)
    assert [array.ctypes.data for array in seen] == [IDS.data_ptr(), pooled.data_ptr()]


def test_shared_tables_stay_shared_and_each_module_keeps_its_settings():
    first = nn.EmbeddingBag(10, 8, mode="mean", padding_idx=1)
    tied = nn.EmbeddingBag(10, 8, mode="sum")
    tied.weight = first.weight
    nn.init.normal_(first.weight)
    view = nn.Embedding.from_pretrained(first.weight.detach())
    model = nn.ModuleDict({"first": first, "again": first, "tied": tied, "view": view})
    original, store = pair(model, dtype={"tied": "fp32"})
    assert list(store.tables) == ["first"]
    assert model["first"] is model["again"]
    for name in model:
        same(model[name](IDS.view(2, 4)), original[name](IDS.view(2, 4)))


def test_hooks_notes_and_subclasses_carry_over():
    class Zeroed(nn.Embedding):
        def reset_parameters(self):
            nn.init.zeros_(self.weight)

    model = nn.Sequential(Zeroed(10, 4))
    model[0].feature = "country"
    model[0].register_forward_hook(lambda module, ids, rows: rows + 1)
    pair(model)
    assert isinstance(model[0], Zeroed)
    assert (type(model[0]).__name__, model[0].feature) == ("Zeroed", "country")
    assert torch.equal(model(IDS), torch.ones(8, 4))


@pytest.mark.parametrize("dtype", [torch.quint8, torch.quint4x2])
@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_torchs_quantised_modules_keep_their_rows(kind, dtype):
    scales, zero_points = torch.rand(10) + 0.1, torch.rand(10) * 9
    rows = torch.quantize_per_channel(torch.randn(10, 8) * 3, scales, zero_points, 0, dtype)
    module = getattr(torch.ao.nn.quantized, kind)(10, 8, _weight=rows, dtype=dtype)
    model = nn.Sequential(module)
    call = {"indices": IDS} | ({"offsets": OFFSETS} if kind == "EmbeddingBag" else {})
    expected = module(**call)
    store = tier(model)
    assert store.tables["0"].dtype == ("int8" if dtype == torch.quint8 else "int4")
    same(model[0](**call), expected)
    fresh = nn.Sequential(getattr(torch.ao.nn.quantized, kind)(10, 8, dtype=dtype))
    fresh.load_state_dict(model.state_dict())
    same(fresh[0](**call), expected)
    model.load_state_dict(fresh.state_dict())


def tied_to_a_linear():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model.eval()


def in_training():
    module = nn.Embedding(4, 4)
    module(IDS % 4).sum().backward()
    return module


def on_a_gpu():
    with torch._subclasses.FakeTensorMode():
        return nn.Embedding(4, 4, _weight=torch.empty(4, 4, device="cuda")).eval()


@pytest.mark.parametrize(
    ("odd", "options", "cause"),
    [
        (in_training, {}, "'odd'.*training"),
        (lambda: nn.LazyLinear(2), {}, "'odd'.*lazy"),
        (lambda: nn.EmbeddingBag(4, 4, max_norm=1).eval(), {}, "'odd'.*max_norm"),
        (on_a_gpu, {}, "'odd'.*cuda"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Embedding(4, 4)), {}, "'odd'.*computed"),
        (lambda: torch.jit.script(nn.Embedding(4, 4)), {}, "'odd'.*does not know"),
        (lambda: nn.utils.spectral_norm(nn.Embedding(4, 4)).eval(), {}, "'odd'.*weight_orig"),
        (lambda: nn.Embedding(4, 4, device="meta").eval(), {}, "'odd'.*meta"),
        (tied_to_a_linear, {"include": ["bag", "odd.0"]}, "'odd.0'.*'odd.1.weight'"),
        (tied_to_a_linear, {"exclude": ["bag", "inner"]}, "no embedding.*'odd.0'.*'odd.1.weight'"),
        (nn.ReLU, {"include": "head"}, "'head'.*matches no table"),
        (nn.ReLU, {"exclude": "bga"}, "'bga'.*matches no module"),
        (nn.ReLU, {"include": []}, "no embedding"),
        (nn.ReLU, {"include": 3}, "include.*3"),
        (nn.ReLU, {"page_rows": 3}, "power of two"),
        (nn.ReLU, {"page_rows": {"bga": 4}}, "page_rows.*bga"),
        (nn.ReLU, {"store": "model.tierstore"}, "Store.open"),
        (lambda: nn.Embedding.from_pretrained(torch.ones(2, 2) / 0), {"dtype": "int8"}, "'odd'"),
        (nn.ReLU, {"dtype": "int3"}, "int3"),
        (nn.ReLU, {"dtype": {"bga": "int8"}}, "bga"),
        (nn.ReLU, {"policy": "nonesuch"}, "nonesuch"),
        (nn.ReLU, {"tiers": [ts.Tier("dram", "10%")]}, None),
    ],
)
def test_what_cannot_be_honoured_is_named_and_changes_nothing(odd, options, cause):
    model = Model().eval()
    model.odd = odd()
    before, scores = [*model.modules(), *model.parameters()], model(IDS, OFFSETS)
    with pytest.raises(ts.TierStoreError, match=cause):
        tier(model, **options)
    assert list(map(id, before)) == list(map(id, [*model.modules(), *model.parameters()]))
    assert torch.equal(model(IDS, OFFSETS), scores)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: tier(model), "already"),
        (lambda model: tier(model.head), "no embedding"),
        (lambda model: tier(model.state_dict()), "Module"),
        (lambda model: model.train()(IDS, OFFSETS), "training"),
        (lambda model: model.bag(IDS, OFFSETS, torch.ones(8, requires_grad=True)), "gradient"),
        (lambda model: model(IDS.to("meta"), OFFSETS), "meta"),
        (lambda model: model.inner([1, 2]), "tensor"),
        (lambda model: model.inner(None), "tensor"),
        (lambda model: model.inner(IDS.numpy()), "tensor"),
        (lambda model: model.inner(IDS.to_sparse()), "sparse"),
        (lambda model: model.bag(torch.nested.nested_tensor([IDS], layout=torch.jagged)), "nested"),
        (lambda model: model.inner(IDS.float()), "inner.0.*float"),
        (lambda model: model.bag(IDS, OFFSETS.bfloat16()), "offsets.*bfloat16"),
        (lambda model: model.inner(IDS + 35), "inner.0"),
        (lambda model: setattr(model.bag, "weight", model.head.weight), "'bag'.*replaced"),
        (lambda model: torch.func.functional_call(model.inner, {"0.weight": IDS}, IDS), "replaced"),
        (lambda model: torch.save(model, io.BytesIO()), "state_dict"),
        (lambda model: torch.jit.trace(model, (IDS, OFFSETS)), "would lack"),
        (lambda model: torch.jit.script(model), "would lack"),
        (lambda model: torch.export.export(model, (IDS, OFFSETS)), "would lack"),
    ],
)
def test_misuse_of_a_tiered_model_is_named(call, cause):
    model = Model()
    pair(model)
    with pytest.raises(ts.TierStoreError, match=cause):
        call(model)


@pytest.mark.parametrize("no_gradients", [torch.no_grad, torch.inference_mode])
def test_a_model_that_was_never_put_in_eval_mode_serves_but_does_not_train(no_gradients):
    model, weights = Model(), torch.rand(8, requires_grad=True)
    scores, pooled = model(IDS, OFFSETS), model.bag(IDS, OFFSETS, weights)
    tier(model)
    with no_gradients():
        same(model(IDS, OFFSETS), scores)
        same(model.bag(IDS, OFFSETS, weights), pooled)
    for name, inputs in (("bag", (IDS, OFFSETS)), ("inner.0", (IDS,))):
        with pytest.raises(ts.TierStoreError, match=f"'{name}'.*training"):
            model.get_submodule(name)(*inputs)


def test_a_max_norm_that_is_set_later_is_refused():
    tier(model := Model().eval())
    for module in model.bag, model.inner[0]:
        module.max_norm = 1.0
        with pytest.raises(ts.TierStoreError, match="max_norm"):
            module(IDS.view(2, 4))


def test_tiered_modules_keep_their_kind_and_their_parameters():
    model = Model()
    model.twin = nn.Embedding(40, 8)
    model.twin.weight = model.inner[0].weight
    model.bag.requires_grad_(False)
    original, store = pair(model)
    assert isinstance(model.bag, nn.EmbeddingBag) and isinstance(model.inner[0], nn.Embedding)
    for ours, theirs in (
        (model, original),
        (copy.deepcopy(model).half(), copy.deepcopy(original).half()),
    ):
        listed = [
            [(k, p.shape, p.dtype, p.requires_grad) for k, p in m.named_parameters()]
            for m in (ours, theirs)
        ]
        assert listed[0] == listed[1]
    assert store_of(model) is store_of(model.inner) is store
    with pytest.raises(ts.TierStoreError, match="no tiered table"):
        store_of(original)


@pytest.mark.parametrize("freeze_first", [True, False])
def test_dense_layers_train_over_frozen_tables(freeze_first):
    model = Model()
    original = copy.deepcopy(model)
    for step in [model.requires_grad_, lambda _: tier(model)][:: 1 if freeze_first else -1]:
        step(False)
    for each in (model, original.requires_grad_(False)):
        each.head.requires_grad_(True)
        each.train()(IDS, OFFSETS).sum().backward()
        torch.optim.SGD(each.parameters(), lr=1).step()
    same(model.state_dict(), original.state_dict())
    with pytest.raises(ts.TierStoreError, match=r"'bag'.*training.*requires_grad_\(False\)"):
        model.requires_grad_(True)(IDS, OFFSETS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_state_dict_is_the_originals(dtype):
    model = Model().to(dtype)
    original, _ = pair(model)
    assert list(model.state_dict()) == list(original.state_dict())
    same(model.state_dict(), original.state_dict(), atol=0, rtol=0)
    same(model.half().state_dict(), original.half().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_model_compiles_to_one_graph_for_any_batch(backend):
    torch.compiler.reset()
    model = Model()
    original, _ = pair(model)
    if backend == "inductor":  # with no arithmetic to generate, it needs no C++ compiler run
        model, original = model.bag, original.bag
    compiled = torch.compile(model, fullgraph=True, backend=backend, dynamic=True)
    with torch.inference_mode():
        for ids, offsets in ((IDS, OFFSETS), (IDS[:5], OFFSETS[:3])):
            same(compiled(ids, offsets), original(ids, offsets))
        with pytest.raises(IndexError, match="bag"):
            compiled(IDS + 45, OFFSETS)


def test_a_reloaded_model_reuses_the_compiled_graph_with_its_own_store():
    torch.compiler.reset()
    graphs = []
    for _ in range(3):
        model = Model()
        original, _ = pair(model)
        if not graphs:
            run = torch.compile(
                lambda model: model(IDS, OFFSETS),
                fullgraph=True,
                backend=lambda graph, inputs: graphs.append(graph) or graph,
            )
        same(run(model), original(IDS, OFFSETS))
    assert len(graphs) == 1
    assert "tierstore.embedding_bag" in graphs[0].code


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("padding_idx", [None, 0, -5])
def test_pooling_a_weight_leaves_out_the_calls_padding_and_not_its_modules(kind, padding_idx):
    rows, ids = torch.randn(10, 8), torch.tensor([[0, 1, 2], [0, 0, 5]])
    store = tier(module := kind.from_pretrained(rows, padding_idx=0))
    found, expected = (
        nn.functional.embedding_bag(ids, weight, padding_idx=padding_idx)
        for weight in (module.weight, rows)
    )
    torch.testing.assert_close(found, expected)
    assert store.lookup("weight", [[0, 5]], mode="mean").tolist() == rows[5:6].tolist()

"""Tiered collections against TorchRec's own, float and quantised."""

import copy
import gc
import itertools
import pickle

import pytest

import tierstore as ts
from tests.support import need

torch, rec = need("torch"), need("torchrec")
quant, tier = need("torchrec.quant.embedding_modules"), need("tierstore.torch").tier
nn, same = torch.nn, torch.testing.assert_close
pytestmark = pytest.mark.slow
KEYS = ["user", "clicked", "bought", "query"]
ORDERS = [KEYS, KEYS[::-1], ["query", "user", "unused", "bought", "clicked", "spare"]]


def bags(weighted=False, pooling="SUM", data_type="FP32", device=None):
    """Two features share a table, and one feature reads two tables."""
    specs = [
        ("users", 30, 8, ["user"], "SUM", "FP32"),
        ("products", 40, 16, ["clicked", "bought"], pooling, data_type),
        ("words", 50, 8, ["query", "user"], "SUM", "FP32"),
    ]
    tables = [
        rec.EmbeddingBagConfig(
            rows, dim, name, rec.DataType[kind], features, pooling=rec.PoolingType[mode]
        )
        for name, rows, dim, features, mode, kind in specs
    ]
    return rec.EmbeddingBagCollection(tables, weighted, device).eval()


def sequences():
    tables = [
        rec.EmbeddingConfig(30, 8, "users", feature_names=["user"]),
        rec.EmbeddingConfig(40, 8, "products", feature_names=["clicked", "bought", "user"]),
    ]
    return rec.EmbeddingCollection(tables, need_indices=True).eval()


def quantised(module, dtype, output=torch.float32, split=False):
    observer = torch.ao.quantization.PlaceholderObserver.with_args
    module.qconfig = torch.ao.quantization.QConfig(observer(dtype=output), observer(dtype=dtype))
    if split:
        quant.quant_prep_enable_quant_state_dict_split_scale_bias(module)
    return getattr(quant, type(module).__name__).from_float(module)


def batch(keys=KEYS, samples=5, longest=4, dtype=torch.int64):
    lengths = torch.randint(longest + 1, (len(keys) * samples,), dtype=torch.int32)
    lengths[::3] = 0
    total = int(lengths.sum())
    values = torch.randint(30, (total,), dtype=dtype)
    return rec.KeyedJaggedTensor(keys, values, torch.rand(total), lengths)


def assert_same_output(found, expected, **tolerance):
    assert type(found) is type(expected)
    assert list(found.keys()) == list(expected.keys())
    if isinstance(expected, rec.KeyedTensor):
        assert found.length_per_key() == expected.length_per_key()
        same(found.values(), expected.values(), **tolerance)
        return
    for key, jagged in expected.items():
        same(found[key].values(), jagged.values(), **tolerance)
        same(found[key].lengths(), jagged.lengths())
        same(found[key].weights(), jagged.weights())


def check(module, **tolerance):
    batches = [batch(keys) for keys in ORDERS]
    batches += [batch(samples=1), batch(longest=0), batch(dtype=torch.int32)]
    with torch.inference_mode():
        expected = [module(features) for features in batches]
        store = tier(module, tiers=[ts.Tier("dram", "30%"), ts.Tier("cxl", emulated=True)])
        for features, output in zip(batches, expected, strict=True):
            assert_same_output(module(features), output, **tolerance)
            store.rebalance()
    return store


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a team is slow to gather on a busy machine
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("options", [{}, {"weighted": True}, {"pooling": "MEAN"}])
def test_pooled_features_match(options):
    store = check(bags(**options))
    assert list(store.tables) == [f"embedding_bags.{n}" for n in ("users", "products", "words")]


def test_half_precision_tables_round_as_the_original_does():
    assert check(bags(data_type="FP16")).tables["embedding_bags.products"].dtype == "fp16"


def test_every_order_of_keys_matches():
    module = bags(weighted=True)
    original = copy.deepcopy(module)
    tier(module)
    for keys in itertools.permutations([*KEYS, "unused"]):
        features = batch(list(keys))
        assert_same_output(module(features), original(features))


def test_unpooled_features_match():
    check(sequences(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.qint8, "int8"), (torch.quint4x2, "int4"), (torch.float16, "fp16")]
)
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    "build", [bags, lambda: bags(pooling="MEAN"), lambda: bags(True, "MEAN"), sequences]
)
def test_quantised_collections_match_and_save_the_bytes_they_had(build, split, dtype, name):
    module = quantised(build(), dtype, split=split)
    before = module.state_dict()
    store = check(module, atol=1e-6, rtol=0)
    assert {table.dtype for table in store.tables.values()} == {name}
    after = module.state_dict()
    assert list(after) == list(before)
    for key, tensor in before.items():
        assert isinstance(after[key], type(tensor))
        assert after[key].shape == tensor.shape
        table = store.tables[key.rpartition(".")[0]]
        unpadded = table.dim * {"int8": 8, "int4": 4, "fp16": 16}[name] // 8 + 4 * (name != "fp16")
        assert torch.equal(*(t.view(torch.uint8)[:, :unpadded] for t in (after[key], tensor)))
        for rows, source in (
            (after[key], tensor),
            (after[key][1:], tensor[1:]),
            (after[key].view(torch.uint8), tensor.view(torch.uint8)),
        ):
            with pytest.raises(ts.TierStoreError, match="writes to rows"):
                rows.copy_(source)
        after[key].clone().copy_(tensor)
        assert b"tierstore" not in pickle.dumps(after[key])
    module.load_state_dict(before)


@pytest.mark.parametrize("build", [bags, sequences])
def test_a_model_quantised_for_inference_round_trips_its_state_dict(build, tmp_path):
    def for_inference():
        module = build()
        quant.quant_prep_enable_register_tbes(module, [type(module)])
        return quantised(module, torch.qint8, split=True)

    module, fresh, streamed, features = for_inference(), for_inference(), for_inference(), batch()
    before, expected = module.state_dict(), module(features)
    assert any(key.startswith("tbes.") for key in before)
    tier(module)
    torch.save(module.state_dict(), tmp_path / "model.pt")
    assert list(module.state_dict()) == list(before)
    module.load_state_dict(before)
    fresh.load_state_dict(module.state_dict())
    tier(streamed, checkpoint=tmp_path / "model.pt")
    for contender in (module, fresh, streamed):
        assert_same_output(contender(features), expected)
    with pytest.raises(RuntimeError, match="quantised again"):
        module.load_state_dict(for_inference().state_dict())


@pytest.mark.parametrize("why", ["excluded", "hooked"])
def test_a_collection_that_cannot_pool_in_one_call_goes_on_calling_its_members(why):
    module, features = bags(weighted=True), batch()
    if why == "hooked":
        module.embedding_bags["users"].register_forward_hook(lambda module, ids, rows: rows + 1)
    expected = module(features)
    store = tier(module, exclude="*.users" if why == "excluded" else None)
    assert len(store.tables) == (2 if why == "excluded" else 3)
    assert_same_output(module(features), expected)


@pytest.mark.parametrize("build", [bags, lambda: quantised(sequences(), torch.qint8)])
def test_a_collection_keeps_its_class_and_its_own_state_and_can_be_copied(build):
    module, features = build(), batch()
    module.register_buffer("version", torch.tensor(7))
    kind, keys, expected = type(module), list(module.state_dict()), module(features)
    tier(module)
    for each in module, copy.deepcopy(module):
        assert isinstance(each, kind) and list(each.state_dict()) == keys
        assert_same_output(each(features), expected)


def test_a_quantised_collection_keeps_its_output_dtype():
    check(quantised(bags(), torch.qint8, output=torch.float16))


def test_a_quantised_collection_frees_its_rows():
    model = nn.Sequential(quantised(bags(), torch.qint8))
    storage = model[0].embedding_bags["products"].weight.untyped_storage()
    storage = torch.multiprocessing.reductions.StorageWeakRef(storage)
    tier(model)
    gc.collect()
    assert storage.expired()


def test_a_quantised_collection_on_the_meta_device_loads_from_a_checkpoint(tmp_path):
    original, features = quantised(bags(), torch.qint8), batch()
    torch.save(original.state_dict(), tmp_path / "model.pt")
    module = quantised(bags(device=torch.device("meta")), torch.qint8)
    tier(module, checkpoint=tmp_path / "model.pt")
    assert_same_output(module(features), original(features))


def test_a_batch_that_sends_each_distinct_bag_once_matches():
    module = bags()
    features = rec.KeyedJaggedTensor(
        KEYS,
        torch.arange(9),
        lengths=torch.tensor([2, 1, 0, 3, 1, 1, 1]),
        stride_per_key_per_rank=[[1], [3], [2], [1]],
        inverse_indices=(KEYS, torch.tensor([[0, 0, 0], [2, 0, 1], [1, 1, 0], [0, 0, 0]])),
    )
    expected = module(features)
    tier(module)
    assert_same_output(module(features), expected)


def test_a_table_shared_with_a_module_that_pools_otherwise_matches():
    model = nn.ModuleDict({"mean": nn.EmbeddingBag(40, 16), "collection": bags()}).eval()
    model["mean"].weight = model["collection"].embedding_bags["products"].weight
    features = batch()
    expected = model["collection"](features)
    assert len(tier(model).tables) == 3
    assert_same_output(model["collection"](features), expected)


def test_a_collection_pools_in_its_own_way_after_a_reload_of_bare_weights():
    module, new, features = bags(pooling="MEAN"), bags(pooling="MEAN"), batch(ORDERS[2])
    store = tier(module)
    store.reload({name: new.get_submodule(name).weight for name in store.tables})
    assert_same_output(module(features), new(features))


@pytest.mark.parametrize(("own", "reloaded"), [(None, 3), (3, None)])
def test_a_collection_keeps_its_own_padding_after_a_reload(own, reloaded):
    module = bags()
    features = rec.KeyedJaggedTensor(KEYS, torch.full((4,), 3), lengths=torch.ones(4).int())
    tables = {}
    for name, bag in module.embedding_bags.items():
        bag.padding_idx = own
        tables[f"embedding_bags.{name}"] = ts.Table(bag.weight, padding_idx=reloaded)
    expected = module(features)
    tier(module).reload(tables)
    assert_same_output(module(features), expected)


def test_position_weights_around_a_collection_still_apply():
    processed = need("torchrec.modules.fp_embedding_modules")
    position = need("torchrec.modules.feature_processor_").PositionWeightedModule
    processors = {key: position(max_feature_length=4) for key in KEYS}
    for processor in processors.values():
        nn.init.normal_(processor.position_weight)
    check(processed.FeatureProcessedEmbeddingBagCollection(bags(True), processors).eval())


def dlrm(device=None):
    tables = [
        rec.EmbeddingBagConfig(30, 8, "users", feature_names=["user", "query"]),
        rec.EmbeddingBagConfig(40, 8, "products", feature_names=["clicked", "bought"]),
    ]
    collection = rec.EmbeddingBagCollection(tables, device=device)
    return need("torchrec.models.dlrm").DLRM(collection, 13, [16, 8], [16, 1]).eval()


def test_torchrecs_dlrm_gives_the_same_scores_eager_compiled_and_from_a_checkpoint(tmp_path):
    torch.compiler.reset()
    original = dlrm()
    torch.save(original.state_dict(), tmp_path / "model.pt")
    model, streamed = copy.deepcopy(original), dlrm(torch.device("meta"))
    assert "sparse_arch.embedding_bag_collection.embedding_bags.products" in tier(model).tables
    tier(streamed, checkpoint=tmp_path / "model.pt")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        for keys, samples in zip(ORDERS, (5, 7, 3), strict=True):
            dense, features = torch.rand(samples, 13), batch(keys, samples)
            for contender in (compiled, model, streamed):
                same(contender(dense, features), original(dense, features))


@pytest.mark.parametrize(("build", "backend"), [(bags, "inductor"), (sequences, "aot_eager")])
def test_collections_compile_to_one_graph(build, backend):
    torch.compiler.reset()
    module, features = build(), batch()
    original = copy.deepcopy(module)
    tier(module)
    with torch.inference_mode():
        found = torch.compile(module, fullgraph=True, backend=backend)(features)
        assert_same_output(found, original(features))


def test_a_module_is_not_taken_for_one_of_torchrecs_by_its_name():
    class ShardedEmbedding(nn.Embedding):
        pass

    assert list(tier(ShardedEmbedding(4, 8)).tables) == ["weight"]


def test_a_collection_pools_every_id_of_a_store_that_has_padding():
    module, features = bags(), batch()
    expected, padding = module(features), int(features.values()[0])
    tables = {
        f"embedding_bags.{name}": ts.Table(bag.weight, padding_idx=padding)
        for name, bag in module.embedding_bags.items()
    }
    tier(module, store=ts.Store(tables))
    assert_same_output(module(features), expected)


def sharded():
    """Return one that has not been built, since that takes a process group."""
    kind = need("torchrec.distributed.embeddingbag").ShardedEmbeddingBagCollection
    nn.Module.__init__(module := kind.__new__(kind))
    return module


def fused():
    kind = need("torchrec.modules.fused_embedding_modules").FusedEmbeddingBagCollection
    tables = bags().embedding_bag_configs()
    return kind(tables, torch.optim.SGD, {"lr": 0.1}, device=torch.device("cpu"))


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (fused, {}, "FusedEmbeddingBagCollection"),
        (sharded, {}, "ShardedEmbeddingBagCollection"),
        (lambda: quantised(bags(), torch.qint8)._emb_modules[0], {}, "IntNBitTableBatched"),
        (lambda: quantised(bags(), torch.quint2x4), {}, "INT2"),
        (lambda: quantised(bags(), torch.qint8), {"dtype": "int4"}, "int8 already"),
        (lambda: quantised(bags(), torch.qint8), {"exclude": "*.users"}, "all or none.*'users'"),
    ],
)
def test_what_cannot_be_honoured_is_named_and_changes_nothing(build, options, cause):
    model = nn.Sequential(build())
    before = list(model.modules())
    with pytest.raises(ts.TierStoreError, match=cause):
        tier(model, **options)
    assert list(model.modules()) == before


@pytest.mark.parametrize(("build", "holder"), [(bags, "embedding_bags"), (sequences, "embeddings")])
def test_a_collection_in_training_mode_serves_but_does_not_train(build, holder):
    module, features = build().train(), batch()
    with torch.no_grad():
        expected = module(features)
        tier(module)
        assert_same_output(module(features), expected)
    with pytest.raises(ts.TierStoreError, match=f"{holder}.users.*training"):
        module(features)


def test_a_bad_batch_is_named():
    module = bags()
    tier(module)
    with pytest.raises(KeyError, match="'query'"):
        module(batch(KEYS[:3]))
    ids, lengths = torch.tensor([0, 40, 0, 0]), torch.ones(4, dtype=torch.int32)
    with pytest.raises(IndexError, match="products"):
        module(rec.KeyedJaggedTensor(KEYS, ids, lengths=lengths))
    with pytest.raises(ValueError, match="offsets"):
        module(rec.KeyedJaggedTensor(KEYS, ids * 0, lengths=lengths * 2))

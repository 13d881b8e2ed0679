"""Modules that keep their own code, and find a tiered table where their matrix was."""

import copy
import types

import numpy as np
import pytest

import tierstore as ts
from tests.support import need

torch = need("torch")
tier = need("tierstore.torch").tier
nn, F, same = torch.nn, torch.nn.functional, torch.testing.assert_close
IDS = torch.tensor([[3, 1, 4], [1, 5, 9]])
pytestmark = pytest.mark.slow


class Scaled(nn.Embedding):
    def __init__(self):
        super().__init__(10, 8, padding_idx=1)
        self.scale = nn.Parameter(torch.rand(8))

    def forward(self, ids):
        return super().forward(ids) * self.scale.to(self.weight.dtype)


class Positions(nn.Embedding):
    def forward(self, ids):
        places = torch.arange(ids.shape[1], device=self.weight.device) % self.weight.shape[0]
        return super().forward(places) + self.weight[2 : 2 + ids.shape[1]] + self.weight[ids]


class DoubledBag(nn.EmbeddingBag):
    def forward(self, ids):
        return 2 * super().forward(ids)


class QREmbeddingBag(nn.Module):
    """The quotient-remainder trick of facebookresearch/dlrm."""

    def __init__(self):
        super().__init__()
        self.weight_q, self.weight_r = (
            nn.Parameter(torch.rand(3, 8)),
            nn.Parameter(torch.rand(4, 8)),
        )

    def forward(self, ids):
        return F.embedding_bag(ids // 4, self.weight_q) * F.embedding_bag(ids % 4, self.weight_r)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.rand(10, 8))

    def forward(self, ids):
        return F.embedding(ids, self.rows)


class Indexed(Lookup):
    def forward(self, ids):
        return self.rows[ids]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.plain = Scaled(), Positions(10, 8), nn.Embedding(10, 8)
        self.bag, self.exact = DoubledBag(10, 8, padding_idx=1), nn.EmbeddingBag(10, 8)
        self.head = nn.Linear(8, 2)
        self.eval()

    def forward(self, ids):
        rows = self.words(ids) + self.places(ids) + self.plain(ids)
        rows = rows + self.plain.weight.data.float()[0] + self.plain.weight.index_select(0, ids[0])
        return self.head(rows.sum(1) + self.bag(ids) + self.exact(ids))


@pytest.mark.parametrize(
    ("build", "include", "tables"),
    [
        (Scaled, None, ["0"]),
        (lambda: Positions(10, 8), None, ["0"]),
        (lambda: DoubledBag(10, 8, mode="max", padding_idx=-1), None, ["0"]),
        (QREmbeddingBag, None, ["0.weight_q", "0.weight_r"]),
        (Lookup, None, ["0.rows"]),
        (Indexed, "0", ["0.rows"]),
        (Indexed, "0.rows", ["0.rows"]),
    ],
)
def test_a_module_runs_unchanged_and_keeps_its_state_dict(build, include, tables):
    module = build()
    model, other = nn.Sequential(module).eval(), nn.Sequential(build())
    original = copy.deepcopy(model)
    assert list(tier(model, include=include).tables) == tables
    assert model[0] is module and isinstance(module, type(original[0]))
    assert repr(type(module)) == repr(type(original[0]))
    plain = [t for t in (*model.parameters(), *model.buffers()) if not hasattr(t, "prefetch")]
    assert all(tensor.dim() == 1 for tensor in plain)
    with torch.inference_mode():
        same(model(IDS), original(IDS))
    assert list(model.state_dict()) == list(original.state_dict())
    same(model.state_dict(), original.state_dict(), atol=0, rtol=0)
    model.load_state_dict(other.state_dict())
    same(model(IDS), other(IDS))
    twin = copy.deepcopy(model).double()
    assert (model(IDS).dtype, twin(IDS).dtype) == (torch.float32, torch.float64)


@pytest.fixture(scope="module")
def weights():
    """A matrix, and the same one tiered."""
    rows = torch.randn(10, 8).half()
    module = nn.Embedding.from_pretrained(rows)
    tier(model := nn.ModuleDict({"words": module}))
    return rows, model["words"].weight


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "use",
    [
        lambda w: torch.tensor([*w.shape, w.size(1), w.ndim, w.numel(), len(w), w.element_size()]),
        lambda w: torch.tensor(w[2:5].shape.numel()),
        lambda w: torch.zeros(1, dtype=w.dtype, device=w.device),
        lambda w: torch.ones(2).to(w) + torch.ones(2).type_as(w) + w.new_zeros(2),
        lambda w: F.embedding(IDS, w.detach().float()),
        lambda w: F.embedding(weight=w.data, input=IDS.int(), padding_idx=1),
        lambda w: F.embedding_bag(IDS[0], w.float(), torch.tensor([0, 1]), None, 2, False, "sum"),
        lambda w: torch.embedding(w, IDS),
        lambda w: w.index_select(0, IDS[0]),
        lambda w: torch.index_select(w, dim=0, index=IDS[0, 0]),
        *(
            lambda w, index=index: w[index]
            for index in [
                *(3, -1, [1, -2], [], IDS, -IDS, IDS[0, 0], np.array([2, 0]), torch.arange(10) > 6),
                *np.s_[2:5, :3, 7:99, 5:2, 1::3],
                *(np.s_[2, 3], np.s_[:4, 1:], np.s_[None, :3], np.s_[1:3, [0, 5]], np.s_[4, ...]),
                *((IDS, slice(2)), (IDS, IDS % 8), (IDS, None), (IDS, Ellipsis, 1)),
            ]
        ),
    ],
)
def test_a_weight_describes_itself_and_gives_rows_as_the_matrix_does(use, mode, weights):
    with mode():
        same(use(weights[1]), use(weights[0]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "use",
    [
        lambda w: torch.ones(8).half() @ w.T,
        lambda w: F.linear(torch.ones(8).half(), w),
        lambda w: torch.cat([torch.ones(1, 8), w]),
        lambda w: w * 2,
        lambda w: w.clone(),
        lambda w: w[:, 0],
        lambda w: w[...],
        lambda w: w.index_select(1, IDS[0]),
        lambda w: w.detach().cpu().numpy(),
        lambda w: np.asarray(w),
        lambda w: w.to(torch.int8),
        lambda w: w.data.normal_(),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: F.embedding(IDS, w, max_norm=1.0),
    ],
)
def test_what_needs_the_whole_matrix_names_the_table_and_the_cure(use, mode, weights):
    with mode(), pytest.raises(ts.TierStoreError, match=r"whole matrix.*exclude=\['words'\]"):
        use(weights[1])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w[3].zero_(),
        lambda w: w.data[torch.tensor(3)].mul_(2),
        lambda w: w[2:5].view(-1)[:3].fill_(1),
        lambda w: w[3, 1:].detach().copy_(torch.ones(7)),
        lambda w: w[3].data.add_(1),
        lambda w: w[3].__setitem__(0, 1.0),
        lambda w: next(iter(w[2:4])).zero_(),
        lambda w: nn.init.normal_(w[3]),
        lambda w: torch.add(w[2], 1, out=w[3]),
        lambda w: w[3].numpy().fill(0),
        lambda w: setattr(w, "data", torch.zeros(10, 8)),
    ],
)
def test_a_write_that_torch_would_make_to_the_table_raises(write, mode, weights):
    with mode(), pytest.raises(ValueError, match=r"'words'|read-only"):
        write(weights[1])
    same(weights[1][:10], weights[0])


def test_copies_of_rows_may_be_written(weights):
    rows, tiered = weights
    for copied in (tiered[[3]][0], tiered[3].clone(), tiered[3] * 1, copy.deepcopy(tiered[3])):
        assert type(copied) is torch.Tensor
        same(copied.add_(1), rows[3] + 1)


@pytest.mark.parametrize(
    "dtype",
    [
        *("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "uint8", "int8", "int32", "int64"),
        *("float16", "bfloat16", "float64", "complex64"),
    ],
)
def test_a_matrix_of_any_type_is_served_bit_for_bit(dtype, tmp_path):
    def build(rows):
        return nn.Embedding(len(rows), 32, _weight=rows, _freeze=True)

    dtype, ids = getattr(torch, dtype), torch.arange(50).flip(0)
    bits = torch.randint(256, (50, 32 * dtype.itemsize), dtype=torch.uint8)  # NaNs too
    need("safetensors.torch").save_file(
        {"weight": bits.view(dtype)}, tmp_path / "model.safetensors"
    )
    tiers = [ts.Tier("dram", "10%"), ts.Tier("flash", in_place=True)]
    kept, streamed = build(bits.view(dtype).clone()), build(bits.view(dtype).to("meta"))
    with tier(kept), tier(streamed, checkpoint=tmp_path, tiers=tiers):
        for model in (kept, streamed):
            for rows in (
                model(ids),
                model.weight[ids],
                model.state_dict()["weight"].view(torch.uint8)[ids],
            ):
                assert torch.equal(rows.view(torch.uint8), bits[ids])
            assert (model(ids).dtype, model(ids[:0]).shape) == (dtype, (0, 32))
        kept.load_state_dict({"weight": bits.flip(0).view(dtype)})
        assert torch.equal(kept(ids).view(torch.uint8), bits)


class BlockScaled(nn.Module):
    """FP8 rows with an exponent for each 32 values, as in DeepSeek's Engram."""

    def __init__(self, scale_dtype):
        super().__init__()
        self.num_embeddings = 40
        self.weight = nn.Parameter(torch.randn(40, 64).to(torch.float8_e4m3fn), False)
        exponents = torch.randint(120, 130, (40, 2), dtype=torch.uint8)
        self.register_buffer("scale", exponents.view(scale_dtype))

    def forward(self, ids):
        exponents = F.embedding(ids, self.scale.view(torch.uint8)).float() - 127
        return self.weight[ids].float() * exponents.exp2().repeat_interleave(32, -1)


@pytest.mark.parametrize("scale_dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_a_module_that_decodes_its_own_rows_runs_unchanged(scale_dtype, tmp_path):
    original = BlockScaled(scale_dtype)
    need("safetensors.torch").save_file(original.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = BlockScaled(scale_dtype)
    tiers = [ts.Tier("dram", "10%"), ts.Tier("flash", in_place=True, direct=True)]
    with pytest.raises(ts.TierStoreError, match="'scale' is bytes already"):
        tier(model, checkpoint=tmp_path, dtype="int8")
    assert list(tier(model, checkpoint=tmp_path, tiers=tiers).tables) == ["weight", "scale"]
    assert torch.equal(model(IDS), original(IDS))


def test_a_half_precision_model_follows_a_reload_to_another_format():
    rows = torch.randn(10, 8).bfloat16()
    store = tier(model := nn.Embedding.from_pretrained(rows))
    for dtype in ("fp16", "fp32"):
        store.reload({"weight": ts.Table(2 * rows.float(), dtype=dtype)})
        same(model(IDS), 2 * rows[IDS])


@pytest.mark.parametrize("index", [10, -11, [0, 10]])
def test_an_index_out_of_range_is_refused(index, weights):
    with pytest.raises(IndexError, match="words"):
        weights[1][index]


class Sliced(nn.Embedding):
    def forward(self, ids):
        return self.weight[: ids.shape[1]]


@pytest.mark.parametrize("build", [Scaled, lambda: Sliced(10, 8), QREmbeddingBag])
def test_a_module_with_its_own_code_does_not_train(build):
    tier(model := nn.Sequential(build()).eval())
    model(IDS)
    model[0].training = True  # as Lightning restores it
    with pytest.raises(ts.TierStoreError, match=r"'0.*training"):
        model(IDS)


def test_a_subclass_keeps_attributes_of_any_name():
    class Padded(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids % self.num_embeddings).to(self.output_dtype) + self.table

    module = Padded(16, 8).eval()
    module.num_embeddings, module.table, module.output_dtype = 5, 1.0, torch.float64
    expected = module(IDS)
    tier(module)
    same(module(IDS), expected)


def test_a_class_that_registers_its_subclasses_gets_no_new_one():
    registry = []

    class Registered(nn.Embedding):
        def __init_subclass__(cls):
            registry.append(cls)

    module = Registered(10, 8).eval()
    expected = module(IDS)
    tier(module)
    same(module(IDS), expected)
    assert (type(module), registry) == (Registered, [])


class AsksForItsClass(nn.Embedding):
    def forward(self, ids):
        return super(self.__class__, self).forward(ids)


class AsksForItsType(nn.Embedding):
    @torch.no_grad()
    def forward(self, ids):
        return super(type(self), self).forward(ids)


@pytest.mark.parametrize("kind", [AsksForItsClass, AsksForItsType])
def test_a_subclass_that_finds_its_base_from_the_instance_runs_unchanged(kind):
    module = kind(10, 8).eval()
    expected = module(IDS)
    tier(module)
    same(module(IDS), expected)


def test_a_copy_keeps_a_class_that_the_module_took_after_it_was_tiered():
    tier(module := Scaled().eval())

    class Negated(type(module)):
        def forward(self, ids):
            return -super().forward(ids)

    module.__class__ = Negated
    same(copy.deepcopy(module)(IDS), module(IDS))


@pytest.mark.parametrize("kind", [nn.EmbeddingBag, DoubledBag])
def test_a_bag_does_not_add_up_the_bytes_of_its_rows(kind):
    tier(module := kind(10, 8).double().eval(), dtype="bytes")
    with pytest.raises(ts.TierStoreError, match="bytes, which cannot be pooled"):
        module(IDS)


def test_a_subclass_compiles_as_the_whole_model():
    torch.compiler.reset()
    module = Scaled().eval()
    expected = module(IDS)
    tier(module)
    same(torch.compile(module, fullgraph=True, backend="aot_eager")(IDS), expected)


def test_the_model_moves_to_another_device_and_its_tables_stay(other_device):
    model = Mixed()
    expected, store = model(IDS), tier(model)
    model.to(other_device)
    assert {model.head.weight.device.type, model.words.weight.device.type} == {other_device}
    with torch.no_grad():
        scores = model(IDS.to(other_device))
    assert scores.device.type == other_device
    same(scores.cpu(), expected)
    assert np.array_equal(model.plain(IDS), store.gather("plain", IDS))
    assert model.state_dict()["words.weight"].is_cpu
    same(model.cpu()(IDS), expected)


def test_a_model_on_the_meta_device_gives_shapes():
    tier(model := Mixed())
    scores = model.to("meta")(IDS.to("meta"))
    assert (scores.shape, scores.is_meta) == ((2, 2), True)


def test_subclasses_compile_to_one_graph():
    torch.compiler.reset()
    model = Mixed()
    original = copy.deepcopy(model)
    tier(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        for ids in (IDS, IDS[:, :2]):
            same(compiled(ids), original(ids))


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.rand(8, 8))

    def forward(self, rows):
        batch = types.SimpleNamespace(embedding=rows)
        return batch.embedding @ self.matrix


class Projected(Projection):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(10, 8)

    def forward(self, ids):
        return F.embedding(ids, self.items.weight) @ self.matrix


def test_a_dense_matrix_is_not_taken_for_a_table_by_a_word_in_forward():
    model = nn.Sequential(Projected(), Projection()).eval()
    expected = model(IDS)
    assert list(tier(model).tables) == ["0.items"]
    same(model(IDS), expected)

"""What a checkpoint's keys become in a model: ties, scales, parts, buffers and misfits."""

import copy

import pytest

import tierstore as ts
from tests.support import need

torch = need("torch")
from tests.torch.checkpoints import IDS, Model, write  # noqa: E402
from tierstore.torch import tier  # noqa: E402

nn, same = torch.nn, torch.testing.assert_close
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]


@pytest.mark.parametrize("form", ["safetensors", "pt"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions_load_as_torch_loads_them(form, dtype, tmp_path):
    state, original, model = Model().to(dtype).state_dict(), Model(), Model("meta")
    original.load_state_dict(state)
    tier(model, checkpoint=write(form, state, tmp_path))
    same(model.state_dict(), original.state_dict(), atol=0, rtol=0)


def test_quantising_from_a_file_equals_quantising_from_memory(tmp_path):
    original, model = Model(), Model("meta")
    tier(model, checkpoint=write("pt", original.state_dict(), tmp_path), dtype="int4")
    tier(original, dtype="int4")
    assert torch.equal(model(IDS), original(IDS))


def test_tied_tensors_load_under_any_of_their_names_and_stay_tied():
    with torch.device("meta"):
        model = nn.ModuleList([nn.Embedding(10, 4), nn.Embedding(10, 4)])
        model.extend([nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)])
    model[1].weight, model[3].weight = model[0].weight, model[2].weight
    state = {"1.weight": torch.randn(10, 4), "3.weight": torch.randn(4, 4)}
    assert list(tier(model.eval(), checkpoint=state).tables) == ["0"]
    assert model[2].weight is model[3].weight
    same([model[0](IDS), model[2].weight.data], [state["1.weight"][IDS], state["3.weight"]])


def headed(device="cpu", *, tied):
    with torch.device(device):
        model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10), nn.Linear(10, 10))
        model.extend([nn.Linear(10, 10), nn.Linear(10, 10)])
    model[4].weight = model[3].weight
    if tied:
        model[1].weight = model[0].weight
        model[2].weight = model[3].weight = model[4].weight
    return model.eval()


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize("form", ["pt", "distributed", "mapping", "store"])
def test_tied_tensors_that_were_saved_apart_are_refused(form, device, tmp_path):
    state, model, options = headed(tied=False).state_dict(), headed(device, tied=True), {}
    model.append(nn.Embedding(3, 10))
    state["5.weight"] = torch.ones(3, 10)
    if form == "store":
        options["store"] = ts.Store({name: state.pop(f"{name}.weight") for name in "05"})
        state["2.weight"] = state["3.weight"]
    with pytest.raises(ts.TierStoreError, match=r"'0.*'1.weight'.*without that tie"):
        tier(model, checkpoint=write(form, state, tmp_path), **options)


@pytest.mark.parametrize("source", ["store", "save", "mapping"])
def test_tied_tables_are_refused_if_even_their_last_rows_differ(source, tmp_path):
    model = nn.ModuleList([nn.Embedding(20000, 64), nn.Embedding(20000, 64)]).eval()
    model[1].weight = model[0].weight
    rows = torch.randn(20000, 64)

    def load(tables):
        (store := ts.Store(tables)).save(tmp_path / "tables")
        checkpoint = tables if source == "mapping" else tmp_path / "tables"
        return tier(model, store=store) if source == "store" else tier(model, checkpoint=checkpoint)

    with pytest.raises(ts.TierStoreError, match="without that tie"):
        load({"0": rows, "1": torch.cat([rows[:-1], 2 * rows[-1:]])})
    load({"0": rows, "1": rows.clone()})
    assert model[0].weight is model[1].weight
    same(model[1](IDS), rows[IDS])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.pop("rows.weight"), "no 'rows.weight'"),
        (lambda state: state.pop("head.1.bias"), "Missing.*head.1.bias"),
        (lambda state: state.update({"bag.weight": torch.zeros(49, 8)}), r"'bag'.*\[49, 8\]"),
        (lambda state: state.update({"bag.weight": torch.zeros(50, 8).long()}), "'bag'.*int64"),
        (lambda state: state.update({"head.1.bias": torch.zeros(2)}), "head.1.bias"),
        (lambda state: state.pop("head.0.running_mean"), "Missing.*head.0.running_mean"),
        (lambda state: state.update({"head.2.bias": torch.zeros(2)}), "Unexpected.*head.2.bias"),
        (lambda state: state.update({"rows.scale": torch.ones(40)}), "Unexpected.*rows.scale"),
        (lambda state: state.update({"head.1.weight_scale": torch.ones(1)}), "weight_scale"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named_and_changes_nothing(change, cause, tmp_path):
    state, model = Model().state_dict(), Model()
    before = copy.deepcopy(model.state_dict())
    change(state)
    with pytest.raises(ts.TierStoreError, match=cause):
        tier(model, checkpoint=write("safetensors", state, tmp_path))
    assert type(model.bag) is nn.EmbeddingBag
    same(model.state_dict(), before, atol=0, rtol=0)


def test_a_checkpoint_of_a_part_is_refused_by_the_whole_and_loads_into_that_part(tmp_path):
    original, model = Model(), nn.ModuleDict({"base": Model("meta")})
    path = write("safetensors", original.state_dict(), tmp_path)
    with pytest.raises(ts.TierStoreError, match=r'Unexpected.*"bag.weight"'):
        tier(model, checkpoint=path)
    tier(model["base"], checkpoint=path)
    same(model["base"](IDS), original(IDS))


def nested(form, state, beside, folder):
    """Return a training checkpoint with `state` under ``model``."""
    if form == "safetensors":
        return write(form, {f"model.{key}": state[key] for key in state} | beside, folder)
    return write(form, {"model": state} | beside, folder)


@pytest.mark.parametrize("form", ["safetensors", "pt", "distributed", "mapping"])
def test_a_trainers_tensors_beside_the_model_are_left_out(form, tmp_path):
    original, model = Model(), Model("meta")
    beside = {"optimizer.rows.weight.exp_avg": torch.ones(40, 8), "loss": torch.tensor(0.4)}
    tier(model, checkpoint=nested(form, original.state_dict(), beside, tmp_path))
    same(model(IDS), original(IDS))


@pytest.mark.parametrize("form", ["safetensors", "pt", "distributed", "mapping"])
def test_a_trainers_loss_is_not_taken_for_the_models_loss_module(form, tmp_path):
    original, model = Model(), Model()
    original.loss, model.loss = (nn.CrossEntropyLoss(torch.rand(3)) for _ in range(2))
    beside = {"loss": torch.tensor(0.4)}
    tier(model, checkpoint=nested(form, original.state_dict(), beside, tmp_path))
    same(model.state_dict(), original.state_dict())


@pytest.mark.parametrize("form", ["safetensors", "pt", "distributed", "mapping"])
def test_a_table_beside_the_state_of_a_wrapped_model_is_refused(form, tmp_path):
    state = {f"module.{key}": value for key, value in Model().state_dict().items()}
    beside = {"module.rows.weight": state["module.rows.weight"] + 1}
    with pytest.raises(ValueError, match="beside the model's state"):
        tier(Model(), checkpoint=nested(form, state, beside, tmp_path))


@pytest.mark.parametrize("form", ["safetensors", "pt", "distributed", "mapping"])
@pytest.mark.parametrize("key", ["rows", "rows.weight", "rows.weight_scale", "head.1.lora"])
def test_a_part_of_the_model_beside_its_state_is_refused(form, key, tmp_path):
    checkpoint = nested(form, Model().state_dict(), {key: torch.ones(40, 8)}, tmp_path)
    with pytest.raises(ts.TierStoreError, match=key):
        tier(Model(), checkpoint=checkpoint)


@pytest.mark.parametrize("form", ["safetensors", "pt", "distributed", "mapping"])
def test_dense_layers_beside_the_tables_are_not_taken_for_a_trainers(form, tmp_path):
    state = Model().state_dict()
    dense = {key.replace("head", "top"): state.pop(key) for key in list(state) if "head" in key}
    with pytest.raises(ts.TierStoreError, match=r"Missing.*head\.0\.weight"):
        tier(Model(), checkpoint=nested(form, state, dense, tmp_path))


@pytest.mark.parametrize("beside", [{"rows": "newer.npy"}, {"state_dict": Model().state_dict()}])
def test_a_file_or_a_second_state_beside_the_model_is_refused(beside):
    with pytest.raises(ts.TierStoreError, match="beside the model's state"):
        tier(Model(), checkpoint={"model": Model().state_dict()} | beside)


def test_two_models_in_one_checkpoint_are_not_guessed_between():
    state = nn.ModuleDict({"student": Model(), "teacher": Model()}).state_dict()
    with pytest.raises(ts.TierStoreError, match=r"student.bag.weight.*teacher"):
        tier(Model("meta"), checkpoint=state)


@pytest.mark.parametrize("form", ["safetensors", "pt", "distributed"])
@pytest.mark.parametrize("scales", [None, (), (40, 1)])
def test_float8_rows_keep_their_bits_and_their_scales(form, scales, tmp_path):
    state = {"weight": torch.randn(40, 8).to(torch.float8_e4m3fn)}
    if scales is not None:
        state["weight_scale"] = torch.rand(scales)
    path = write(form, state, tmp_path)
    for dtype in (None, "fp32"):
        model = nn.Embedding(40, 8, device="meta").eval()
        assert tier(model, checkpoint=path, dtype=dtype).tables["weight"].dtype == (dtype or "fp8")
        assert torch.equal(
            model(IDS), (state["weight"].float() * state.get("weight_scale", 1))[IDS]
        )


@pytest.mark.parametrize("scales", [torch.ones(5, 2), torch.full((40, 1), 120, dtype=torch.uint8)])
def test_scales_that_cannot_be_applied_are_refused(scales):
    state = {"weight": torch.ones(40, 8).to(torch.float8_e4m3fn), "weight_scale_inv": scales}
    with pytest.raises(ts.TierStoreError, match=rf"'weight_scale_inv' are {scales.dtype} \["):
        tier(nn.Embedding(40, 8), checkpoint=state)


@pytest.mark.parametrize("form", ["safetensors", "pt", "index"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_split_table_loads_if_all_its_parts_are_there(form, dtype, tmp_path):
    original, model = Model(), Model("meta")
    state = original.state_dict()
    rows = state.pop("rows.weight").to(dtype)
    state |= {f"rows.shard_{n}.weight": part.clone() for n, part in enumerate(rows.split(3))}
    for lost, cause in ((5, "rows.shard_6.weight"), (13, r"\[40, 8\].*\[39, 8\]")):
        with pytest.raises(ts.TierStoreError, match=cause):
            tier(model, checkpoint={k: v for k, v in state.items() if f"_{lost}." not in k})
    tiers = [ts.Tier("dram", "20%"), ts.Tier("flash", in_place=True)]
    tier(model, checkpoint=write(form, state, tmp_path), tiers=tiers)
    assert torch.equal(model.rows(torch.arange(40)), rows.float())


def test_fp8_rows_come_from_floats_and_from_a_float8_module():
    rows = torch.randn(40, 8)
    narrow = rows.to(torch.float8_e4m3fn)
    rounded, kept = (nn.Embedding.from_pretrained(weight) for weight in (rows, narrow))
    stores = tier(rounded, dtype="fp8"), tier(kept)
    assert [store.tables["weight"].dtype for store in stores] == ["fp8", "bytes"]
    same(rounded(IDS), rows[IDS], rtol=1 / 16, atol=1e-4)
    same([kept(IDS), kept.state_dict()["weight"]], [narrow[IDS], narrow], rtol=0, atol=0)


class Scaling(nn.Embedding):
    def __init__(self):
        super().__init__(10, 4)
        self.register_buffer("scale", torch.arange(4.0), persistent=False)

    def forward(self, ids):
        return super().forward(ids) * self.scale


class ResetScaling(Scaling):
    def reset_parameters(self):
        super().reset_parameters()
        if hasattr(self, "scale"):
            self.scale.copy_(torch.arange(4.0))


def test_a_non_persistent_buffer_is_recomputed_or_named():
    original = Scaling()
    with torch.device("meta"):
        reset, lost = ResetScaling().eval(), Scaling().eval()
    tier(reset, checkpoint=original.state_dict())
    same(reset(IDS), original(IDS))
    assert list(reset.state_dict()) == ["weight"]
    with pytest.raises(ts.TierStoreError, match=r"'scale' is a non-persistent.*reset_parameters"):
        tier(lost, checkpoint=original.state_dict())


@pytest.mark.parametrize("argument", ["store", "checkpoint"])
def test_a_non_persistent_buffer_is_recomputed_for_stored_tables_too(argument, tmp_path):
    expected = (original := Scaling().eval())(IDS)
    (store := tier(original)).save(tmp_path / "tables")
    with torch.device("meta"):
        model = ResetScaling().eval()
    tier(model, **{argument: store if argument == "store" else tmp_path / "tables"})
    same(model(IDS), expected)


@pytest.mark.parametrize(
    "mask", [torch.ones(8, device="meta"), [{"a": torch.ones(8, device="meta")}]]
)
def test_a_plain_tensor_that_stays_on_the_meta_device_is_refused(mask):
    model = Model("meta")
    model.head.mask = mask
    with pytest.raises(ts.TierStoreError, match=r"'head.mask' is on the meta device"):
        tier(model, checkpoint=Model().state_dict())
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("form", ["safetensors", "pt"])
def test_a_file_of_tables_alone_leaves_the_rest_as_it_is(form, tmp_path):
    original, model = Model(), Model()
    model.head.load_state_dict(original.head.state_dict())
    tables = {key: value for key, value in original.state_dict().items() if "head" not in key}
    with pytest.raises(ts.TierStoreError, match=r"'head.0.weight' is on the meta device"):
        tier(Model("meta"), checkpoint=write(form, tables, tmp_path))
    tier(model, checkpoint=write(form, tables, tmp_path))
    same(model(IDS), original(IDS))

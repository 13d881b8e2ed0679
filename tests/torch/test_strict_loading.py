"""``tier(checkpoint=)`` gives what a strict ``load_state_dict`` gives, or raises as that does."""

import copy
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tierstore as ts
from tests.support import need

torch = need("torch")
tier = need("tierstore.torch").tier
nn, same = torch.nn, torch.testing.assert_close
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
IDS = torch.tensor([[3, 1, 4], [1, 5, 9]])


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.rand(1, device="cpu").item()

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]

    def forward(self, rows):
        return rows * self.gain


def build(device="cpu", last=lambda: nn.Linear(8, 2)):
    with torch.device(device):
        model = nn.Sequential(nn.EmbeddingBag(20, 8), nn.BatchNorm1d(8), Gain(), last())
        model[1].running_mean += torch.rand(8)
        model.register_buffer("count", torch.tensor([7], dtype=torch.uint32))
    return model.eval()


def described(model):
    return [*map(id, model.modules()), *map(id, model.parameters()), *map(type, model.modules())]


KEYS = list(build().state_dict())
DAMAGE = st.tuples(
    st.sampled_from(["drop", "add", "rename", "retype", "reshape", "replace"]),
    st.sampled_from(KEYS),
    st.sampled_from(["0.scale", "0.weight_scale", "1.gamma", "2.gain", "4.bias", "x", *KEYS]),
    st.sampled_from(["float16", "bfloat16", "float64", "float8_e4m3fn", "int32", "bool"]),
)


@settings(max_examples=60)
@given(
    damages=st.lists(DAMAGE, max_size=2),
    device=st.sampled_from(["cpu", "meta"]),
    in_file=st.booleans(),
)
def test_a_damaged_state_dict_loads_as_torch_loads_it(damages, device, in_file, tmp_path_factory):
    torch.manual_seed(0)
    state = build().state_dict()
    for kind, key, other, dtype in damages:
        value = state.get(key)
        if kind in ("drop", "rename"):
            state.pop(key, None)
        if kind in ("add", "rename") and value is not None:
            state[other] = copy.deepcopy(value)
        elif kind == "replace":
            state[key] = 3
        elif kind in ("retype", "reshape") and torch.is_tensor(value):
            state[key] = value.to(getattr(torch, dtype)) if kind == "retype" else value[None]
    checkpoint = tmp_path_factory.mktemp("damaged") / "model.pt" if in_file else state
    torch.save(state, checkpoint if in_file else io.BytesIO())
    stock, model = build(), build(device)
    try:
        stock.load_state_dict(copy.deepcopy(state))
        fits = state["0.weight"].is_floating_point()  # codes are not taken for a table's values
    except Exception:
        fits = False
    if fits:
        with tier(model, checkpoint=checkpoint, interval_seconds=None):
            same(model.state_dict(), stock.state_dict(), atol=0, rtol=0)
            same(model(IDS), stock(IDS))
    else:
        before, values = described(model), copy.deepcopy(model.state_dict())
        with pytest.raises(ts.TierStoreError):
            tier(model, checkpoint=checkpoint)
        assert described(model) == before
        same(model.state_dict(), values, atol=0, rtol=0)


def quantised():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 2)))


def normalised():
    return nn.utils.parametrizations.weight_norm(nn.Linear(8, 2))


def normalised_in_the_old_way():
    return nn.utils.weight_norm(nn.Linear(8, 2))


class Recurrent(nn.GRU):
    def __init__(self):
        super().__init__(8, 2)

    def forward(self, rows):
        return super().forward(rows)[0]


@pytest.mark.parametrize(
    ("saved", "built", "device"),
    [
        (quantised, quantised, "cpu"),
        (normalised_in_the_old_way, normalised, "meta"),
        (normalised_in_the_old_way, normalised_in_the_old_way, "meta"),
        (Recurrent, Recurrent, "meta"),
    ],
)
def test_a_layer_that_loads_itself_is_loaded_or_left_as_it_was(saved, built, device, tmp_path):
    original, model = build(last=saved), build(device, built)
    torch.save(original.state_dict(), path := tmp_path / "model.pt")
    before = model(IDS) if device == "cpu" else None
    with pytest.raises(ts.TierStoreError, match="nonesuch"):
        tier(model, checkpoint=path, policy="nonesuch")
    assert before is None or torch.equal(model(IDS), before)
    tier(model, checkpoint=path)
    path.write_bytes(b"")
    same(model(IDS), original(IDS))


def test_load_hooks_may_rename_and_change_a_table(tmp_path):
    def upgrade(module, state, *_):
        state["0.weight"] = state.pop("old.weight").mul_(2)

    state, stock, model = build().state_dict(), build(), build("meta")
    state["old.weight"] = state.pop("0.weight")
    torch.save(state, tmp_path / "model.pt")
    for each in (stock, model):
        each.register_load_state_dict_pre_hook(upgrade)
    stock.load_state_dict(state)
    tier(model, checkpoint=tmp_path / "model.pt")
    same(model(IDS), stock(IDS))


def test_a_hook_that_writes_to_the_loaded_table_is_not_lost_silently():
    def double(module, keys):
        module.weight.data *= 2

    (model := build())[0].register_load_state_dict_post_hook(double)
    with pytest.raises(ts.TierStoreError, match="does not fit"):
        tier(model, checkpoint=build().state_dict())


def test_a_hook_cannot_excuse_a_tensor_that_has_no_value():
    state, model = build().state_dict(), build("meta")
    del state["3.bias"]
    model.register_load_state_dict_post_hook(lambda module, keys: keys.missing_keys.clear())
    with pytest.raises(ts.TierStoreError, match=r"'3.bias' was on the meta device"):
        tier(model, checkpoint=state)

"""Tables and dense layers from files, into a model on the meta device."""

import argparse
import copy
import io
import json
import os
import pickle
import resource
import sys
import zipfile
from fractions import Fraction

import numpy as np
import pytest

import tierstore as ts
from tests.processes import run_python
from tests.support import missing, need

torch = need("torch")
tier, save_file = need("tierstore.torch").tier, need("safetensors.torch").save_file
nn, same = torch.nn, torch.testing.assert_close
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]
IDS = torch.tensor([[3, 1, 4], [1, 5, 9]])


class Model(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        with torch.device(device):
            self.bag, self.rows = nn.EmbeddingBag(50, 8), nn.Embedding(40, 8)
            self.head = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 1))
        self.eval()

    def forward(self, ids):
        return self.head(self.bag(ids) + self.rows(ids).sum(1))


def write(form, state, folder):
    path = folder / "model.pt"
    if form == "safetensors":
        save_file(state, path := folder / "model.safetensors")
    elif form == "shards":
        for number, keys in enumerate([list(state)[:1], list(state)[1:]]):
            save_file({key: state[key] for key in keys}, folder / f"part-{number}.safetensors")
        (folder / "index.json").write_text("{}")
        return folder
    elif form == "npy":
        for key, tensor in state.items():
            np.save(folder / f"{key}.npy", tensor.numpy())
        return str(folder)
    elif form == "training":
        torch.save({"epoch": 3, "loss": np.float64(0.4), "state_dict": state}, path)
    elif form == "wrapped":
        torch.save({f"module._orig_mod.{key}": tensor for key, tensor in state.items()}, path)
    elif form == "prefixed":
        torch.save(
            {"args": argparse.Namespace(), "app": {f"net.{k}": state[k] for k in state}}, path
        )
    elif form in ("index", "index file", "pickled index"):
        stem, suffix = ("pytorch_model", "bin") if "pickled" in form else ("model", "safetensors")
        save = torch.save if "pickled" in form else save_file
        stale = {key: tensor + 1 for key, tensor in state.items()}
        places = {key: f"{stem}-{int('head' in key)}.{suffix}" for key in state}
        for name in {*places.values(), f"{stem}-stale.{suffix}", f"{stem}.fp16.{suffix}"}:
            save({k: (state if places[k] == name else stale)[k] for k in state}, folder / name)
        torch.save(Fraction(1, 3), folder / "training_args.bin")
        (path := folder / f"{stem}.{suffix}.index.json").write_text(
            json.dumps({"weight_map": places})
        )
        return path if form == "index file" else folder
    elif form in ("model.safetensors", "pytorch_model.bin"):
        (torch.save if "bin" in form else save_file)(state, folder / form)
        if "bin" not in form:
            save_file({k: t + 1 for k, t in state.items()}, folder / "model.fp16.safetensors")
        torch.save(Fraction(1, 3), folder / "training_args.bin")
        return folder
    elif form == "distributed":
        need("torch.distributed.checkpoint").save({"model": state, "step": 3}, checkpoint_id=folder)
        return folder
    elif form == "deflated":
        torch.save(state, plain := io.BytesIO())
        with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
    elif form == "mapping":
        return state
    else:
        torch.save(state, path, _use_new_zipfile_serialization=form == "pt")
    return path


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize(
    "form",
    [
        *("safetensors", "shards", "npy", "pt", "old pt", "training", "wrapped", "mapping"),
        *("prefixed", "index", "index file", "pickled index", "distributed", "deflated"),
        *("model.safetensors", "pytorch_model.bin"),
    ],
)
def test_every_form_gives_the_saved_models_scores(form, device, tmp_path):
    original, model = Model(), Model(device)
    tier(model, checkpoint=write(form, original.state_dict(), tmp_path))
    for file in tmp_path.iterdir():
        file.write_bytes(b"")  # nothing may still be read from there
    same(model(IDS), original(IDS))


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


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, lambda a: a.astype(">f4")])
def test_a_lone_array_is_the_only_table_or_the_one_it_is_named_for(convert, tmp_path):
    rows = torch.randn(40, 8)
    np.save(tmp_path / "vectors.npy", convert(rows.numpy()))
    alone, model = nn.Embedding(40, 8, device="meta").eval(), Model()
    kept = model.bag(IDS)
    tier(alone, checkpoint=tmp_path / "vectors.npy")
    tier(model, checkpoint={"rows": tmp_path / "vectors.npy"})
    same([alone(IDS), model.rows(IDS), model.bag(IDS)], [rows[IDS], rows[IDS], kept])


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


@pytest.mark.parametrize("form", ["safetensors", "npy", "pt"])
def test_an_in_place_tier_serves_from_the_file(form, tmp_path):
    original, model = Model(), Model("meta")
    tiers = [ts.Tier("dram", "20%"), ts.Tier("file", in_place=True)]
    store = tier(model, checkpoint=write(form, original.state_dict(), tmp_path), tiers=tiers)
    for _ in range(2):
        same(model(IDS), original(IDS))
        store.rebalance()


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


@pytest.mark.parametrize(
    ("checkpoint", "cause"),
    [("absent.pt", "absent.pt"), (7, "int"), ({"rosw": np.zeros((40, 8))}, "rosw")],
)
def test_a_mistaken_argument_is_named(checkpoint, cause):
    with pytest.raises(ts.TierStoreError, match=cause):
        tier(Model(), checkpoint=checkpoint)


@pytest.mark.parametrize("form", ["safetensors", "npy", "pt", "old pt"])
@pytest.mark.parametrize("share", [0, 0.02, 0.9])
def test_a_truncated_file_is_named(form, share, tmp_path):
    checkpoint = write(form, Model().state_dict(), tmp_path)
    file = min(tmp_path.iterdir())
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * share)])
    with pytest.raises(ts.TierStoreError, match=file.name):
        tier(Model("meta"), checkpoint=checkpoint)


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({**Model().state_dict(), "note": Marker()}, tmp_path / "model.pt")
    np.save(tmp_path / "rows.npy", np.array([Marker()]), allow_pickle=True)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Marker()))
    for checkpoint in (tmp_path / "model.pt", {"rows": tmp_path / "rows.npy"}, tmp_path):
        with pytest.raises(ts.TierStoreError, match=r"(model\.pt|metadata).*io.open|rows\.npy"):
            tier(Model(), checkpoint=checkpoint)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_of_a_part_is_refused_by_the_whole_and_loads_into_that_part(tmp_path):
    original, model = Model(), nn.ModuleDict({"base": Model("meta")})
    path = write("safetensors", original.state_dict(), tmp_path)
    with pytest.raises(ts.TierStoreError, match=r'Unexpected.*"bag.weight"'):
        tier(model, checkpoint=path)
    tier(model["base"], checkpoint=path)
    same(model["base"](IDS), original(IDS))


def test_two_models_in_one_checkpoint_are_not_guessed_between():
    state = nn.ModuleDict({"student": Model(), "teacher": Model()}).state_dict()
    with pytest.raises(ts.TierStoreError, match=r"student.bag.weight.*teacher"):
        tier(Model("meta"), checkpoint=state)


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ("[", "not an index"),
        ('{"hidden_size": 8}', "not an index"),
        ('{"weight_map": {"bag.weight": "gone.safetensors"}}', "gone.safetensors"),
        ('{"weight_map": {"bag.weight": "../model.safetensors"}}', "not a shard in its folder"),
        ('{"weight_map": {"other": "model.safetensors"}}', "'other' in model.safetensors"),
    ],
)
def test_a_broken_index_is_named(index, cause, tmp_path):
    write("safetensors", (original := Model()).state_dict(), tmp_path)
    (path := tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(ts.TierStoreError, match=cause):
        tier(Model("meta"), checkpoint=path)
    tier(model := Model("meta"), checkpoint=tmp_path)  # the whole file comes before any index
    same(model(IDS), original(IDS))


def test_a_distributed_table_is_read_shard_by_shard(tmp_path, monkeypatch):
    dcp, rows = need("torch.distributed.checkpoint"), torch.randn(50, 8)
    corners = {"a": (0, 0), "b": (0, 4), "c": (20, 0)}
    shards = {"a": rows[:20, :4].clone(), "b": rows[:20, 4:].clone(), "c": rows[20:].clone()}
    dcp.save(shards, checkpoint_id=tmp_path)
    # Describe them as three ranks would have: as the parts of one tensor.
    saved = dcp.FileSystemReader(tmp_path).read_metadata()
    chunks = [dcp.ChunkStorageMetadata(torch.Size(corners[k]), shards[k].shape) for k in shards]
    whole = dcp.TensorStorageMetadata(saved.state_dict_metadata["a"].properties, rows.shape, chunks)
    places = {
        dcp.metadata.MetadataIndex("weight", corners[index.fqn]): place
        for index, place in saved.storage_data.items()
    }
    metadata = dcp.Metadata({"weight": whole}, storage_data=places)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    monkeypatch.setattr("tierstore._store.table._CHUNK_BYTES", 8 * 32)
    tier(model := nn.Embedding(50, 8, device="meta").eval(), checkpoint=tmp_path)
    assert torch.equal(model(torch.arange(50)), rows)
    chunks.pop(1)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(ts.TierStoreError, match="do not cover"):
        tier(nn.Embedding(50, 8, device="meta"), checkpoint=tmp_path)


def test_a_pt_file_larger_than_memory_is_served(tmp_path):
    if sys.platform != "linux":
        missing("Linux")
    with torch.serialization.skip_data():  # leaves a hole in the file
        torch.save({"weight": torch.empty(1 << 18, 1 << 10)}, tmp_path / "model.pt")
    model = nn.Embedding(1 << 18, 1 << 10, device="meta").eval()
    tiers = [ts.Tier("dram", "1MiB"), ts.Tier("file", in_place=True)]
    tier(nn.Embedding(4, 1 << 10), tiers=tiers)  # compiles
    with open("/proc/self/status") as status:
        used = next(1024 * int(line.split()[1]) for line in status if line.startswith("VmData"))
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 29), limits[1]))
    try:
        with pytest.raises(RuntimeError, match="mmap"):
            torch.load(tmp_path / "model.pt", mmap=True)
        tier(model, checkpoint=tmp_path / "model.pt", tiers=tiers)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
    assert model(torch.tensor((1 << 18) - 1)).eq(0).all()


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


STREAM = """
import pathlib, re, sys, torch
from tierstore.torch import tier

def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

with tier(small := torch.nn.Embedding(4, 64).eval(), dtype="int4"):
    small(torch.tensor(0))
before = peak_bytes()
for path in pathlib.Path(sys.argv[1]).iterdir():
    model = torch.nn.Embedding(1 << 20, 64, _weight=torch.empty(1 << 20, 64, device="meta"))
    with tier(model.eval(), checkpoint=path, dtype="int4"):
        assert model(torch.tensor((1 << 20) - 1)).eq(2).all()
print(peak_bytes() - before)
"""


def test_a_table_is_never_in_memory_whole(tmp_path):
    if sys.platform != "linux":
        missing("Linux")
    rows = torch.full((1 << 20, 64), 2.0)
    for form in ("safetensors", "npy", "pt"):
        write(form, {"weight": rows}, tmp_path)
    grown = int(run_python(STREAM, tmp_path))
    for file in tmp_path.iterdir():
        file.unlink()
    assert grown < 0.6 * rows.nbytes


@pytest.mark.parametrize("form", ["safetensors", "pt"])
def test_a_file_of_tables_alone_leaves_the_rest_as_it_is(form, tmp_path):
    original, model = Model(), Model()
    model.head.load_state_dict(original.head.state_dict())
    tables = {key: value for key, value in original.state_dict().items() if "head" not in key}
    with pytest.raises(ts.TierStoreError, match=r"'head.0.weight' is on the meta device"):
        tier(Model("meta"), checkpoint=write(form, tables, tmp_path))
    tier(model, checkpoint=write(form, tables, tmp_path))
    same(model(IDS), original(IDS))


def test_a_file_that_is_written_during_the_load_is_named(tmp_path):
    model, path = Model("meta"), write("pt", Model().state_dict(), tmp_path)
    model.register_load_state_dict_post_hook(lambda *_: os.utime(path, (0, 0)))
    with pytest.raises(ts.TierStoreError, match=r"model.pt changed while"):
        tier(model, checkpoint=path)

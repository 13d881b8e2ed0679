"""Each kind of checkpoint file, whole and damaged."""

import os
import pickle
import resource
import sys

import numpy as np
import pytest

import tierstore as ts
from tests.processes import run_python
from tests.support import missing, need

torch = need("torch")
from tests.torch.checkpoints import IDS, Model, write  # noqa: E402
from tierstore.torch import tier  # noqa: E402

nn, same = torch.nn, torch.testing.assert_close
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]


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


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, lambda a: a.astype(">f4")])
def test_a_lone_array_is_the_only_table_or_the_one_it_is_named_for(convert, tmp_path):
    rows = torch.randn(40, 8)
    np.save(tmp_path / "vectors.npy", convert(rows.numpy()))
    alone, model = nn.Embedding(40, 8, device="meta").eval(), Model()
    kept = model.bag(IDS)
    tier(alone, checkpoint=tmp_path / "vectors.npy")
    tier(model, checkpoint={"rows": tmp_path / "vectors.npy"})
    same([alone(IDS), model.rows(IDS), model.bag(IDS)], [rows[IDS], rows[IDS], kept])


@pytest.mark.parametrize("form", ["safetensors", "npy", "pt"])
def test_an_in_place_tier_serves_from_the_file(form, tmp_path):
    original, model = Model(), Model("meta")
    tiers = [ts.Tier("dram", "20%"), ts.Tier("file", in_place=True)]
    store = tier(model, checkpoint=write(form, original.state_dict(), tmp_path), tiers=tiers)
    for _ in range(2):
        same(model(IDS), original(IDS))
        store.rebalance()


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


def test_a_file_that_is_written_during_the_load_is_named(tmp_path):
    model, path = Model("meta"), write("pt", Model().state_dict(), tmp_path)
    model.register_load_state_dict_post_hook(lambda *_: os.utime(path, (0, 0)))
    with pytest.raises(ts.TierStoreError, match=r"model.pt changed while"):
        tier(model, checkpoint=path)

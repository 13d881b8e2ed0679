"""A whole model in one save."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import tierstore as ts
from tests.stores import two_tiers
from tests.support import need

torch = need("torch")
nn = torch.nn
from tests.torch.saved_models import IDS, Model, Odd, Version, own  # noqa: E402
from tierstore.torch import attach, save, store_of, tier  # noqa: E402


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

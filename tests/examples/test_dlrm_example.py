"""The example DLRM against a batch that the original PyTorch model recorded."""

import numpy as np
import pytest

import tierstore as ts
from tests.support import data, need

torch, dlrm = need("torch"), need("examples.dlrm")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated"),
]


@torch.inference_mode()
def errors(model, folder):
    """Return the largest differences from the recorded pooled rows, and from the scores."""
    batch = {name: torch.from_numpy(array) for name, array in np.load(folder / "batch.npz").items()}
    pooled = model.sparse(batch["indices"], [None] * len(batch["indices"]))
    scores = model.dense(batch["dense"], pooled).flatten() - batch["scores"].flatten()
    return (torch.cat(pooled, dim=1) - batch["pooled"]).abs().max(), scores.abs().max()


def test_pooled_rows_and_scores_match_before_and_after_migrations():
    folder = data("dlrm-reference")
    tiers = [ts.Tier("dram", "10%"), ts.Tier("cxl", emulated=True)]
    model, store = dlrm.load(
        folder / "model.safetensors", tiers=tiers, policy="frequency", interval_seconds=None
    )
    first = np.concatenate([store.placement(table) for table in store.tables])
    for _ in range(4):
        assert max(errors(model, folder)) < 1e-5
        store.rebalance()
    assert (np.concatenate([store.placement(table) for table in store.tables]) != first).any()


@pytest.mark.parametrize(
    ("tables", "dense", "bound"),
    [
        ("int8", "fp32", 1e-3),
        ("int4", "fp32", 1e-2),
        ("fp32", "bf16", 1e-2),
        ("fp32", "int8", 2e-2),
    ],
)
def test_lower_precisions_take_effect_and_stay_close(tables, dense, bound):
    folder = data("dlrm-reference")
    model, _ = dlrm.load(folder / "model.safetensors", dtype=tables)
    model.convert_dense(dense)
    assert 1e-6 < errors(model, folder)[1] < bound


def test_the_script_scores_a_training_checkpoint_alike_with_and_without_the_pipeline(
    tmp_path, capsys
):
    model = dlrm.DLRM([300, 7, 1000], [5, 16, 8], [16, 1])
    saved = {"epoch": 1, "train_loss": np.float64(0.5), "state_dict": model.state_dict()}
    torch.save(saved, tmp_path / "model.pt")
    scores = torch.cat([model(*batch) for batch in dlrm.requests(model, 5, 3, 256, 20)])
    threads = torch.get_num_threads()
    for flags in ([], ["--pipeline"]):
        dlrm.main([str(tmp_path / "model.pt"), "--batches", "3", *flags])
        torch.set_num_threads(threads)
        printed = capsys.readouterr().out.splitlines()[0].split()[-1]
        assert float(printed) == pytest.approx(scores.mean().item(), abs=1e-5)


def test_the_script_names_a_file_that_is_no_dlrm(tmp_path, capsys):
    torch.save({"weight": torch.zeros(2, 2)}, tmp_path / "other.pt")
    with pytest.raises(SystemExit, match="2"):
        dlrm.main([str(tmp_path / "other.pt")])
    assert "not a DLRM checkpoint" in capsys.readouterr().err

"""A small model, and its state dict in each kind of file."""

import argparse
import io
import json
import zipfile
from fractions import Fraction

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from tests.support import need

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

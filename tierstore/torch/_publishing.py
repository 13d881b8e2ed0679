"""``save_pretrained`` for a tiered model: tables are streamed, and transformers saves the rest."""

import inspect
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from tierstore._base.errors import UnsupportedError
from tierstore.torch._state import without_tables
from tierstore.torch._tensors import SAFETENSORS_DTYPES
from tierstore.torch._weight import DeferredTable

_DTYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}


def save_pretrained(model: Any, *arguments: Any, **options: Any) -> None:
    """Save as transformers does, with each table in a shard that is written a chunk at a time."""
    from transformers.core_model_loading import revert_weight_conversion

    stock = type(model).save_pretrained
    call = inspect.signature(stock).bind(model, *arguments, **options)
    named = call.arguments
    state = model.state_dict() if named.get("state_dict") is None else named["state_dict"]
    tables = {key: value for key, value in state.items() if isinstance(value, DeferredTable)}
    folder = Path(named["save_directory"])
    is_adapter = getattr(model, "_hf_peft_config_loaded", False)
    if is_adapter or not tables or folder.is_file() or not named.get("is_main_process", True):
        return stock(*call.args, **call.kwargs)
    if named.get("push_to_hub") or named.get("distributed_checkpoint"):
        raise UnsupportedError(
            "a tiered model is saved only to a folder; use model.push_to_hub to upload it"
        )
    named["state_dict"] = {key: value for key, value in state.items() if key not in tables}
    # Of the keys that share a table, the one that transformers would load the others from.
    tied = model.all_tied_weights_keys
    kept = {key: table for key, table in tables.items() if tied.get(key) not in tables}
    variant = f".{named['variant']}" if named.get("variant") else ""
    whole, index = f"model{variant}.safetensors", f"model.safetensors.index{variant}.json"
    folder.mkdir(parents=True, exist_ok=True)
    # The folder may be the one that the tables are read from, so it changes only at the end.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        named["save_directory"] = new = Path(scratch)
        with without_tables():
            stock(*call.args, **call.kwargs)
        if (new / whole).exists():  # it would be loaded in place of the index
            (new / whole).rename(new / f"model{variant}-00001-of-00001.safetensors")
        for number, (key, table) in enumerate(kept.items(), 1):
            parts = {key: torch.empty(table.shape, dtype=table.dtype, device="meta")}
            if named.get("save_original_format", True):
                parts = revert_weight_conversion(model, parts)
            shard = f"model{variant}-table-{number:05}-of-{len(kept):05}.safetensors"
            _write(new / shard, table, parts)
        _write_index(new / index, sorted(new.glob("model*.safetensors")), model.num_parameters())
        shards = rf"model{re.escape(variant)}((-table)?-\d{{5}}-of-\d{{5}})?\.safetensors"
        old = set(os.listdir(folder)) - set(os.listdir(new))
        for file in sorted(new.iterdir(), key=lambda file: file.name == index):
            file.replace(folder / file.name)
        for name in filter(re.compile(shards).fullmatch, old):
            (folder / name).unlink()


def _write(path: Path, table: DeferredTable, parts: Mapping[str, Tensor]) -> None:
    """Write a safetensors file of a table, whose `parts` are views of a matrix of its shape."""
    dim, size, header = table.shape[1], table.dtype.itemsize, dict[str, Any]()
    for key, part in parts.items():
        if part.shape[1:] != (dim,) or not part.is_contiguous():
            raise UnsupportedError(
                f"{key!r} is not a range of rows; pass save_original_format=False"
            )
        start = part.storage_offset() * size
        header[key] = {
            "dtype": _DTYPE_NAMES[table.dtype],
            "shape": list(part.shape),
            "data_offsets": [start, start + part.nbytes],
        }
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start, stop in table.source.table.form.chunks():
            file.write(table.read(start, stop).view(torch.uint8).numpy())


def _write_index(path: Path, shards: list[Path], parameters: int) -> None:
    places: dict[str, str] = {}
    for shard in shards:
        with safetensors.safe_open(shard, framework="np") as opened:
            places |= dict.fromkeys(opened.keys(), shard.name)
    sizes = {"total_parameters": parameters, "total_size": sum(s.stat().st_size for s in shards)}
    path.write_text(json.dumps({"metadata": sizes, "weight_map": places}, indent=2, sort_keys=True))

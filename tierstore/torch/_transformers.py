"""Have transformers load and save all of a model but its tables.

To load, it is given a matrix of no rows for each part of a table. So it renames, joins, converts,
ties and places them by its own rules, and reads nothing. transformers is an extra and is slow to
import, so each function imports what it needs.
"""

import contextlib
import inspect
import json
import os
import re
import tempfile
import threading
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from tierstore._base.errors import InvalidValueError, MissingExtraError, UnsupportedError
from tierstore.torch._checkpoints import StateDict
from tierstore.torch._loading import Versions, like, refused_as_unfit
from tierstore.torch._state import slots, without_tables
from tierstore.torch._survey import Survey, refusal
from tierstore.torch._tensors import (
    SAFETENSORS_DTYPES,
    DeferredTensor,
    SplitMatrix,
    are_equal,
    intended_device,
)
from tierstore.torch._weight import DeferredTable

_DTYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}
ONE_LOAD = threading.RLock()
"""While it loads a model, transformers changes torch's default dtype and its initialisers."""
Choose = Callable[[nn.Module], Survey]


def check_installed() -> None:
    """Raise if transformers is missing, or is too old to load in this way."""
    try:
        from transformers.modeling_utils import LoadStateDictConfig  # noqa: F401
    except ImportError as error:
        raise MissingExtraError(
            "this needs transformers 5.27 or later: pip install 'tierstore[transformers]'"
        ) from error


class _ReadOnce(DeferredTensor):
    """Is read as a slice of safetensors is, so the state dict keeps nothing that was loaded."""

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def take_tables(
    model: Any, state: StateDict, config: Any, choose: Choose, stored: Container[str]
) -> tuple[Survey, Versions]:
    """Choose the tables, and leave matrices of no rows for them in the model and in `state`."""
    sources, converted = _sources(model, state, config)
    with contextlib.ExitStack() as ties:
        # transformers ties two tensors once it has read them, unless it finds that they differ.
        for target, source in list(model.all_tied_weights_keys.items()):
            path, _, name = target.rpartition(".")
            held = slots(model.get_submodule(path), name)
            tensor = model.get_parameter_or_buffer(source)
            if target not in sources or tensor.dim() != 2:
                is_tied = True
            elif source in sources:
                is_tied = are_equal(SplitMatrix(sources[source]), SplitMatrix(sources[target]))
            else:
                is_tied = source.removesuffix(".weight") not in stored
            if is_tied:
                ties.callback(held.__setitem__, name, held[name])
            else:
                del model.all_tied_weights_keys[target]
            held[name] = tensor if is_tied else _blank(tensor, len(tensor))
        survey = choose(model)
    versions: Versions = {name: {} for name in survey.tables}
    for name, members in survey.tables.items():
        blank = _blank(members[0].tensors()["weight"], 0)
        blank._is_hf_initialized = True
        for member, key in ((m, key) for m in members for key in m.keys("weight")):
            if key in converted:
                reason = "transformers converts its rows as it loads them"
                raise refusal(member.module, member.paths[0], reason)
            if key in sources:
                versions[name][key] = {"weight": SplitMatrix(sources[key])}
            for saved, part in sources.get(key, {key: blank}).items():
                state[saved] = torch.empty(blank.shape, dtype=part.dtype, device="cpu")
            slots(member.module, member.attribute)[member.attribute] = blank
    for key, value in state.items():
        if isinstance(value, Tensor):  # transformers would keep the caller's own tensors
            read = value.read if isinstance(value, DeferredTensor) else value.detach().clone
            state[key] = _ReadOnce(value.shape, value.dtype, read, None)
    return survey, versions


def place_anew(model: Any, config: Any, options: Mapping[str, Any]) -> None:
    """Replace a device map that transformers chose while the model still had its tables."""
    from transformers.modeling_utils import _get_device_map

    wanted = options.get("device_map")
    if wanted in ("auto", "balanced", "balanced_low_0", "sequential"):
        config.device_map.clear()
        devices = _get_device_map(model, wanted, options.get("max_memory"), config.hf_quantizer)
        config.device_map.update(devices)


def load(
    model: Any, state: StateDict, choose: Choose, stored: Container[str]
) -> tuple[Survey, Versions, bool]:
    """Do as `_loading.load` does, for a model of transformers that is built already."""
    check_installed()
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig

    kinds = model.named_parameters, model.named_buffers
    devices = {k: intended_device(t) for named in kinds for k, t in named(remove_duplicate=False)}
    config = LoadStateDictConfig(
        dtype=model.dtype,
        dtype_plan=model._get_dtype_plan(model.dtype),
        weight_mapping=get_model_conversion_mapping(model),
        device_map=devices if any(device.type != "cpu" for device in devices.values()) else None,
    )
    frozen = [k for k, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad]
    # transformers makes these anew, and leaves garbage in those that its initialiser does not know.
    unsaved = dict(model.named_non_persistent_buffers(remove_duplicate=False))
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
    survey, versions = take_tables(model, state, config, choose, stored)
    is_alone = all(isinstance(v, Tensor) and v.shape[:1] == (0,) for v in state.values())
    if is_alone and not (stored or state.beside):
        return survey, versions, True
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    with ONE_LOAD, refused_as_unfit(model), torch.inference_mode(False):
        info, _ = model._load_pretrained_model(model, state, None, config)
        if info.mismatched_keys:
            raise ValueError(f"(key, saved shape, shape) {sorted(info.mismatched_keys)[:8]}")
        info = model._finalize_model_loading(model, config, info)
    if info.missing_keys or info.unexpected_keys:
        raise InvalidValueError(
            f"the checkpoint does not fit {type(model).__name__}: missing "
            f"{sorted(info.missing_keys)[:8]}, unexpected {sorted(info.unexpected_keys)[:8]}. If "
            "it is quantised, or meant for another head, use tierstore.torch.from_pretrained"
        )
    for key, buffer in unsaved.items():
        path, _, name = key.rpartition(".")
        model.get_submodule(path)._buffers[name] = buffer
    for key in frozen:
        model.get_parameter(key).requires_grad_(False)
    return survey, versions, False


def _blank(table: Tensor, rows: int) -> Tensor:
    return like(table, torch.empty(rows, table.shape[1], dtype=table.dtype, device="meta"))


def _sources(
    model: Any, state: StateDict, config: Any
) -> tuple[dict[str, dict[str, Any]], set[str]]:
    """Return the saved tensors of each of the model's keys, and the keys whose rows change."""
    from transformers import core_model_loading as loading

    def keeps_rows(operation: Any) -> bool:
        is_join = type(operation) is loading.Concatenate and operation.dim == 0
        return is_join or type(operation).__name__ == "Fp8Dequantize"

    own, rules, base = model.state_dict(), config.weight_mapping or [], model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    # A converter is given rows first. What else it collects, such as scales, would change them.
    joins = {c.source_patterns[0] for c in converters if all(map(keeps_rows, c.operations))}
    quantizer, sources, converted = config.hf_quantizer, dict[str, dict[str, Any]](), set()
    for saved in sorted(state, key=loading.dot_natural_key):
        key, pattern = loading.rename_source_key(saved, renamings, converters, base, own)
        if key not in own and saved in own:
            key, pattern = loading.rename_source_key(saved, [], [], base, own)
        if (key in sources) if pattern is None else (pattern not in joins):
            converted.add(key)
        sources.setdefault(key, {})[saved] = state[saved]
    if quantizer is not None and not quantizer.pre_quantized:
        converted |= {key for key in own if quantizer.param_needs_quantization(model, key)}
    return sources, converted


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

"""Have transformers load all of a model but its tables.

It is given a matrix of no rows for each part of a table. So it renames, joins, converts, ties and
places them by its own rules, and reads nothing.
"""

import contextlib
import threading
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tierstore._base.errors import InvalidValueError, MissingExtraError
from tierstore.torch._checkpoints import StateDict
from tierstore.torch._deferred import DeferredTensor
from tierstore.torch._loading import Versions, refused_as_unfit
from tierstore.torch._rows import SplitMatrix, are_equal
from tierstore.torch._state import slots
from tierstore.torch._survey import Survey, refusal
from tierstore.torch._weight import trains

try:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig, _get_device_map
except ImportError as error:
    raise MissingExtraError(
        "this needs transformers 5.27 or later: pip install 'tierstore[transformers]'"
    ) from error

ONE_LOAD = threading.RLock()
"""While it loads a model, transformers changes torch's default dtype and its initialisers."""
Choose = Callable[[nn.Module], Survey]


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
    wanted = options.get("device_map")
    if wanted in ("auto", "balanced", "balanced_low_0", "sequential"):
        config.device_map.clear()
        devices = _get_device_map(model, wanted, options.get("max_memory"), config.hf_quantizer)
        config.device_map.update(devices)


def load(
    model: Any, state: StateDict, choose: Choose, stored: Container[str]
) -> tuple[Survey, Versions, bool]:
    """Do as `_loading.load` does, for a model of transformers that is built already."""
    config = LoadStateDictConfig(
        dtype=model.dtype,
        dtype_plan=model._get_dtype_plan(model.dtype),
        weight_mapping=get_model_conversion_mapping(model),
    )
    frozen = [k for k, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad]
    # transformers makes these anew, and leaves garbage in those that its initialiser does not know.
    unsaved = dict(model.named_non_persistent_buffers(remove_duplicate=False))
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
    survey, versions = take_tables(model, state, config, choose, stored)
    if not stored and all(isinstance(v, Tensor) and v.shape[:1] == (0,) for v in state.values()):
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


def _blank(like: Tensor, rows: int) -> Tensor:
    blank = torch.empty(rows, like.shape[1], dtype=like.dtype, device="meta")
    return blank if (trainable := trains(like)) is None else nn.Parameter(blank, trainable)


def _sources(
    model: Any, state: StateDict, config: Any
) -> tuple[dict[str, dict[str, Any]], set[str]]:
    """Return the saved tensors of each of the model's keys, and the keys whose rows change."""
    own, rules, base = model.state_dict(), config.weight_mapping or [], model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    # A converter is given rows first. What else it collects, such as scales, would change them.
    joins = {c.source_patterns[0] for c in converters if all(map(_keeps_rows, c.operations))}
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


def _keeps_rows(operation: Any) -> bool:
    is_join = type(operation) is loading.Concatenate and operation.dim == 0
    return is_join or type(operation).__name__ == "Fp8Dequantize"

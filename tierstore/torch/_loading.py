"""Take a model's tables out of a checkpoint, and have torch load the rest, with its own checks."""

import contextlib
import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tierstore._base.errors import InvalidValueError, TierStoreError, UnsupportedError
from tierstore.torch._checkpoints import NESTS, StateDict
from tierstore.torch._forms import FLOAT_DTYPES, Arrays, MatrixForm
from tierstore.torch._rows import SplitMatrix, are_equal, differing, source_of
from tierstore.torch._state import is_pretrained, slots, state_key
from tierstore.torch._survey import Member, Survey, join, own_tensors

Versions = dict[str, dict[str, Arrays]]
"""For each table that a checkpoint holds, its rows under each key that has them."""


def renamed(state: StateDict, model: nn.Module) -> StateDict:
    """Return a checkpoint without the names of what the model was wrapped in when it was saved.

    A table that goes by its name gets its key.
    """
    paths = dict(model.named_modules(remove_duplicate=False))
    own = {join(path, name) for path, module in paths.items() for name in own_tensors(module)}
    if not any("_orig_mod" in path for path in paths):
        state = _mapped(state, lambda key: key.replace("_orig_mod.", ""))
    state = _mapped(state, lambda key: f"{key}.weight" if f"{key}.weight" in own else key)
    if not own.isdisjoint(state):
        return state
    cuts = ((key, at + 1) for key in state for at, letter in enumerate(key) if letter == ".")
    best = Counter(key[:cut] for key, cut in cuts if key[cut:] in own).most_common(2)
    if not best or (len(best) == 2 and best[0][1] == best[1][1]):
        return state
    prefix = best[0][0]
    # What lies beside a training checkpoint's model is the trainer's; beside a base model, a head.
    wrappers, nests = set(prefix.split(".")), {*NESTS, getattr(model, "base_model_prefix", None)}
    if is_pretrained(model) and not wrappers <= {*nests, "module", "app", ""}:
        return state  # transformers has its own rules for the rest
    is_nest = not nests.isdisjoint(wrappers - {""})
    for key, value in list(state.items()):
        if not key.startswith(prefix) and (is_nest or not isinstance(value, Tensor)):
            del state[key]
    return _mapped(state, lambda key: key.removeprefix(prefix))


def _mapped(state: StateDict, rename: Callable[[str], str]) -> StateDict:
    new = StateDict((rename(key), value) for key, value in state.items())
    if len(new) < len(state):  # two keys would be one, so the load is left to name the odd one
        return state
    new._metadata = state._metadata and {
        rename(f"{k}.")[:-1]: v for k, v in state._metadata.items()
    }
    return new


def load(survey: Survey, state: StateDict, *, may_be_alone: bool) -> tuple[Versions, bool]:
    """Load all but the tables, and return those. Also say whether they were all that there was."""
    versions: Versions = {name: {} for name in survey.tables}
    found: Versions = {name: {} for name in survey.tables}
    rest = dict(state)
    with contextlib.ExitStack() as stack:
        for name, member in ((n, m) for n, members in survey.tables.items() for m in members):
            # torch sees no table. So a load hook that would change one fails, and is not lost.
            for key in member.form.keys:
                attribute = state_key(member.attribute, key).partition(".")[0]
                held = slots(member.module, attribute)
                stack.callback(held.__setitem__, attribute, held[attribute])
                held[attribute] = None
            take = partial(_take_rows, member, versions[name])
            stack.enter_context(member.module.register_load_state_dict_pre_hook(take))
            for path in member.paths:
                _take_rows(member, found[name], member.module, rest, join(path, ""))
        if may_be_alone and not rest and survey.model.state_dict():
            return found, True
        _load_strictly(survey.model, state)
    return versions, not rest


def _take_rows(
    member: Member,
    found: dict[str, Arrays],
    module: Any,
    state: dict[str, Any],
    prefix: str,
    *_: Any,
) -> None:
    """Move a table from `state` to `found`. As a load hook, it sees what the model's own left."""
    arrays, form = {}, member.form
    for key in form.keys:
        name = state_key(member.attribute, key)
        shards = takewhile(state.__contains__, (f"{prefix}shard_{n}.{name}" for n in count()))
        if keys := [prefix + name] if prefix + name in state else list(shards):
            arrays[key] = SplitMatrix({each: state.pop(each) for each in keys})
    for key in form.OTHER_KEYS:
        state.pop(prefix + key, None)
    if len(arrays) < len(form.keys):
        return
    found[prefix + member.attribute] = arrays
    is_wide = (
        isinstance(form, MatrixForm) and form.element in FLOAT_DTYPES and form.element.itemsize > 1
    )
    if is_wide and "float8" in arrays["weight"].dtype.name:
        for name in (f"{member.attribute}_scale", f"{member.attribute}_scale_inv"):
            if prefix + name in state and not hasattr(module, name):
                arrays["weight_scale"] = _scales(prefix + name, state.pop(prefix + name), form.rows)
                break


def _scales(key: str, scales: Any, rows: int) -> Any:
    """Return the scale of each row of a float8 table, for a module that does not apply it."""
    shapes = (), (1,), (1, 1), (rows,), (rows, 1)
    if not (isinstance(scales, Tensor) and scales.is_floating_point() and scales.shape in shapes):
        held = f"{scales.dtype} {list(scales.shape)}" if isinstance(scales, Tensor) else "no tensor"
        raise UnsupportedError(
            f"the scales {key!r} are {held}, and only floats can be applied, one for each row or "
            "one for all; for others, give the module both tensors and decode rows in its forward"
        )
    return np.broadcast_to(source_of(key, scales)[...].reshape(-1, 1), (rows, 1))


def _load_strictly(model: nn.Module, state: StateDict) -> None:
    keys: dict[Tensor, list[tuple[str, nn.Module, str]]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in own_tensors(module).items():
            if name not in module._non_persistent_buffers_set:
                keys.setdefault(tensor, []).append((join(path, name), module, name))
    blanks: dict[str, tuple[nn.Module, str]] = {}
    for tensor, places in keys.items():
        saved = [key for key, _, _ in places if isinstance(state.get(key), Tensor)]
        for key in saved[1:]:
            pair = (SplitMatrix({k: torch.atleast_1d(state[k])}) for k in (saved[0], key))
            if not are_equal(*pair):
                raise differing(saved[0], key)
        for key, _, _ in places if saved else ():  # safetensors keeps one name of a tied tensor
            state.setdefault(key, state[saved[0]])
        if tensor.is_meta:
            blank = _blank(tensor)
            blanks |= {} if saved else {places[0][0]: places[0][1:]}
            for _, module, name in places:
                setattr(module, name, blank)
    with refused_as_unfit(model):
        model.load_state_dict(state, strict=True)
    for key, (module, name) in blanks.items():  # a load hook has let it be missing, or renamed it
        if getattr(module, name).isnan().any():
            raise InvalidValueError(f"{key!r} was on the meta device, and the checkpoint lacks it")


def _blank(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        blank = torch.full_like(tensor, math.nan if tensor.is_floating_point() else 0, device="cpu")
        return (
            nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank
        )


@contextlib.contextmanager
def refused_as_unfit(model: nn.Module) -> Iterator[None]:
    """Report what torch, transformers or a load hook raises as a checkpoint that does not fit."""
    try:
        yield
    except (TierStoreError, MemoryError):
        raise
    except Exception as error:
        raise InvalidValueError(
            f"the checkpoint does not fit {type(model).__name__}: {type(error).__name__}: {error}"
        ) from error


def leave_nothing_on_meta(survey: Survey) -> None:
    """Give buffers that are never saved their values, and refuse any other tensor without one.

    torch may run a layer that is on the meta device on real input, and return garbage.
    """
    model = survey.model
    for key, (module, name) in survey.others.items():
        if not own_tensors(module).get(name, torch.empty(0, device="cpu")).is_meta:
            continue
        if name not in module._non_persistent_buffers_set:
            raise InvalidValueError(
                f"{key!r} is on the meta device, and was given no value, only tables; use a "
                "checkpoint that holds it, with store= if the tables are in a store"
            )
        if (value := _recomputed(model, key)) is None:
            raise UnsupportedError(
                f"{key!r} is a non-persistent buffer on the meta device, so it has no value; "
                "create it with device='cpu', or set it in its module's reset_parameters()"
            )
        module._buffers[name] = value
    replaced = {inner for collection in survey.collections for inner in collection.modules()}
    known = set(model.modules())
    for path, module in model.named_modules():
        for name, value in () if module in replaced else vars(module).items():
            # The hook of weight_norm, spectral_norm or prune computes it before each call.
            is_computed = any(f"{name}_{end}" in module._parameters for end in ("v", "orig"))
            if name in ("_parameters", "_buffers", "_modules") or is_computed:
                continue
            for leaf in tree_leaves(value):
                is_apart = isinstance(leaf, nn.Module) and leaf not in known
                held = [*leaf.parameters(), *leaf.buffers()] if is_apart else [leaf]
                if any(isinstance(tensor, Tensor) and tensor.is_meta for tensor in held):
                    raise UnsupportedError(
                        f"{join(path, name)!r} is on the meta device, and no checkpoint holds it, "
                        "since it is no parameter or buffer; create it with device='cpu'"
                    )


def _recomputed(model: nn.Module, key: str) -> Tensor | None:
    """Return the value that the model's own initialiser gives a buffer, if it gives one.

    That is ``_init_weights(module)`` of the nearest module around it that has one, as in
    ``transformers``, or else the ``reset_parameters()`` of its own module, as FSDP expects.
    """
    *steps, name = key.split(".")
    chain = [model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps) + 1)]
    module = chain[-1]
    initialisers = [m._init_weights for m in reversed(chain) if hasattr(m, "_init_weights")][:1]
    if hasattr(module, "reset_parameters"):
        initialisers.append(type(module).reset_parameters)
    for initialise in initialisers:
        # It has set every element, and not at random, if it ends alike from two different starts.
        shells = [_shell(module, fill) for fill in (0, 1)]
        with torch.no_grad(), torch.device("cpu"):
            for shell in shells:
                initialise(shell)
        first, second = (shell._buffers[name] for shell in shells)
        if first.is_cpu and torch.equal(first, second):
            return first.to(module._buffers[name].dtype)
    return None


def _shell(module: nn.Module, fill: int) -> nn.Module:
    """Return a copy that an initialiser may write to. Only its non-persistent buffers are real."""
    shell = copy.copy(module)
    parameters = {
        name: None if p is None else nn.Parameter(p.detach().to("meta"), p.requires_grad)
        for name, p in module._parameters.items()
    }
    for name, parameter in parameters.items():
        if parameter is not None:  # transformers notes there that it is not to be initialised
            vars(parameter).update(vars(module._parameters[name]))
    buffers = {n: None if b is None else b.detach().to("meta") for n, b in module._buffers.items()}
    for name in module._non_persistent_buffers_set:
        if (buffer := buffers.get(name)) is not None:
            buffers[name] = torch.full(buffer.shape, fill, dtype=buffer.dtype, device="cpu")
    vars(shell).update(
        _parameters=parameters,
        _buffers=buffers,
        _non_persistent_buffers_set=set(module._non_persistent_buffers_set),
        _modules={n: None if m is None else _shell(m, fill) for n, m in module._modules.items()},
    )
    return shell

"""Take a model's tables out of a checkpoint, and have torch load the rest, with its own checks."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tierstore._base.errors import InvalidValueError, TierStoreError, UnsupportedError
from tierstore._base.formats import row_format
from tierstore._base.shapes import table_shape
from tierstore._store.table import Table
from tierstore.torch._checkpoints import NESTS, StateDict
from tierstore.torch._forms import Arrays, Form, state_key
from tierstore.torch._state import is_pretrained, slots, snapshot
from tierstore.torch._survey import Member, Survey, join, own_tensors
from tierstore.torch._tensors import SplitMatrix, are_equal, intended_device

_SLOTS = "_parameters", "_buffers", "_modules"
Versions = dict[str, dict[str, Arrays]]
"""For each table that a checkpoint holds, its rows under each key that has them."""


def renamed(state: StateDict, model: nn.Module) -> StateDict:
    """Return a checkpoint without the names of what the model was wrapped in when it was saved.

    A table that goes by its name gets its key.
    """
    paths = dict(model.named_modules(remove_duplicate=False))
    tensors = {join(path, n): t for path, m in paths.items() for n, t in own_tensors(m).items()}
    own = set(tensors)
    # Only a table goes by its module's name. A trainer's "loss" is not the model's loss module.
    matrices = {key for key, tensor in tensors.items() if len(tensor.size()) == 2}
    tables = {key.rpartition(".")[0] for key in matrices}
    if not any("_orig_mod" in path for path in paths):
        state = _mapped(state, lambda key: key.replace("_orig_mod.", ""))
    state = _mapped(state, lambda key: f"{key}.weight" if f"{key}.weight" in matrices else key)
    if own.isdisjoint(state):
        state = _unwrapped(state, own, model)
    holders = {key.rpartition(".")[0] for key in own} - {""}
    for key in state.beside:
        if key.partition("_scale")[0] in own or key in tables or key.rpartition(".")[0] in holders:
            raise InvalidValueError(
                f"the checkpoint has {key!r} beside the model's state, where it would not be "
                "loaded, and it names a part of the model; pass a mapping of just the keys to load"
            )
    return state


def _unwrapped(state: StateDict, own: set[str], model: nn.Module) -> StateDict:
    """Take off the prefix that leaves the most of the model's keys, if one does."""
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
    for key in [key for key in state if not key.startswith(prefix)]:
        if not isinstance(state[key], Tensor):
            del state[key]
        elif is_nest:
            del state[key]
            for wrapper in prefix.split("."):  # it may share the outer ones
                key = key.removeprefix(f"{wrapper}.")
            state.beside.append(key)
    state.beside = [key.removeprefix(prefix) for key in state.beside]
    return _mapped(state, lambda key: key.removeprefix(prefix))


def _mapped(state: StateDict, rename: Callable[[str], str]) -> StateDict:
    new = StateDict((rename(key), value) for key, value in state.items())
    if len(new) < len(state):  # two keys would be one, so the load is left to name the odd one
        return state
    new._metadata = state._metadata and {
        rename(f"{k}.")[:-1]: v for k, v in state._metadata.items()
    }
    new.beside = state.beside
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
        # Tensors beside the tables may be the dense layers, under other names.
        if may_be_alone and not (rest or state.beside) and survey.model.state_dict():
            return found, True
        _load_strictly(survey.model, state)
    return versions, not rest


def _take_rows(
    member: Member, found: dict[str, Arrays], module: Any, state: Any, prefix: str, *_: Any
) -> None:
    """Move a table from `state` to `found`. As a load hook, it sees what the model's own left."""
    arrays = member.form.take(state, prefix, module, member.attribute)
    if arrays.keys() >= member.form.keys.keys():
        found[prefix + member.attribute] = arrays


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
    fill = math.nan if tensor.is_floating_point() else 0
    with torch.inference_mode(False):
        return like(tensor, torch.full_like(tensor, fill, device=intended_device(tensor)))


def like(old: Tensor, values: Tensor) -> Tensor:
    """Return what may take a tensor's place in its module: a parameter, if that was one."""
    return nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values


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
            if name in _SLOTS or is_computed:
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
    module, buffer = chain[-1], model.get_buffer(key)
    initialisers = [m._init_weights for m in reversed(chain) if hasattr(m, "_init_weights")][:1]
    if hasattr(module, "reset_parameters"):
        initialisers.append(type(module).reset_parameters)
    for initialise in initialisers:
        # It has set every element, and not at random, if it ends alike from two different starts.
        first, second = (_initialised(module, initialise, fill)[name] for fill in (0, 1))
        if first.is_cpu and torch.equal(first, second):
            return first.to(intended_device(buffer), buffer.dtype)
    return None


def _initialised(module: nn.Module, initialise: Callable[..., Any], fill: int) -> dict[str, Any]:
    """Return the buffers that an initialiser leaves, run with only the unsaved ones real."""
    restore = snapshot(module)
    try:
        for inner in list(module.modules()):
            vars(inner).update({held: dict(getattr(inner, held).items()) for held in _SLOTS})
            for name, tensor in own_tensors(inner).items():
                if name in inner._non_persistent_buffers_set:
                    stand_in = torch.full_like(tensor, fill, device="cpu")
                else:
                    stand_in = like(tensor, tensor.detach().to("meta"))
                    vars(stand_in).update(vars(tensor))  # transformers' note not to initialise it
                slots(inner, name)[name] = stand_in
        with torch.no_grad(), torch.device("cpu"):
            initialise(module)
        return module._buffers
    finally:
        restore()


def differing(first: str, second: str) -> InvalidValueError:
    """Return the error for a tie that the saved values do not have."""
    return InvalidValueError(
        f"{first!r} and {second!r} are tied in the model, and were saved with different values; "
        "build the model without that tie"
    )


def one_version(form: Form, name: str, versions: Mapping[str, Arrays]) -> Arrays:
    """Return a table's rows, which a checkpoint may hold under each of the table's keys."""
    (first, arrays), *others = versions.items()
    form.check(name, arrays)
    for key, other in others:
        if other.keys() != arrays.keys() or not all(are_equal(arrays[k], other[k]) for k in arrays):
            raise differing(first, key)
    return arrays


def own_rows(name: str, member: Member) -> Arrays:
    """Return the rows that a module holds itself."""
    tensors = member.tensors()
    if any(tensor.is_meta for tensor in tensors.values()):
        raise UnsupportedError(
            f"table {name!r} is on the meta device and has no rows; "
            f"pass a checkpoint that holds {member.keys(next(iter(tensors)))[0]!r}"
        )
    arrays = {key: SplitMatrix({name: tensors[key]}) for key in member.form.keys}
    member.form.check(name, arrays)
    return arrays


def make_table(
    name: str,
    members: Sequence[Member],
    arrays: Arrays,
    dtype: str | None,
    page_rows: int | None,
    in_place: bool,
) -> Table:
    """Return a table that is read when the store is built, or that lies where its rows are."""
    first, form = members[0], members[0].form
    if dtype is not None:
        stored = row_format(dtype).name
    else:
        is_pooled = any(isinstance(member.module, nn.EmbeddingBag) for member in members)
        stored = form.default_format(arrays, is_pooled, in_place)
    if (width := form.width(stored)) is None:
        raise UnsupportedError(
            f"table {name!r} is {form.dtype} already, and cannot be stored as {stored}"
        )
    paddings = {member.padding_idx for member in members}
    return Table._from_reader(
        table_shape(form.rows, width, stored, page_rows),
        lambda start, stop: form.pack(name, arrays, start, stop, stored),
        mode=first.mode,
        # For calls on the store itself: each module passes its own.
        padding_idx=first.padding_idx if len(paddings) == 1 else None,
        **(form.as_stored(arrays, stored) if in_place else {}),
    )

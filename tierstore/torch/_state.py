"""Keeps tiered tables in their module's state dict, and makes loading one all or nothing."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tierstore._base.errors import TierStoreError, UnsupportedError
from tierstore._store import internal
from tierstore.torch._changes import Change, apply_changes, find_change
from tierstore.torch._tensors import as_array
from tierstore.torch._weight import TieredWeight

_PENDING: contextvars.ContextVar[dict[Any, Change] | None] = contextvars.ContextVar(
    "pending", default=None
)
"""During a whole model's load: each table's change, which waits until all else has loaded."""


class _Method:
    """Overrides a method of one module, whose class stays as it is.

    A bound method would put the module in a reference cycle, and so keep a dropped model's store.
    """

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self._function, self._module = function, weakref.ref(module)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if (module := self._module()) is None:
            raise UnsupportedError("this model or copy of the model has been dropped")
        return self._function(module, *arguments, **options)

    def __reduce__(self) -> Any:
        return _Method, (self._function, self._module())


def hold(module: nn.Module, name: str, weight: TieredWeight) -> None:
    """Put `weight` in place of one of the module's tensors.

    It is no parameter or buffer: code that walks those expects to read and write their values.
    """
    module._parameters.pop(name, None)
    module._buffers.pop(name, None)
    vars(module)[name] = weight
    for function in (_apply, _save_to_state_dict, _load_from_state_dict):
        vars(module)[function.__name__] = _Method(function, module)
    vars(module)["__prepare_scriptable__"] = _Method(_refuse_script, module)


def load_whole_or_not_at_all(model: nn.Module) -> None:
    """Have ``model.load_state_dict`` change nothing if it raises."""
    vars(model)["load_state_dict"] = _Method(_load_state_dict, model)


def tiered_weights(module: nn.Module) -> dict[str, TieredWeight]:
    """Return the module's own tiered tables, by attribute."""
    return {name: v for name, v in vars(module).items() if isinstance(v, TieredWeight)}


def state_key(attribute: str, key: str) -> str:
    """Return what a module calls one of a form's keys, if it keeps the table as `attribute`."""
    return key.replace("weight", attribute, 1)


def _refuse_script(module: nn.Module) -> None:
    names = [weight.table.name for weight in tiered_weights(module).values()]
    raise UnsupportedError(
        f"a scripted model would lack the tables {names}, which are in a store; use torch.compile"
    )


def _apply(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    # model.to(), .half() and .cuda() arrive here, as what they would do to each tensor.
    for name, weight in tiered_weights(module).items():
        moved = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
        dtype = moved.dtype if weight.table.form.converted(moved.dtype) else weight.dtype
        vars(module)[name] = TieredWeight(weight.table, dtype, moved.device)
    return type(module)._apply(module, fn, recurse)


def _save_to_state_dict(
    module: nn.Module, destination: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    for name, weight in tiered_weights(module).items():
        if _PENDING.get() is not None or torch.compiler.is_exporting():  # no rows are wanted
            continue
        table = weight.table
        form = table.form.converted(weight.dtype) or table.form
        read = partial(internal.packed_rows, table.handle.store, table.name)
        for key, value in form.export(read, table.stored_dtype()).items():
            destination[prefix + state_key(name, key)] = value
    type(module)._save_to_state_dict(module, destination, prefix, keep_vars)


def _load_from_state_dict(
    module: nn.Module,
    state_dict: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    type(module)._load_from_state_dict(
        module, state_dict, prefix, metadata, strict, missing, unexpected, errors
    )
    for name, weight in tiered_weights(module).items():
        table = weight.table
        keys = {prefix + state_key(name, key): key for key in table.form.keys}
        known = {*keys, *(prefix + key for key in table.form.OTHER_KEYS)}
        unexpected[:] = [key for key in unexpected if key not in known]
        if absent := [key for key in keys if key not in state_dict]:
            missing += absent
            continue
        try:
            arrays = {key: as_array(repr(full), state_dict[full]) for full, key in keys.items()}
            change = find_change(table, arrays)
            if (pending := _PENDING.get()) is None:
                apply_changes([change])
            else:
                pending[table.handle, table.name] = change
        except TierStoreError as error:
            errors.append(str(error))


def _load_state_dict(
    model: nn.Module, state_dict: Mapping[str, Any], *rest: Any, **named: Any
) -> Any:
    pending: dict[Any, Change] = {}
    token = _PENDING.set(pending)
    try:
        with _restored_on_error(model):
            result = type(model).load_state_dict(model, state_dict, *rest, **named)
            apply_changes(list(pending.values()))
            return result
    finally:
        _PENDING.reset(token)


@contextlib.contextmanager
def _restored_on_error(model: nn.Module) -> Iterator[None]:
    """Undo a load of all but the tables. torch loads what it can before it raises."""
    slots = [(d, dict(d)) for m in model.modules() for d in (m._parameters, m._buffers)]
    before = model.state_dict()
    for key, value in before.items():
        if isinstance(value, Tensor) and not value.is_meta:
            before[key] = value.to("cpu", copy=True)
    try:
        yield
    except BaseException:
        for held, tensors in slots:  # assign=True replaces the tensors themselves
            held.update(tensors)
        type(model).load_state_dict(model, before, strict=False)
        raise

"""Keeps tiered tables in their module's state dict, and makes loading one all or nothing."""

import contextlib
import contextvars
import copy
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from tierstore._base.errors import TierStoreError, UnsupportedError
from tierstore._base.formats import FORMATS
from tierstore._store import internal
from tierstore.torch._forms import Arrays, MatrixForm, state_key
from tierstore.torch._modules import irreplaceable
from tierstore.torch._weight import BoundTable, DeferredTable, TieredWeight, tiered_weights, trains

_PENDING: contextvars.ContextVar[dict[Any, "_Change"] | None] = contextvars.ContextVar(
    "pending", default=None
)
"""During a whole model's load: each table's change, which waits until all else has loaded."""
_WITHOUT_TABLES = contextvars.ContextVar("without_tables", default=False)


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


class _Slots(dict[str, Any]):
    """A module's parameters or buffers, in which no plain tensor takes a table's place."""

    def __setitem__(self, name: str, value: Any) -> None:
        # torch.export swaps in fakes for a while. The module goes on reading its own attribute.
        is_harmless = isinstance(value, TieredWeight | FakeTensor | None)
        if isinstance(self.get(name), TieredWeight) and not is_harmless:
            raise irreplaceable(self[name])
        super().__setitem__(name, value)


def hold(module: nn.Module, name: str, weight: TieredWeight) -> None:
    """Put `weight` in place of one of the module's tensors."""
    if not tiered_weights(module):
        module._parameters, module._buffers = _Slots(module._parameters), _Slots(module._buffers)
        override(module, "_apply", _apply)
        override(module, "_save_to_state_dict", _save_to_state_dict)
        override(module, "__prepare_scriptable__", _refuse_script)
        module.register_load_state_dict_pre_hook(_take_rows)
    _put(module, name, weight)


def _put(module: nn.Module, name: str, weight: TieredWeight) -> None:
    slots(module, name)[name] = vars(module)[name] = weight


def override(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Give one module a method."""
    vars(module)[name] = _Method(function, module)


def is_pretrained(module: nn.Module) -> bool:
    """Whether a module is a model of transformers, which is slow to import."""
    return hasattr(type(module), "_load_pretrained_model")


def slots(module: nn.Module, name: str) -> dict[str, Any]:
    """Return the dict in which a module keeps one of its attributes."""
    held = module._parameters, module._buffers, module._modules
    return next((each for each in held if name in each), vars(module))


@contextlib.contextmanager
def without_tables() -> Iterator[None]:
    """Have ``state_dict`` leave tiered tables out, on this thread."""
    token = _WITHOUT_TABLES.set(True)
    try:
        yield
    finally:
        _WITHOUT_TABLES.reset(token)


def other_state(model: nn.Module) -> Any:
    """Return a model's state dict without its tiered tables."""
    with without_tables():
        return model.state_dict()


def snapshot(model: nn.Module, written: Iterable[Tensor] = ()) -> Callable[[], None]:
    """Return what undoes a load, which may replace any tensor, and write to some."""
    modules = list(model.modules())
    dicts = [(d, dict(d.items())) for m in modules for d in (vars(m), m._parameters, m._buffers)]
    values = [
        (tensor, tensor.detach().to("cpu", copy=True))
        for tensor in written
        if not (tensor.is_meta or isinstance(tensor, TieredWeight))
    ]
    extras = [
        (module, copy.deepcopy(module.get_extra_state()))
        for module in modules
        if type(module).get_extra_state is not nn.Module.get_extra_state
        and type(module).set_extra_state is not nn.Module.set_extra_state
    ]

    def restore() -> None:
        for held, before in dicts:
            if isinstance(held, dict):  # a scripted module's are not
                for name in held.keys() - before.keys():
                    del held[name]
                held.update(before)
        with torch.inference_mode():
            for tensor, value in values:
                if 0 not in tensor.stride():  # torch cannot have written to an expanded one
                    tensor.copy_(value)
        for module, extra in extras:
            module.set_extra_state(extra)

    return restore


def _refuse_script(module: nn.Module) -> None:
    names = [weight.table.name for weight in tiered_weights(module).values()]
    raise UnsupportedError(
        f"a scripted model would lack the tables {names}, which are in a store; use torch.compile"
    )


def _apply(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    # model.to(), .half() and .cuda() arrive here, as what they would do to each tensor.
    weights = {name: _converted(weight, fn) for name, weight in tiered_weights(module).items()}
    for name in weights:
        slots(module, name)[name] = None  # which torch passes over
    try:
        return type(module)._apply(module, fn, recurse)
    finally:
        for name, weight in weights.items():
            _put(module, name, weight)


def _converted(weight: TieredWeight, fn: Callable[[Tensor], Tensor]) -> TieredWeight:
    like = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
    dtype = like.dtype if isinstance(weight.table.form, MatrixForm) else weight.dtype
    # Modules that share a weight come here in turn, and must share the new one too.
    for known in (weight, vars(weight).get("_converted", lambda: None)()):
        if known is not None and (known.dtype, known.device) == (dtype, like.device):
            return known
    converted = TieredWeight(weight.table, dtype, like.device, trains(weight))
    weight._converted = weakref.ref(converted)
    return converted


def _save_to_state_dict(
    module: nn.Module, destination: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    type(module)._save_to_state_dict(module, destination, prefix, keep_vars)
    for name, weight in tiered_weights(module).items():
        if torch.compiler.is_exporting():  # no rows are wanted
            continue
        if _WITHOUT_TABLES.get():
            destination.pop(prefix + name, None)
            continue
        table, stored, revision = weight.table, weight.table.stored_dtype(), weight.table.revision()
        if isinstance(table.form, MatrixForm):
            destination[prefix + name] = DeferredTable.of_weight(weight, revision)
            continue
        packed = partial(internal.packed_rows, table.handle.store, table.name)
        for key, value in table.form.export(table.name, packed, stored).items():
            destination[prefix + state_key(name, key)] = value


def _take_rows(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Take the tables out of a load. torch is left to copy each weight to itself."""
    for name, weight in tiered_weights(module).items():
        table = weight.table
        try:
            arrays = table.form.take(state, prefix, module, name)
            if lacking := [prefix + state_key(name, k) for k in table.form.keys if k not in arrays]:
                missing += lacking
            elif (pending := _PENDING.get()) is None:
                _write([_Change(table, arrays)])
            else:
                pending[table.handle, table.name] = _Change(table, arrays)
        except TierStoreError as error:
            errors.append(str(error))
        if slots(module, name) is not vars(module):
            state[prefix + name] = weight


def load_state_dict(model: nn.Module, state_dict: Any, *rest: Any, **named: Any) -> Any:
    """Load a tiered model, and change nothing if that raises. torch loads what it can first."""
    pending: dict[Any, _Change] = {}
    restore, token = snapshot(model, [*model.parameters(), *model.buffers()]), _PENDING.set(pending)
    try:
        result = type(model).load_state_dict(model, state_dict, *rest, **named)
        _write(pending.values())
        return result
    except BaseException:
        restore()
        raise
    finally:
        _PENDING.reset(token)


class _Change:
    """A table's entries in a state dict, compared with the store. It refuses what cannot load."""

    def __init__(self, table: BoundTable, arrays: Arrays) -> None:
        name, form = table.name, table.form
        form.check(name, arrays)
        self.table, self._arrays, self._stored = table, arrays, table.stored_dtype()
        self.ids = []
        """The rows that differ from the store's, in chunks."""
        for start, stop in form.chunks():
            new = form.pack(name, arrays, start, stop, self._stored)
            old = internal.packed_rows(table.handle.store, name, start, stop)
            if np.array_equal(new, old):
                continue
            if not form.quantised:
                self.ids.append(start + np.flatnonzero((new != old).any(axis=1)))
                continue
            # torch.ao keeps a zero point in place of the bias, which may cost its last bit.
            given, held = (FORMATS[self._stored].decode(rows, form.dim) for rows in (new, old))
            if not (np.abs(given - held) <= 1e-6 * np.abs(held).max(axis=1, keepdims=True)).all():
                raise UnsupportedError(
                    f"table {name!r} is quantised, and new rows would be quantised again; "
                    "load them before tier(), or pass them as its checkpoint"
                )
        if self.ids and table.handle.serves_other_models():
            raise UnsupportedError(
                f"table {name!r} is shared with a copy of the model, which would change too; "
                "drop the copy or, if that is meant, use store.update"
            )

    def write(self, undo: contextlib.ExitStack) -> None:
        """Update the rows that differ, and tell `undo` how to put the old ones back."""
        store, name, form = self.table.handle.store, self.table.name, self.table.form

        def put_back(ids: Any, packed: Any) -> None:
            store.update(name, ids, FORMATS[self._stored].decode(packed, form.dim))

        for ids in self.ids:
            span, within = slice(ids[0], ids[-1] + 1), ids - ids[0]
            old = internal.packed_rows(store, name, span.start, span.stop)[within]
            store.update(name, ids, form.unpack(self._arrays, span, self._stored)[within])
            undo.callback(put_back, ids, old)


def _write(changes: Collection[_Change]) -> None:
    """Write all of the changes, or none."""
    for handle in {change.table.handle for change in changes if change.ids}:
        if handle.is_shared:  # its workers would get the new rows, and keep their dense layers
            handle.check_unchanged()
    with contextlib.ExitStack() as undo:
        for change in changes:
            change.write(undo)
        undo.pop_all()

"""How a model reaches its store: directly in eager mode, and otherwise by custom operators."""

import gc
import secrets
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, float32, from_numpy, nn
from torch._C import _is_tracing as is_tracing
from torch.compiler import is_compiling, is_exporting

from tierstore._base.errors import (
    InvalidTypeError,
    InvalidValueError,
    StoreClosedError,
    UnsupportedError,
)
from tierstore._store import internal
from tierstore._store.reader.features import UNPADDED
from tierstore._store.requests import TableInfo
from tierstore._store.store import Store
from tierstore.torch._forms import exact_format
from tierstore.torch._openmp import share_torch_threads

_NONCE_BYTES = 8
_HANDLES: "weakref.WeakValueDictionary[bytes, Handle]" = weakref.WeakValueDictionary()
_ATTACHED: dict[str, "Handle"] = {}
"""The shared stores that exported programs have asked for. They stay attached."""
_LOCK = threading.RLock()


class Handle:
    """What one model holds of its store. A copy of the model has a handle of its own.

    `tables` and `version` are what the store held when it was last known to fit the `model`.
    """

    def __init__(
        self,
        store: Store,
        tables: Mapping[str, TableInfo],
        version: str | None,
        model: nn.Module | None = None,
    ) -> None:
        share_torch_threads(store)
        self._tables, self._version = tables, version
        self._model = None if model is None else weakref.ref(model)
        self.reader = internal.reader_of(store)
        self.checked: object = None
        """The manifest that `check` last passed. Rows are good if the reader still has it."""
        name = None if self.reader.name is None else self.reader.name.name
        self.store, self.is_shared = store, name is not None
        # Operators take only tensors and constants. As a tensor the key is an input of the graph,
        # so another model reuses the compiled code. Its random part never names another store,
        # and the rest lets another process attach, and says which version its dense layers fit.
        address = "" if name is None else f"{name} {version or ''}"
        key = secrets.token_bytes(_NONCE_BYTES) + address.encode()
        with torch.inference_mode(False):
            self.key = torch.tensor(list(key), dtype=torch.uint8, device="cpu")
        with _LOCK:
            _HANDLES[key] = self
            self.reader.models.add(self)

    def check(self) -> object:
        """Return the store's manifest, or raise if a reload has brought what does not fit."""
        if (checked := self.checked) is self.reader.manifest:
            return checked
        from tierstore.torch._saves import check_dense_layers  # which needs this module

        manifest, saved = internal.contents(self.store)
        for name, old in self._tables.items():
            if _kind(new := manifest.tables.get(name, old)) != _kind(old):
                raise InvalidValueError(
                    f"table {name!r} is {_kind(old)} in the model, and since a reload it is "
                    f"{_kind(new)} in the store"
                )
        if saved and saved.version != self._version:
            check_dense_layers(self._model and self._model(), saved)
            self._version = saved.version
        self.checked = manifest
        return manifest

    def check_unchanged(self) -> None:
        """Raise if the model's dense layers have changed from those that the store keeps."""
        from tierstore.torch._saves import check_dense_layers

        (_, saved), model = internal.contents(self.store), self._model and self._model()
        if saved and saved.version == self._version and model is not None:
            cure = "Write a changed model with tierstore.torch.save, and roll that file out"
            check_dense_layers(model, saved, cure)

    def serves_other_models(self) -> bool:
        """Whether another model in this process reads the same store."""
        if len(self.reader.models) > 1:
            gc.collect()  # a dropped model may be waiting in a reference cycle
        return len(self.reader.models) > 1

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handle":
        model = self._model and self._model()
        return Handle(self.store, self._tables, self._version, memo.get(id(model), model))

    def __reduce__(self) -> Any:
        if not self.is_shared:
            raise UnsupportedError(
                "a tiered model cannot be pickled, because its tables are in a private store; "
                "save model.state_dict(), which includes them, or use tier(model, share=NAME)"
            )
        return Handle, (self.store, self._tables, self._version)


def _kind(table: TableInfo) -> str:
    return f"{'numbered' if table.max_rows is None else 'keyed'} with {table.dim} columns"


def _find_handle(key: Tensor) -> Handle:
    """Return the handle that has a key or, if that is not in this process, attach to its store."""
    content = key.numpy().tobytes()
    if handle := _HANDLES.get(content):
        return handle
    if not (address := content[_NONCE_BYTES:].decode()):
        raise StoreClosedError("the model that this graph was made from no longer exists")
    with _LOCK:
        if address not in _ATTACHED:
            name, _, version = address.partition(" ")
            _ATTACHED[address] = Handle(store := Store.attach(name), store.tables, version or None)
        return _ATTACHED[address]


def _embedding_bag(
    store: Store,
    table: str,
    dim: int,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Tensor:
    pooled = store.lookup(
        table,
        ids.numpy(),
        None if offsets is None else offsets.numpy(),
        mode=mode,
        per_sample_weights=None if weights is None else weights.float().numpy(),
        include_last_offset=include_last_offset,
        padding_idx=UNPADDED if padding_idx is None else padding_idx,
    )
    return from_numpy(pooled)


def _embedding_bag_shape(table: str, dim: int, ids: Tensor, *rest: Any) -> Sequence[int]:
    offsets, _, _, include_last_offset, _ = rest
    return (ids.shape[0] if offsets is None else offsets.shape[0] - include_last_offset), dim


def _embedding(
    store: Store, table: str, dim: int, ids: Tensor, dtype: torch.dtype = float32
) -> Tensor:
    if dtype is float32:
        return from_numpy(store.gather(table, ids.numpy()))
    while (info := store.tables.get(table)) and info.dtype == exact_format(dtype):
        stored = internal.gather_stored(store, table, ids.numpy())
        if store.tables.get(table) == info:  # else a reload has come between
            rows = from_numpy(stored)
            return rows.view(dtype) if stored.size else rows.new_empty(*ids.shape, dim, dtype=dtype)
    return from_numpy(store.gather(table, ids.numpy())).to(dtype)


def _pool_features(
    store: Store,
    tables: Sequence[str],
    modes: Sequence[str],
    width: int,
    first: int,
    samples: int,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
) -> Tensor:
    """Pool neighbouring features of a jagged batch, from feature `first` on, one for each table."""
    # lookup_batch pools as each table does, which another module or a reload may have decided.
    infos = store.tables
    if any(
        (info := infos.get(table)) and (info.mode != mode or info.padding_idx is not None)
        for table, mode in zip(tables, modes, strict=True)
    ):
        parts = []
        for at, (table, mode) in enumerate(zip(tables, modes, strict=True), first):
            own = offsets[at * samples : (at + 1) * samples + 1]
            span = slice(own[0], own[-1])
            bags = ids[span], own - own[0], None if weights is None else weights[span]
            parts.append(_embedding_bag(store, table, 0, *bags, mode, True, None))
        return torch.cat(parts, dim=1)
    bounds = offsets.numpy()[first * samples : (first + len(tables)) * samples + 1]
    start, stop = int(bounds[0]), int(bounds[-1])
    pooled = store.lookup_batch(
        ids.numpy()[start:stop],
        bounds - start if start else bounds,
        tables=tables,
        per_sample_weights=None if weights is None else weights[start:stop].float().numpy(),
    )
    return from_numpy(pooled)


def _check_inputs(table: str, ids: Any, offsets: Any = None, weights: Any = None) -> None:
    """Name the argument that NumPy cannot view, or whose gradient a lookup would drop."""
    for name, tensor in (("input", ids), ("offsets", offsets), ("per_sample_weights", weights)):
        if tensor is None and name != "input":
            continue
        if not isinstance(tensor, Tensor):
            raise InvalidTypeError(
                f"{name} for {table!r} must be a tensor, not {type(tensor).__name__}"
            )
        if tensor.is_meta != ids.is_meta:
            raise InvalidValueError(
                f"{name} for {table!r} is on {tensor.device}, and its input on {ids.device}"
            )
        if tensor.is_nested or tensor.layout != torch.strided:
            raise UnsupportedError(
                f"{name} for {table!r} is a nested or sparse tensor; pass ids and offsets"
            )
        if name != "per_sample_weights" and tensor.is_floating_point():
            raise InvalidTypeError(f"{name} for {table!r} must hold integers, not {tensor.dtype}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(
                f"{name} for {table!r} needs a gradient, and tiered tables do not support "
                "training; call the model under torch.inference_mode()"
            )


def _operator(
    name: str, arguments: str, run: Callable[..., Tensor], shape: Callable[..., Sequence[int]]
) -> Callable[..., Tensor]:
    """Register `run` as ``torch.ops.tierstore.<name>``; return a function of a handle.

    `arguments` start with the table or tables. Their tensors are ids, offsets and weights. The
    result is float32, unless they end with a dtype.
    """

    def run_by_key(key: Tensor, *rest: Any) -> Tensor:
        handle, checked = _find_handle(key), None
        while handle.reader.manifest is not checked:  # a reload may bring tables that do not fit
            checked = handle.check()
            rows = run(handle.store, *rest)
        # Compiled code trusts the shape that it was promised, and may have been exported long ago.
        if rows.shape[-1] != (width := shape(*rest)[-1]):
            raise InvalidValueError(
                f"the program expects {width} columns of {rest[0]!r}, "
                f"and the store has {rows.shape[-1]}"
            )
        return rows

    def blank(like: Tensor, *rest: Any) -> Tensor:
        dtype = rest[-1] if isinstance(rest[-1], torch.dtype) else float32
        return like.new_empty(shape(*rest), dtype=dtype)

    qualified = f"tierstore::{name}"
    torch.library.define(qualified, f"(Tensor store, {arguments}) -> Tensor")
    torch.library.impl(qualified, "cpu", run_by_key)
    torch.library.register_fake(qualified, blank)
    operator = getattr(torch.ops.tierstore, name).default
    places = [at for at, argument in enumerate(arguments.split(",")) if "Tensor" in argument]

    def call(handle: Handle, *rest: Any) -> Tensor:
        # The dispatcher and the checks would cost a small lookup as much as its rows do.
        if not (is_compiling() or is_tracing()):
            try:
                if (checked := handle.checked) is not handle.reader.manifest:
                    checked = handle.check()
                rows = run(handle.store, *rest)
                if handle.reader.manifest is checked:
                    return rows
            except (AttributeError, RuntimeError, TypeError):
                pass  # Tensor.numpy refuses whatever the checks do, and tensors on other devices
        table = rest[0] if isinstance(rest[0], str) else rest[0][0]
        _check_inputs(table, *[rest[at] for at in places])
        if torch.jit.is_tracing() or (is_exporting() and not handle.is_shared):
            raise UnsupportedError(
                f"a traced or exported model would lack table {table!r}, which is in a store; use "
                "torch.compile, or torch.export on a shared store: tier(model, share=NAME)"
            )
        ids = rest[places[0]]
        if ids.is_meta:
            return blank(ids, *rest)
        on_host = [value.to("cpu") if isinstance(value, Tensor) else value for value in rest]
        return operator(handle.key, *on_host).to(ids.device)

    return call


embedding_bag = _operator(
    "embedding_bag",
    "str table, int dim, Tensor ids, Tensor? offsets, Tensor? weights, str mode, "
    "bool include_last_offset, int? padding_idx",
    _embedding_bag,
    _embedding_bag_shape,
)
embedding = _operator(
    "embedding",
    "str table, int dim, Tensor ids, ScalarType dtype=float",
    _embedding,
    lambda table, dim, ids, *dtype: (*ids.shape, dim),
)
pool_features = _operator(
    "pool_features",
    "str[] tables, str[] modes, int width, int first, SymInt samples, Tensor ids, "
    "Tensor offsets, Tensor? weights",
    _pool_features,
    lambda tables, modes, width, first, samples, *tensors: (samples, width),
)

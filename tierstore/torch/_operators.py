"""Lookups on tensors: called directly in eager mode, and otherwise as custom operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing as is_tracing
from torch.compiler import is_compiling, is_exporting

from tierstore._base.errors import (
    InvalidTypeError,
    InvalidValueError,
    TierStoreError,
    UnsupportedError,
)
from tierstore._store import internal
from tierstore._store.reader.features import UNPADDED
from tierstore._store.store import Store
from tierstore.torch._forms import exact_format
from tierstore.torch._handle import Handle, find_handle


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
    return torch.from_numpy(pooled)


def _embedding_bag_shape(
    table: str,
    dim: int,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Sequence[int]:
    return (ids.shape[0] if offsets is None else offsets.shape[0] - include_last_offset), dim


def _embedding(
    store: Store, table: str, dim: int, ids: Tensor, dtype: torch.dtype = torch.float32
) -> Tensor:
    if dtype is torch.float32:
        return torch.from_numpy(store.gather(table, ids.numpy()))
    if (info := store.tables.get(table)) and info.dtype == exact_format(dtype):
        stored = internal.gather_stored(store, table, ids.numpy())
        if store.tables.get(table) == info:  # else a reload has come between
            rows = torch.from_numpy(stored)
            return rows.view(dtype) if stored.size else rows.new_empty(*ids.shape, dim, dtype=dtype)
        return _embedding(store, table, dim, ids, dtype)
    return torch.from_numpy(store.gather(table, ids.numpy())).to(dtype)


def _embedding_shape(table: str, dim: int, ids: Tensor, *dtype: Any) -> Sequence[int]:
    return *ids.shape, dim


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
    values, bounds = ids.numpy(), offsets.numpy()
    if len(bounds) != len(tables) * samples + 1:
        bounds = bounds[first * samples : (first + len(tables)) * samples + 1]
    start, stop = int(bounds[0]), int(bounds[-1])
    # lookup_batch pools as each table does, which another module or a reload may have decided.
    infos = store.tables
    if any(
        (info := infos.get(table)) and (info.mode != mode or info.padding_idx is not None)
        for table, mode in zip(tables, modes, strict=True)
    ):
        parts = []
        for at, (table, mode) in enumerate(zip(tables, modes, strict=True)):
            own = offsets[(first + at) * samples : (first + at + 1) * samples + 1]
            span = slice(own[0], own[-1])
            bags = ids[span], own - own[0], None if weights is None else weights[span]
            parts.append(_embedding_bag(store, table, 0, *bags, mode, True, None))
        return torch.cat(parts, dim=1)
    pooled = store.lookup_batch(
        values[start:stop],
        bounds - start if start else bounds,
        tables=tables,
        per_sample_weights=None if weights is None else weights[start:stop].float().numpy(),
    )
    return torch.from_numpy(pooled)


def _pool_features_shape(
    tables: Sequence[str], modes: Sequence[str], width: int, first: int, samples: int, *tensors: Any
) -> Sequence[int]:
    return samples, width


def _operator(
    name: str, arguments: str, run: Callable[..., Tensor], shape: Callable[..., Sequence[int]]
) -> Callable[..., Tensor]:
    """Register `run` as ``torch.ops.tierstore.<name>``; return a function of a handle.

    `arguments` start with the table or tables. Their tensors are ids, offsets and weights. The
    result is float32, unless they end with a dtype.
    """

    def run_checked(handle: Handle, *rest: Any) -> Tensor:
        while True:
            if handle.reader.manifest is not handle.checked:
                handle.check()
            checked, rows = handle.checked, run(handle.store, *rest)
            if handle.reader.manifest is checked:  # or it may have read tables that do not fit
                return rows

    def run_by_key(key: Tensor, *rest: Any) -> Tensor:
        rows = run_checked(find_handle(key), *rest)
        # Compiled code trusts the shape that it was promised, and may have been exported long ago.
        if rows.shape[-1] != (width := shape(*rest)[-1]):
            raise InvalidValueError(
                f"the program expects {width} columns of {rest[0]!r}, "
                f"and the store has {rows.shape[-1]}"
            )
        return rows

    def blank(like: Tensor, *rest: Any) -> Tensor:
        dtype = rest[-1] if isinstance(rest[-1], torch.dtype) else torch.float32
        return like.new_empty(shape(*rest), dtype=dtype)

    qualified = f"tierstore::{name}"
    torch.library.define(qualified, f"(Tensor store, {arguments}) -> Tensor")
    torch.library.impl(qualified, "cpu", run_by_key)
    torch.library.register_fake(qualified, blank)
    operator = getattr(torch.ops.tierstore, name).default
    places = [at for at, argument in enumerate(arguments.split(",")) if "Tensor" in argument]

    def check(handle: Handle, rest: Sequence[Any]) -> None:
        table = rest[0] if isinstance(rest[0], str) else rest[0][0]
        _check_inputs(table, *[rest[at] for at in places])
        _check_capture(table, handle)

    def call(handle: Handle, *rest: Any) -> Tensor:
        if not (is_compiling() or is_tracing()):
            # The dispatcher and the checks would cost a small lookup as much as its rows do.
            # Tensor.numpy refuses whatever the checks do, and tensors on other devices.
            try:
                if handle.reader.manifest is (checked := handle.checked):
                    rows = run(handle.store, *rest)
                    if handle.reader.manifest is checked:
                        return rows
                return run_checked(handle, *rest)
            except (AttributeError, RuntimeError, TypeError) as error:
                if isinstance(error, TierStoreError):
                    check(handle, rest)
                    raise
        check(handle, rest)
        device = rest[places[0]].device
        if device.type == "meta":
            return blank(rest[places[0]], *rest)
        on_host = [value.to("cpu") if isinstance(value, Tensor) else value for value in rest]
        return operator(handle.key, *on_host).to(device)

    return call


def _check_capture(table: str, handle: Handle) -> None:
    """Refuse to be part of a program that would outlive its tables."""
    if torch.jit.is_tracing() or (is_exporting() and not handle.is_shared):
        raise UnsupportedError(
            f"a traced or exported model would lack table {table!r}, which is in a store; use "
            "torch.compile, or torch.export on a shared store: tier(model, share=NAME)"
        )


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
    _embedding_shape,
)
pool_features = _operator(
    "pool_features",
    "str[] tables, str[] modes, int width, int first, SymInt samples, Tensor ids, "
    "Tensor offsets, Tensor? weights",
    _pool_features,
    _pool_features_shape,
)

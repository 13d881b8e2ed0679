"""The tensor that takes a table's place in its module, and reads rows from the store."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from tierstore._base.errors import InvalidValueError, StoreClosedError, UnsupportedError
from tierstore._base.formats import FORMATS
from tierstore._store import internal
from tierstore.torch import _operators
from tierstore.torch._forms import BYTES, FLOAT_DTYPES, Form, MatrixForm
from tierstore.torch._operators import Handle
from tierstore.torch._tensors import DeferredTensor, ReadOnlyRows


class BoundTable:
    """One table of a store, and the form that it has in the model's state dict."""

    def __init__(self, handle: Handle, name: str, form: Form) -> None:
        self.handle, self.name, self.form = handle, name, form
        self.element = form.element if isinstance(form, MatrixForm) else torch.float32
        """The type in which its rows are looked up."""

    def stored_dtype(self) -> str:
        """Return the store's row format, having checked that a reload has left it all the rows."""
        info, form = self.handle.store.tables.get(self.name), self.form
        if info is None or info.rows < form.rows or info.dim != form.width(info.dtype):
            held = f"it as {[info.rows, info.dim]}" if info else "no such table"
            raise InvalidValueError(
                f"table {self.name!r} is {[form.rows, form.dim]} in the model, "
                f"and since a reload the store has {held}"
            )
        return info.dtype

    def revision(self) -> object:
        """Return a value that changes with each update or reload. A reload must fit the model."""
        try:
            updated = internal.updated_rows(self.handle.store, self.name)
        except StoreClosedError:  # the model's other state can still be saved
            return None
        return updated, self.handle.check()


def _conversion(target: object) -> Callable[[Any], Any]:
    return lambda weight: weight.to(target)


class TieredWeight(Tensor):
    """A matrix that has a shape, a dtype and a device, and holds no values.

    Its device is the one that its model computes on, since models create ids and masks there. It
    is a parameter or a buffer if the matrix was.
    """

    table: BoundTable
    # Tensor's own descriptors go through __torch_function__, and models read these in every call.
    dtype = device = shape = None  # type: Any

    def __new__(
        cls, table: BoundTable, dtype: torch.dtype, device: Any, trainable: bool | None = None
    ) -> "TieredWeight":
        """Make a parameter whose ``requires_grad`` is `trainable` or, with None, a plain tensor."""
        shape = table.form.rows, table.form.dim
        with torch.inference_mode(False):
            weight = Tensor._make_wrapper_subclass(
                cls, shape, dtype=dtype, device=device, requires_grad=bool(trainable)
            )
        weight.table, weight._is_param = table, trainable is not None
        weight.shape, weight.dtype, weight.device = torch.Size(shape), dtype, torch.device(device)
        return weight

    def prefetch(self, ids: Tensor) -> None:
        """Start reading these rows from flash, and return at once. See `Store.prefetch`."""
        if not torch.compiler.is_compiling():
            flat = torch.as_tensor(ids).reshape(-1).cpu().numpy()
            self.table.handle.store.prefetch(flat, [0, len(flat)], tables=[self.table.name])

    def __getitem__(self, index: Any) -> Tensor:
        rows = _index(self, index)
        if rows is None:
            _refuse(f"the index {index}", self)
        steps = index if isinstance(index, tuple) else (index,)
        if torch.compiler.is_compiling() or any(map(_copies, steps)):
            return rows
        return ReadOnlyRows.of(rows, self.table.name)

    # These are methods, and not cases of __torch_function__, so that torch.compile can follow them.
    @property
    def data(self) -> "TieredWeight":
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            _refuse("replacing its data", self)

    def detach(self) -> "TieredWeight":
        return self

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return _index_select(self, dim, index)

    def view(self, *shape: Any, dtype: Any = None) -> "TieredWeight":
        """Return a weight that gives the same bytes as another type, as decoders of codes ask."""
        element, form = dtype or shape[0], self.table.form
        is_as_stored = self.dtype == self.table.element and form.dtype == BYTES
        if not (is_as_stored and self.dtype.itemsize == getattr(element, "itemsize", 0) == 1):
            _refuse(f"viewing it as {dtype or list(shape)}", self)
        viewed = MatrixForm(form.rows, form.dim, element)
        table = BoundTable(self.table.handle, self.table.name, viewed)
        return TieredWeight(table, element, self.device)

    def to(self, *arguments: Any, **options: Any) -> "TieredWeight":
        """Return a weight that gives its rows in another dtype, or on another device."""
        like = _without_rows(self).to(*map(_without_rows, arguments), **options)
        if like.dtype == self.dtype and like.device == self.device:
            return self
        if like.dtype != self.dtype and like.dtype not in FLOAT_DTYPES:
            _refuse(f"converting to {like.dtype}", self)
        return TieredWeight(self.table, like.dtype, like.device)

    type_as = to
    cpu = _conversion("cpu")
    half, bfloat16 = _conversion(torch.float16), _conversion(torch.bfloat16)
    float, double = _conversion(torch.float32), _conversion(torch.float64)

    def __repr__(self) -> str:
        return (
            f"TieredWeight(table={self.table.name!r}, shape={list(self.shape)}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "TieredWeight":
        return TieredWeight(copy.deepcopy(self.table, memo), self.dtype, self.device, trains(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return TieredWeight, (self.table, self.dtype, self.device, trains(self))

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _LOOKUPS:
            return _LOOKUPS[func](*args, **kwargs)
        if func in _NEEDING_NO_ROWS:
            return func(*map(_without_rows, args), **kwargs)
        if func is Tensor.copy_ and args[0] is args[1]:  # see `_state._take_rows`
            return args[0]
        if func in _WITHOUT_DISPATCH:
            _refuse(func.__name__, args)
        # What is left either reads only the tensor's description, or is dispatched and refused.
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _refuse(str(func), (args, kwargs))


class DeferredTable(DeferredTensor, ReadOnlyRows):
    """A tiered matrix in a state dict. Its `read` also takes a range of rows."""

    @classmethod
    def of_weight(cls, weight: TieredWeight, revision: object) -> "DeferredTable":
        """Return a table that can be read for as long as it has this revision."""
        return cls(weight.shape, weight.dtype, partial(_read_rows, weight, revision), weight)

    def _loaded(self) -> Tensor:
        return self.of(self.read(), self.source.table.name)


def _read_rows(
    weight: TieredWeight, revision: object, start: int = 0, stop: int | None = None
) -> Tensor:
    """Return a range of a matrix's rows on the CPU. These do not count as lookups."""
    table, stored = weight.table, weight.table.stored_dtype()
    stop = table.form.rows if stop is None else stop
    rows = torch.empty(stop - start, table.form.dim, dtype=weight.dtype, device="cpu")
    for low, high in table.form.chunks(start, stop):
        packed = internal.packed_rows(table.handle.store, table.name, low, high)
        if table.revision() != revision:
            raise InvalidValueError(
                f"table {table.name!r} has changed since state_dict(), which had not read it yet; "
                "clone() the entry before a change or, during updates, use tierstore.torch.save"
            )
        if stored == table.form.dtype:
            rows[low - start : high - start] = torch.from_numpy(packed).view(table.element)
        else:
            values = FORMATS[stored].decode(packed, table.form.dim)
            rows[low - start : high - start] = torch.from_numpy(values).to(table.element)
    return rows


def _copies(index: Any) -> bool:
    """Whether torch answers this index with a copy, and not with a view."""
    return isinstance(index, list | tuple | range) or getattr(index, "ndim", 0) > 0


def trains(tensor: Tensor | None) -> bool | None:
    """Return a parameter's ``requires_grad``, and None for anything else."""
    return tensor.requires_grad if tensor is not None and isinstance(tensor, nn.Parameter) else None


def tiered_weights(module: nn.Module) -> dict[str, TieredWeight]:
    """Return the module's own tiered tables, by attribute."""
    held = module._parameters, module._buffers, vars(module)
    return {name: v for slots in held for name, v in slots.items() if isinstance(v, TieredWeight)}


def _refuse(operation: str, arguments: Any) -> NoReturn:
    name = next(w.table.name for w in tree_leaves(arguments) if isinstance(w, TieredWeight))
    raise UnsupportedError(
        f"{operation} needs the whole matrix of table {name!r}, which is tiered and only looks "
        f"rows up. To leave it in the model, pass exclude=[{name!r}]. To change its size, resize "
        "first and tier afterwards. To read or change rows, use store.gather and store.update"
    )


def _without_rows(value: Any) -> Any:
    if isinstance(value, TieredWeight):
        return torch.empty((0, 0), dtype=value.dtype, device=value.device)
    return value


def refuse_norm(weight: TieredWeight) -> NoReturn:
    """Refuse a lookup with a ``max_norm``."""
    _refuse("max_norm, which rewrites rows,", weight)


def embedding(
    input: Tensor,
    weight: TieredWeight,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Do as ``F.embedding``."""
    if max_norm is not None:
        refuse_norm(weight)
    table, element = weight.table, weight.table.element
    rows = _operators.embedding(table.handle, table.name, table.form.dim, input, element)
    return rows if weight.dtype is element else rows.to(weight.dtype)


def _embedding_bag(
    input: Tensor,
    weight: TieredWeight,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    if max_norm is not None:
        refuse_norm(weight)
    table = weight.table
    if table.form.dtype == BYTES and table.stored_dtype() == BYTES:
        raise UnsupportedError(
            f"table {table.name!r} is stored as bytes, which cannot be pooled; pass dtype='fp32'"
        )
    bags = input, offsets, per_sample_weights, mode, include_last_offset, padding_idx
    pooled = _operators.embedding_bag(table.handle, table.name, table.form.dim, *bags)
    return pooled if weight.dtype is torch.float32 else pooled.to(weight.dtype)


def _torch_embedding(weight: TieredWeight, indices: Tensor, *rest: Any, **named: Any) -> Tensor:
    return embedding(indices, weight)


def _index_select(input: TieredWeight, dim: int, index: Tensor) -> Tensor:
    if dim not in (0, -2):
        _refuse("selecting columns", input)
    return embedding(index.reshape(-1), input)


def _index(weight: TieredWeight, index: Any) -> Tensor | None:
    """Return a copy of ``weight[index]``, or None if that takes from every row."""
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    rows = weight.table.form.rows
    if first is None and rest and isinstance(rest[0], slice):
        selected = _index(weight, tuple(rest))
        return None if selected is None else selected.unsqueeze(0)
    if first is None or first is Ellipsis or isinstance(first, bool | tuple):
        return None
    if isinstance(first, slice):
        if first.start is None and first.stop is None and first.step is None:
            return None
        if first.step is not None and first.step <= 0:
            raise InvalidValueError(f"the step of a slice must be above 0, not {first.step}")
        start, stop, step = first.indices(rows)
        ids = torch.arange(start, max(start, stop), step, device="cpu")
        return embedding(ids, weight).to(weight.device)[(slice(None), *rest)]
    ids = first if isinstance(first, Tensor) else torch.tensor(first, device="cpu")
    if ids.dtype in (torch.bool, torch.uint8):
        if ids.shape != (rows,):
            return None
        ids = ids.nonzero().squeeze(1)
    ids = ids.long() if not ids.is_floating_point() or ids.numel() == 0 else ids
    selected = embedding(torch.where(ids < 0, ids + rows, ids), weight)
    selected = selected.to(weight.device) if ids.is_cpu else selected
    if not rest:
        return selected
    # Other indices may broadcast against the ids, so the rows are indexed as the table would be.
    places = torch.arange(ids.numel(), device=selected.device).view(ids.shape)
    return selected.flatten(0, -2)[(places, *rest)] if ids.dim() else selected[tuple(rest)]


_LOOKUPS: dict[Any, Callable[..., Tensor]] = {
    functional.embedding: embedding,
    functional.embedding_bag: _embedding_bag,
    torch.embedding: _torch_embedding,
    torch.index_select: _index_select,
}
_NEEDING_NO_ROWS = {
    *(Tensor.to, Tensor.type_as),  # of another tensor, to this one's dtype and device
    *(Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor),
}
_WITHOUT_DISPATCH = {Tensor.numpy, Tensor.tolist, Tensor.__array__}

"""Tensors and matrices that stand for values in a file or a store, and read them when used."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tierstore._base.errors import InvalidValueError, UnsupportedError
from tierstore._store.sources import release
from tierstore.torch._tensors import as_array

_COMPARED_ELEMENTS = 1 << 20
_DESCRIPTIONS = frozenset({
    "shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "nbytes", "element_size",
    "dtype", "is_floating_point", "is_quantized", "layout", "device", "is_cpu", "is_meta",
    "requires_grad",
})  # fmt: skip


class DeferredTensor(Tensor):
    """Tells its shape and dtype for nothing. Any other use turns it into a plain tensor.

    So a state dict can list a table that is larger than memory, and pass through torch's own code.
    """

    read: Callable[..., Tensor]
    source: Any
    """Where its values lie, for code that streams them."""

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, read: Callable[..., Tensor], source: Any
    ) -> Self:
        with torch.inference_mode(False):
            tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        tensor.read, tensor.source = read, source
        return tensor

    def _loaded(self) -> Tensor:
        return self.read()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        if name == "copy_" and not isinstance(args[0], cls):  # a load, which needs them only once
            return cls.__torch_dispatch__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if name in _DESCRIPTIONS:
                return func(*args, **kwargs)
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, cls):
                    with torch.inference_mode(False):
                        torch.utils.swap_tensors(leaf, leaf._loaded())
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.read(), (args, kwargs or {}))
        return func(*args, **kwargs)


def lost_write(operation: str, table: str) -> UnsupportedError:
    """Return the error for a write to a copy of a table's rows."""
    return UnsupportedError(
        f"{operation} writes to rows of table {table!r}, which is tiered and gives copies; "
        "use store.update or load_state_dict, or clone() the rows first"
    )


class ReadOnlyRows(Tensor):
    """A copy of rows where torch would give a view. A write would be lost, so it raises."""

    table: str
    origin: Tensor | None
    """The rows that these are a view of."""

    @staticmethod
    def of(rows: Tensor, table: str, origin: Tensor | None = None) -> Tensor:
        """Return `rows`, guarded."""
        with torch.inference_mode(False):  # other tensors do not count their writes
            guarded = (rows.clone() if rows.is_inference() else rows).as_subclass(ReadOnlyRows)
        guarded.table, guarded.origin = table, origin
        return guarded

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        if func is Tensor.requires_grad_:
            # nn.Parameter does this to a view, and wants both of one type. They become its own.
            for rows in {first, first if first.origin is None else first.origin}:
                rows.__class__, rows.__dict__ = Tensor, {}
            return func(*args, **kwargs or {})
        versions: dict[Tensor, int] = {}

        def unguard(guarded: Tensor) -> Tensor:
            with torch._C.DisableTorchFunctionSubclass():
                versions[rows := guarded.as_subclass(Tensor)] = guarded._version
            return rows

        def guard(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                value.flags.writeable = False
            is_view = type(value) is Tensor and any(
                torch._C._is_alias_of(value, v) for v in versions
            )
            return cls.of(value, first.table, first) if is_view else value

        args, kwargs = tree_map_only(cls, unguard, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if any(rows._version != version for rows, version in versions.items()):
            raise lost_write(func.__name__, first.table)
        return result if isinstance(result, torch.Size) else tree_map(guard, result)


def intended_device(tensor: Tensor) -> torch.device:
    """Return where a tensor is or, if it is on the meta device, where its values are to go."""
    if not tensor.is_meta:
        return tensor.device
    storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
    return getattr(storage, "intended_device", torch.device("cpu"))


def intend(tensor: Tensor, device: torch.device) -> Tensor:
    """Note where a meta tensor's values are to go: on its storage, which a parameter takes over."""
    if device.type != "meta":
        tensor.untyped_storage().intended_device = device
    return tensor


def source_of(key: str, tensor: Any) -> Any:
    """Return a tensor as an array, which lies in its file if the tensor has not been read."""
    is_in_file = isinstance(tensor, DeferredTensor) and not isinstance(tensor, ReadOnlyRows)
    return tensor.source if is_in_file else as_array(repr(key), tensor)


class SplitMatrix:
    """Tensors that hold a matrix's rows, one after another. A slice is a copy of some rows."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.parts = [source_of(key, tensor) for key, tensor in tensors.items()]
        first = self.parts[0]
        for key, part in zip(tensors, self.parts, strict=True):
            if (part.dtype, part.shape[1:]) != (first.dtype, first.shape[1:]) or not part.shape:
                raise InvalidValueError(
                    f"{key!r} is {part.dtype.name} {list(part.shape)}, which are not rows of "
                    f"{first.dtype.name} {list(first.shape[1:])}"
                )
        self._starts = [0, *accumulate(part.shape[0] for part in self.parts)]
        self.shape, self.dtype = (self._starts[-1], *first.shape[1:]), first.dtype

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        copied = np.empty((rows.stop - rows.start, *self.shape[1:]), self.dtype)
        for start, part in zip(self._starts, self.parts, strict=False):
            low, high = max(rows.start - start, 0), min(rows.stop - start, part.shape[0])
            if low < high:
                values = part[low:high]
                copied[start + low - rows.start : start + high - rows.start] = values
                release(values)
        return copied


def are_equal(first: Any, second: Any) -> bool:
    """Whether two matrices hold the same values. It reads until they differ."""
    if first.shape != second.shape:
        return False
    step = max(1, _COMPARED_ELEMENTS // max(1, math.prod(first.shape[1:])))
    for start in range(0, first.shape[0], step):
        rows = slice(start, min(start + step, first.shape[0]))
        ours, theirs = first[rows], second[rows]
        if ours.dtype != theirs.dtype:
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        if ours.tobytes() != theirs.tobytes():
            return False
    return True

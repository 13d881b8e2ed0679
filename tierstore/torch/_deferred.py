"""Tensors that stand for values in a file or a store: before they are read, and after."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tierstore._base.errors import UnsupportedError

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

"""A tensor whose values stay in a file or a store until something uses them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_DESCRIPTIONS = frozenset({
    "shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "nbytes", "element_size",
    "dtype", "is_floating_point", "is_quantized", "layout", "device", "is_cpu", "is_meta",
    "requires_grad",
})  # fmt: skip


class DeferredTensor(Tensor):
    """Tells its shape and dtype for nothing. Any other use turns it into a plain tensor.

    So a state dict can list a table that is larger than memory, and pass through torch's own code.
    """

    read: Callable[[], Tensor]
    source: Any
    """Where its values lie, for code that streams them."""

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, read: Callable[[], Tensor], source: Any
    ) -> "DeferredTensor":
        with torch.inference_mode(False):
            tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        tensor.read, tensor.source = read, source
        return tensor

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
                        torch.utils.swap_tensors(leaf, leaf.read())
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.read(), (args, kwargs or {}))
        return func(*args, **kwargs)

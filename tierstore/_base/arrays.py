"""Turns what callers pass into NumPy arrays, without a copy where none is needed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import InvalidTypeError
from tierstore._base.formats import FORMAT_OF

_OTHER_FLOATS = {name: stored for name, stored in FORMAT_OF.items() if not hasattr(np, name)}
"""NumPy has these through ml_dtypes, and torch cannot hand them over by itself."""
_OF_TORCH = {f"torch.{name}": stored for name, stored in _OTHER_FLOATS.items()}


def as_array(name: str, value: Any) -> NDArray[Any]:
    """Return an array, a CPU tensor or nested lists as an array."""
    if type(value) is np.ndarray:
        return value
    try:
        return _from_tensor(value) if hasattr(value, "detach") else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidTypeError(
            f"{name} must be an array or a dense CPU tensor, and this {type(value).__name__} "
            f"cannot be read as one: {error}"
        ) from error


def as_real_array(name: str, value: Any) -> NDArray[Any]:
    """Return `value` as an array of real numbers."""
    array = as_array(name, value)
    if array.dtype.kind not in "fiu" and array.dtype.name not in _OTHER_FLOATS:
        raise InvalidTypeError(f"{name} must hold real numbers, not {describe(value, array)}")
    return array


def describe(value: object, array: NDArray[Any]) -> str:
    """Say what a value of the wrong type is."""
    return type(value).__name__ if array.ndim == 0 else str(array.dtype)


def _from_tensor(tensor: Any) -> NDArray[Any]:
    if stored := _OF_TORCH.get(str(tensor.dtype)):
        import torch  # already loaded, since the caller has a tensor

        bits = torch.int16 if stored.element.itemsize == 2 else torch.int8
        return tensor.detach().view(bits).numpy().view(stored.element)
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()

"""Keys as callers give them. A key is its 64 bits: -1 and 2**64 - 1 are the same key."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.arrays import as_array, describe
from tierstore._base.errors import InvalidTypeError, InvalidValueError

_INT32, _INT64, _UINT64 = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.uint64)


def read_keys(name: str, value: object) -> NDArray[Any]:
    """Return integers as contiguous int32 or int64, in their shape, and if possible in place."""
    array = value if type(value) is np.ndarray else as_array(name, value)
    dtype = array.dtype
    if dtype is not _INT64 and dtype is not _INT32:
        if dtype == _UINT64:
            array = array.view(np.int64)
        elif dtype.kind in "iu":
            array = array.astype(np.int64)
        elif array.ndim and (dtype.kind == "O" or (dtype.kind == "f" and _is_listed(value))):
            # NumPy makes floats of a list that has no ints, or ints on both sides of 2**63.
            array = _from_objects(name, np.asarray(value, object), array)
        else:
            raise InvalidTypeError(f"{name} must hold integers, not {describe(value, array)}")
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def key_vector(name: str, value: object) -> NDArray[np.int64]:
    """Return 1-D keys as int64, in an array that the caller cannot change."""
    keys = read_keys(name, value)
    if keys.ndim != 1:
        raise InvalidValueError(f"{name} must be 1-D, not of shape {keys.shape}")
    return keys.astype(np.int64)


def given_key(value: object, position: int) -> int:
    """Return, for a message, the key at a flat position of `value`, with the caller's sign."""
    array = np.asarray(value, object) if _is_listed(value) else as_array("keys", value)
    return int(array.flat[position])


def _is_listed(value: object) -> bool:
    return not hasattr(value, "dtype")


def _from_objects(name: str, items: NDArray[Any], guessed: NDArray[Any]) -> NDArray[np.int64]:
    for kind in set(map(type, items.flat)):
        if kind is bool or not issubclass(kind, numbers.Integral):
            shown = guessed.dtype if guessed.dtype.kind == "f" else kind.__name__
            raise InvalidTypeError(f"{name} must hold integers, not {shown}")
    keys = list(map(int, items.flat))
    if keys and (min(keys) < -(2**63) or max(keys) >= 2**64):
        at = next(at for at, key in enumerate(keys) if not -(2**63) <= key < 2**64)
        raise InvalidValueError(f"{name} must fit in 64 bits, and at position {at} is {keys[at]}")
    return np.array([key % 2**64 for key in keys], np.uint64).view(np.int64).reshape(items.shape)

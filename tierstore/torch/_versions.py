"""Notices a store that holds another version than a model, or than the model's checkpoint."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tierstore._base.errors import InvalidValueError
from tierstore._base.formats import FORMATS
from tierstore._store import internal
from tierstore._store.saving import ModelState
from tierstore._store.store import Store
from tierstore.torch._forms import BYTES, FLOAT_DTYPES, Arrays, Form
from tierstore.torch._saves import as_bytes, decode_state
from tierstore.torch._state import other_state
from tierstore.torch._tensors import numpy_dtype

_RUNS, _RUN_ROWS = 128, 4
# One step of each format, as a share of a row's largest value.
_STEPS = {
    "fp32": 2**-20,
    "fp16": 2**-10,
    "bf16": 2**-7,
    "fp8": 2**-3,
    "int8": 2 / 255,
    "int4": 2 / 15,
}
_SMALLEST_STEP = 2**-20  # below this, fp16 values and scales have lost most of their bits
_FORMAT_OF = {numpy_dtype(element): name for element, name in FLOAT_DTYPES.items()}
# A store that was updated, saved and opened again has no count of those updates.
_UNCOUNTED_SHARE = 0.05


def check_rows(store: Store, table: str, form: Form, arrays: Arrays) -> None:
    """Raise if a sample of a checkpoint's rows differs more than rounding and updates explain."""
    info = store.tables[table]
    if info.max_rows is not None:
        return
    # Evenly spaced, and the whole of a small table.
    starts = np.linspace(0, form.rows, _RUNS, endpoint=False).astype(int)
    stops = np.minimum(starts + _RUN_ROWS, [*starts[1:], form.rows])
    runs = [
        (int(start), int(stop)) for start, stop in zip(starts, stops, strict=True) if start < stop
    ]
    given = np.concatenate([form.pack(table, arrays, *run, info.dtype) for run in runs])
    held = np.concatenate([internal.packed_rows(store, table, *run) for run in runs])
    differs = (given != held).any(axis=1)
    if info.dtype != BYTES:
        saved_as = _FORMAT_OF.get(arrays[form.keys[0]].dtype, "fp32")
        ours, theirs = (FORMATS[info.dtype].decode(rows, info.dim) for rows in (given, held))
        differs &= ~_are_close(ours, theirs, _STEPS[info.dtype] + _STEPS[saved_as])
    if differs.mean() > internal.updated_rows(store, table) / form.rows + _UNCOUNTED_SHARE:
        raise InvalidValueError(
            f"the store holds another version of table {table!r} than the checkpoint: "
            f"{differs.mean():.0%} of a sample of its rows differ. Use the checkpoint that the "
            "store was made from or, if this is meant, one without the tables"
        )


def check_dense_layers(model: nn.Module | None, saved: ModelState) -> None:
    """Raise unless a model has the tensors of the whole model that a store holds."""
    own = {} if model is None else other_state(model)
    if key := _first_difference(own, decode_state(saved.data).state):
        raise InvalidValueError(
            f"the store holds version {saved.version}, whose dense layers are not this model's "
            f"({key!r} differs). To follow whole versions, use tierstore.torch.attach"
        )


def _are_close(ours: NDArray[Any], theirs: NDArray[Any], step: float) -> NDArray[np.bool_]:
    with np.errstate(invalid="ignore"):
        allowed = step * np.abs(ours).max(axis=1) + _SMALLEST_STEP
        return np.abs(ours - theirs).max(axis=1) <= allowed


def _first_difference(own: Mapping[str, Any], saved: Mapping[str, Any]) -> str | None:
    for key, value in saved.items():
        ours, theirs = (
            [leaf for leaf in tree_leaves(each) if isinstance(leaf, Tensor)]
            for each in (own.get(key), value)
        )
        if len(ours) != len(theirs) or not all(map(_has_loaded, ours, theirs)):
            return key
    return None


def _has_loaded(own: Tensor, saved: Tensor) -> bool:
    if own.is_quantized or saved.is_quantized:
        own, saved = own.dequantize(), saved.dequantize()
    return own.shape == saved.shape and torch.equal(as_bytes(own), as_bytes(saved.to(own.dtype)))

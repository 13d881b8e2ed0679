"""Notices a store that holds another version than a model, or than the model's checkpoint."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tierstore._base.errors import InvalidValueError
from tierstore._base.formats import FORMATS
from tierstore._base.sizes import KIB, ceil_div
from tierstore._store import internal
from tierstore._store.saving import ModelState
from tierstore._store.store import Store
from tierstore.torch._forms import BYTES, FLOAT_DTYPES, Arrays, Form
from tierstore.torch._saves import as_bytes, decode_state
from tierstore.torch._state import other_state
from tierstore.torch._tensors import numpy_dtype

# A table of up to 16 MiB is compared whole, and a larger one in evenly spaced runs of rows.
_RUNS, _RUN_BYTES = 256, 64 * KIB
_SMALLEST_STEP = 2**-20  # below this, fp16 values and scales have lost most of their bits
_FORMAT_OF = {numpy_dtype(element): name for element, name in FLOAT_DTYPES.items()}
# Updates may gather where the runs lie. Their count includes repeats, and so can pass any bound.
_SAMPLING_MARGIN, _MOST_UPDATED_SHARE = 0.05, 0.9


def check_rows(store: Store, table: str, form: Form, arrays: Arrays) -> None:
    """Raise if a checkpoint's rows differ from a store's more than rounding and updates explain."""
    info = store.tables[table]
    if info.max_rows is not None:
        return
    saved_as = _FORMAT_OF.get(arrays[form.keys[0]].dtype, "fp32")
    run_rows, compared, differing = ceil_div(_RUN_BYTES, 4 * form.dim), 0, 0
    for start in range(0, form.rows, max(run_rows, ceil_div(form.rows, _RUNS))):
        stop = min(start + run_rows, form.rows)
        given = form.pack(table, arrays, start, stop, info.dtype)
        held = internal.packed_rows(store, table, start, stop)
        differs = (given != held).any(axis=1)
        if differs.any() and info.dtype != BYTES:
            ours, theirs = (FORMATS[info.dtype].decode(rows, info.dim) for rows in (given, held))
            differs &= ~_are_close(ours, theirs, FORMATS[info.dtype].step + FORMATS[saved_as].step)
        compared, differing = compared + stop - start, differing + int(differs.sum())
    updated = internal.updated_rows(store, table)
    share = min(updated / form.rows + _SAMPLING_MARGIN, _MOST_UPDATED_SHARE)
    if differing > min(updated, share * compared):
        raise InvalidValueError(
            f"the store holds another version of table {table!r} than the checkpoint: "
            f"{differing:,} of {compared:,} compared rows differ. Use the checkpoint that the "
            "store was made from or, if this is meant, one without the tables"
        )


def check_dense_layers(
    model: nn.Module | None,
    saved: ModelState,
    cure: str = "To follow whole versions, use tierstore.torch.attach",
) -> None:
    """Raise unless a model has the other state of the whole model that a store holds."""
    own = {} if model is None else other_state(model)
    for key, value in decode_state(saved.data).state.items():
        if not _has_loaded(own.get(key), value):
            raise InvalidValueError(
                f"the store holds version {saved.version}, whose dense layers are not this "
                f"model's ({key!r} differs). {cure}"
            )


def _are_close(ours: NDArray[Any], theirs: NDArray[Any], step: float) -> NDArray[np.bool_]:
    with np.errstate(invalid="ignore"):
        allowed = step * np.abs(ours).max(axis=1) + _SMALLEST_STEP
        return np.abs(ours - theirs).max(axis=1) <= allowed


def _has_loaded(own: Any, saved: Any) -> bool:
    if isinstance(own, dict) and isinstance(saved, dict):
        return own.keys() == saved.keys() and all(_has_loaded(own[k], saved[k]) for k in saved)
    if isinstance(own, list | tuple) and isinstance(saved, list | tuple):
        return len(own) == len(saved) and all(map(_has_loaded, own, saved))
    if not (isinstance(own, Tensor) and isinstance(saved, Tensor)):
        return str(own) == str(saved)  # which holds for NaN too
    if own.is_quantized or saved.is_quantized:
        own, saved = own.dequantize(), saved.dequantize()
    return own.shape == saved.shape and torch.equal(as_bytes(own), as_bytes(saved.to(own.dtype)))

"""A table's rows as a checkpoint or a model holds them, and the `Table` that streams them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from tierstore._base.errors import InvalidValueError, UnsupportedError
from tierstore._base.formats import FP8, row_format
from tierstore._base.shapes import table_shape
from tierstore._store.sources import release
from tierstore._store.table import Table
from tierstore.torch._deferred import DeferredTensor
from tierstore.torch._forms import BYTES, FLOAT_DTYPES, Arrays, Form, MatrixForm, exact_format
from tierstore.torch._survey import Member
from tierstore.torch._tensors import as_array, torch_dtype
from tierstore.torch._weight import DeferredTable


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


def source_of(key: str, tensor: Any) -> Any:
    """Return a tensor as an array, which lies in its file if the tensor has not been read."""
    is_in_file = isinstance(tensor, DeferredTensor) and not isinstance(tensor, DeferredTable)
    return tensor.source if is_in_file else as_array(repr(key), tensor)


def are_equal(first: SplitMatrix, second: SplitMatrix) -> bool:
    """Whether two matrices hold the same values. It reads until they differ."""
    if first.shape != second.shape:
        return False
    step = max(1, (1 << 20) // max(1, int(np.prod(first.shape[1:]))))
    for start in range(0, first.shape[0], step):
        rows = slice(start, min(start + step, first.shape[0]))
        ours, theirs = first[rows], second[rows]
        if ours.dtype != theirs.dtype:
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        if ours.tobytes() != theirs.tobytes():
            return False
    return True


def differing(first: str, second: str) -> InvalidValueError:
    """Return the error for a tie that the saved values do not have."""
    return InvalidValueError(
        f"{first!r} and {second!r} are tied in the model, and were saved with different values; "
        "build the model without that tie"
    )


def one_version(form: Form, name: str, versions: Mapping[str, Arrays]) -> Arrays:
    """Return a table's rows, which a checkpoint may hold under each of the table's keys."""
    (first, arrays), *others = versions.items()
    form.check(name, arrays)
    for key, other in others:
        is_same = other.keys() == arrays.keys() and all(
            are_equal(arrays[part], other[part]) for part in arrays
        )
        if not is_same:
            raise differing(first, key)
    return arrays


def own_rows(name: str, member: Member) -> Arrays:
    """Return the rows that a module holds itself."""
    tensors = member.tensors()
    if any(tensor.is_meta for tensor in tensors.values()):
        raise UnsupportedError(
            f"table {name!r} is on the meta device and has no rows; "
            f"pass a checkpoint that holds {member.keys(member.form.keys[0])[0]!r}"
        )
    arrays = {key: SplitMatrix({name: tensors[key]}) for key in member.form.keys}
    member.form.check(name, arrays)
    return arrays


def make_table(
    name: str,
    members: Sequence[Member],
    arrays: Arrays,
    dtype: str | None,
    page_rows: int | None,
    in_place: bool,
) -> Table:
    """Return a table that is read when the store is built, or that lies where its rows are."""
    first, form = members[0], members[0].form
    stored = row_format(dtype).name if dtype is not None else _format(members, arrays, in_place)
    if (width := form.width(stored)) is None:
        raise UnsupportedError(
            f"table {name!r} is {form.dtype} already, and cannot be stored as {stored}"
        )
    paddings = {member.padding_idx for member in members}
    return Table._from_reader(
        table_shape(form.rows, width, stored, page_rows),
        lambda start, stop: form.pack(name, arrays, start, stop, stored),
        mode=first.mode,
        # For calls on the store itself: each module passes its own.
        padding_idx=first.padding_idx if len(paddings) == 1 else None,
        **(_as_stored(form, arrays, stored) if in_place else {}),
    )


def _format(members: Sequence[Member], arrays: Arrays, in_place: bool) -> str:
    """Return the row format of a table for which none was asked."""
    form = members[0].form
    if not isinstance(form, MatrixForm) or form.element not in FLOAT_DTYPES:
        return form.dtype
    given = torch_dtype("", arrays["weight"].dtype)
    if arrays["weight"].dtype == FP8.element and given != form.element:
        return FP8.name
    if any(isinstance(member.module, nn.EmbeddingBag) for member in members):
        return FLOAT_DTYPES[form.element]
    # Converting the rows that were looked up gives what converting the table would.
    return exact_format(given) if in_place and exact_format(given) != BYTES else form.dtype


def _as_stored(form: Form, arrays: Arrays, stored: str) -> dict[str, Any]:
    """Return the table's own bytes and scales, if they are in the stored format as they lie."""
    if not isinstance(form, MatrixForm):
        return {}
    matrix, scales = arrays["weight"], arrays.get("weight_scale")
    if not all(isinstance(p, np.ndarray) and p.flags.c_contiguous for p in matrix.parts):
        return {}
    source, given = [p.view(np.uint8) for p in matrix.parts], torch_dtype("", matrix.dtype)
    if stored == FP8.name and matrix.dtype == FP8.element:
        scales = np.ones((1, 1), np.float32) if scales is None else scales
        return {"source": source, "scales": scales[:, 0] if scales.strides[0] else scales[0]}
    is_stored = given == form.element if stored == BYTES else exact_format(given) == stored
    return {"source": source} if is_stored and matrix.dtype.isnative else {}

"""Checks the arguments of a lookup, and says what is wrong with one that the kernel refused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.arrays import as_array, as_real_array
from tierstore._base.checks import check_bool
from tierstore._base.errors import (
    IdOutOfRangeError,
    InvalidTypeError,
    InvalidValueError,
    TierStoreError,
    UnknownKeyError,
    UnknownNameError,
    UnsupportedError,
)
from tierstore._base.shapes import TableShape
from tierstore._keys.given import given_key, read_keys

_FLOAT32 = np.dtype(np.float32)
NO_OFFSETS, NO_WEIGHTS = np.zeros(0, np.int64), np.zeros(0, np.float32)
_MOST_NAMES_SHOWN = 12


@dataclass(frozen=True)
class TableInfo:
    """What ``Store.tables`` says of a table."""

    rows: int
    dim: int
    dtype: str
    mode: str
    page_rows: int
    padding_idx: int | None
    max_rows: int | None = None
    """Of a keyed table, whose `rows` is the same; None for a numbered one."""
    missing: str | None = None
    """Of a keyed table: ``"skip"``, ``"raise"``, or ``"row"`` if a row stands in."""


def shape_of(info: TableInfo) -> TableShape:
    """Return the rows that a table takes, which include one that stands in for unknown keys."""
    return TableShape(info.rows + (info.missing == "row"), info.dim, info.dtype, info.page_rows)


class Request(NamedTuple):
    """Flat, contiguous and aligned arguments. Their values are the kernel's to check."""

    ids: NDArray[Any]
    offsets: NDArray[Any]
    """Where each bag starts, and perhaps where the last ends; empty if all have `bag_size` ids."""
    bags: int
    """Of each feature."""
    bag_size: int
    weights: NDArray[np.float32]
    """Empty if there are none."""
    given: object = None
    """The ids as the caller gave them, for messages."""
    sample_bags: int = 1
    """How many bags make one sample: more than one in a gather of ``[batch, length]`` ids."""

    def all_offsets(self, features: int) -> NDArray[np.int64]:
        """Return a copy of the offsets that has the last one too."""
        count = features * self.bags + 1
        if len(self.offsets) == 0:
            return np.arange(count) * self.bag_size
        return np.append(self.offsets.astype(np.int64), len(self.ids))[:count]

    def feature_offsets(self, features: int) -> NDArray[np.int64]:
        """Return where each feature's ids start, and where the last one's end."""
        return self.all_offsets(features)[np.arange(features + 1) * self.bags]


def check_table_name(name: object, tables: Mapping[str, object]) -> str:
    """Return `name` if it is one of `tables`."""
    if not isinstance(name, str):
        raise InvalidTypeError(f"a table is named by a string, not {name!r}")
    if name not in tables:
        shown = ", ".join(map(repr, list(tables)[:_MOST_NAMES_SHOWN]))
        more = ", ..." if len(tables) > _MOST_NAMES_SHOWN else ""
        raise UnknownNameError(f"there is no table {name!r}; the tables are {shown}{more}")
    return name


def check_keyed(name: object, tables: Mapping[str, TableInfo], action: str) -> None:
    """Raise unless `name` is one of `tables`, and is keyed."""
    if tables[check_table_name(name, tables)].max_rows is None:
        raise UnsupportedError(
            f"{action} needs a keyed table, and {name!r} is numbered: build it as "
            "Table(weights, keys=...), or replace its rows with Store.update"
        )


def bag_request(
    indices: object, offsets: object, weights: object, include_last_offset: object
) -> Request:
    """Read the arguments of ``lookup``, which mean what torch's ``embedding_bag``'s do."""
    has_last = include_last_offset is not False and check_bool(
        "include_last_offset", include_last_offset
    )
    ids = read_keys("indices", indices)
    if ids.ndim == 2:
        if offsets is not None:
            raise InvalidValueError("2-D indices are one bag a row, so offsets must be None")
        return Request(
            ids.ravel(), NO_OFFSETS, len(ids), ids.shape[1], _weights(weights, ids), indices
        )
    if ids.ndim != 1:
        raise InvalidValueError(f"indices must be 1-D or 2-D, not of shape {ids.shape}")
    starts = NO_OFFSETS if offsets is None else _vector("offsets", offsets)
    if not (count := len(starts)) and len(ids):
        raise InvalidValueError(f"1-D indices need offsets, and there are none for {len(ids)} ids")
    return Request(ids, starts, count and count - has_last, 0, _weights(weights, ids), indices)


def batch_request(indices: object, offsets: object, weights: object, features: int) -> Request:
    """Read the arguments of ``lookup_batch``."""
    ids, starts = _vector("indices", indices), _vector("offsets", offsets)
    bags, left_over = divmod(len(starts) - 1, features)
    if len(starts) == len(ids) == 0:
        bags = 0
    elif left_over or bags < 0:
        raise InvalidValueError(
            f"offsets must have features * batch + 1 entries, and {len(starts)} does not fit "
            f"{features} feature{'s' * (features != 1)}"
        )
    return Request(ids, starts, bags, 0, _weights(weights, ids), indices)


def gather_request(ids: NDArray[Any], given: object) -> Request:
    """Return a bag for each id of a ``gather``."""
    return Request(ids.ravel(), NO_OFFSETS, ids.size, 1, NO_WEIGHTS, given, sample_length(ids))


def sample_length(ids: NDArray[Any]) -> int:
    """Return how many ids of a ``gather`` make one sample."""
    return ids.size // len(ids) if ids.ndim > 1 and ids.size else 1


def out_array(out: object) -> NDArray[Any]:
    """Return ``out`` as an array on the same memory."""
    if not isinstance(out, np.ndarray) and not hasattr(out, "detach"):
        raise InvalidTypeError(f"out must be an array or a CPU tensor, not {type(out).__name__}")
    return as_array("out", out)


def gather_out(out: NDArray[Any], ids: NDArray[Any], width: int) -> NDArray[Any]:
    """Return the ``out`` of a gather as a matrix on the same memory, with a row for each id."""
    if out.shape != (*ids.shape, width):
        raise InvalidValueError(f"out must have shape {(*ids.shape, width)}, not {out.shape}")
    matrix = out.reshape(ids.size, width)
    if ids.size and not np.may_share_memory(matrix, out):
        raise InvalidValueError("out must have its rows evenly spaced: pass a contiguous array")
    return matrix


def check_out(
    out: object, request: Request, width: int, element: np.dtype[Any] = _FLOAT32
) -> NDArray[Any]:
    """Return ``out`` as an array that the kernel may write a result into."""
    array, size = out_array(out), element.itemsize
    if array.dtype != element:
        raise InvalidTypeError(f"out must be {element}, not {array.dtype}")
    if array.shape != (request.bags, width):
        raise InvalidValueError(f"out must have shape {(request.bags, width)}, not {array.shape}")
    flags = array.flags
    if not flags.writeable:
        raise InvalidValueError("out is read-only")
    row_step, step = array.strides
    rows_are_whole = flags.c_contiguous or (step == size and row_step >= size * width)
    if not (rows_are_whole and flags.aligned):
        raise InvalidValueError(
            "out must be aligned, with each row contiguous and apart from the rest"
        )
    for given in (request.ids, request.offsets, request.weights):
        if np.may_share_memory(array, given):
            raise InvalidValueError("out overlaps the indices, offsets or weights")
    return array


def find_fault(
    request: Request, features: Sequence[str], tables: Mapping[str, TableInfo], *, check_ids: bool
) -> TierStoreError | None:
    """Return the error for the first bad offset or id, if there is one."""
    offsets, count = request.all_offsets(len(features)), len(request.ids)
    where = f"table {features[0]!r}: " if len(set(features)) == 1 else ""
    if offsets[0] != 0:
        return InvalidValueError(f"{where}offsets must start at 0, and offsets[0] is {offsets[0]}")
    if len(wrong := np.flatnonzero((offsets[1:] < offsets[:-1]) | (offsets[1:] > count))):
        at = int(wrong[0]) + 1
        fault = (
            f"past the {count} indices"
            if offsets[at] > count
            else f"below the {offsets[at - 1]} before it"
        )
        name = features[(at - 1) // request.bags]
        return InvalidValueError(f"table {name!r}: offsets[{at}] is {offsets[at]}, {fault}")
    if offsets[-1] != count:
        return InvalidValueError(
            f"{where}the last offset must be the number of indices, {count}, not {offsets[-1]}"
        )
    for feature, name in enumerate(features if check_ids else ()):
        first, stop = offsets[feature * request.bags], offsets[(feature + 1) * request.bags]
        ids, info = request.ids[first:stop], tables[name]
        if info.max_rows is None and (
            error := find_bad_id(name, info.rows, ids, first, request.given)
        ):
            return error
    return None


def find_bad_id(
    name: str, rows: int, ids: NDArray[Any], first: int = 0, given: object = None
) -> IdOutOfRangeError | None:
    """Return the error for the first id that is no row of a table, if there is one."""
    ids = ids.astype(np.int64)  # a copy, since the caller may be changing them
    if not len(wrong := np.flatnonzero((ids < 0) | (ids >= rows))):
        return None
    position = first + wrong[0]
    shown = ids[wrong[0]] if given is None or ids[wrong[0]] >= 0 else given_key(given, position)
    return IdOutOfRangeError(
        f"table {name!r} has {rows} rows, and the id at position {position} is {shown}"
    )


def unknown_key(name: str, given: object, position: int) -> UnknownKeyError:
    """Return the error for the key at a flat position of what the caller gave."""
    return UnknownKeyError(
        f"table {name!r} has no key {given_key(given, position)}, which is at position {position}"
    )


def _vector(name: str, value: object) -> NDArray[Any]:
    array = read_keys(name, value)
    if array.ndim != 1:
        raise InvalidValueError(f"{name} must be 1-D, not of shape {array.shape}")
    return array


def _weights(value: object, ids: NDArray[Any]) -> NDArray[np.float32]:
    if value is None:
        return NO_WEIGHTS
    weights = as_real_array("per_sample_weights", value)
    if weights.shape != ids.shape:
        raise InvalidValueError(
            f"per_sample_weights must have the shape of indices, {ids.shape}, not {weights.shape}"
        )
    return np.ascontiguousarray(weights, np.float32).ravel()

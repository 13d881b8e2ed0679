"""A model in a save or in a store: writing it, opening it, and whether it fits the model at hand.

Beside its tables, the save of a whole model has the rest of its state dict as one section of bytes.
"""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tierstore._base.errors import (
    FileFormatError,
    InvalidValueError,
    UnknownNameError,
    UnsupportedError,
)
from tierstore._base.formats import FORMATS, Packed
from tierstore._base.shapes import table_shape
from tierstore._base.sizes import KIB, ceil_div, round_up
from tierstore._store import internal
from tierstore._store.save_format import MAGIC
from tierstore._store.saving import ModelState, read_store
from tierstore._store.sources import encode_rows
from tierstore._store.store import Store
from tierstore._store.table import Table
from tierstore.torch._checkpoints import StateDict
from tierstore.torch._forms import BYTES, FLOAT_DTYPES, Arrays, Form
from tierstore.torch._loading import differing
from tierstore.torch._state import other_state
from tierstore.torch._survey import Survey
from tierstore.torch._tensors import torch_dtype

# As torch aligns its own tensors. Matrix products can round differently at other alignments.
_ALIGNMENT_BYTES = 64
_SIZE_BYTES = 8
_DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if type(d) is torch.dtype}
# A table of up to 16 MiB is compared whole, and a larger one in evenly spaced runs of rows.
_RUNS, _RUN_BYTES = 256, 64 * KIB
_SMALLEST_STEP = 2**-20  # below this, fp16 values and scales have lost most of their bits
# Updates may gather where the runs lie. Their count includes repeats, and so can pass any bound.
_SAMPLING_MARGIN, _MOST_UPDATED_SHARE = 0.05, 0.9


def encode_state(tables: Sequence[str], state: StateDict) -> NDArray[np.uint8]:
    """Return the section for a model's other state. `tables` are the keys that it leaves out."""
    placed: dict[object, tuple[int, Tensor]] = {}  # each tensor, and its offset after the JSON
    size_bytes = 0

    def encode(key: str, value: Any) -> Any:
        nonlocal size_bytes
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple):
            items = [encode(key, item) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict):
            return {"dict": [encode(key, list(pair)) for pair in value.items()]}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
            raise UnsupportedError(
                f"{key!r} holds a {type(value).__name__}, and a save takes only dense tensors, "
                "numbers, text, and lists, tuples and dicts of those"
            )
        if value.is_meta:
            raise InvalidValueError(f"{key!r} is on the meta device, and has no values to save")
        if value.is_quantized:
            return {"quantised": encode(key, _quantised_parts(value))}
        tied = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
        if tied not in placed:
            placed[tied] = size_bytes, value
            size_bytes += round_up(value.nbytes, _ALIGNMENT_BYTES)
        dtype = str(value.dtype).removeprefix("torch.")
        return {"tensor": [dtype, list(value.shape), placed[tied][0]]}

    encoded = {key: encode(key, value) for key, value in state.items()}
    metadata = getattr(state, "_metadata", None)
    text = json.dumps({"tables": tables, "metadata": metadata, "state": encoded}).encode()
    start = round_up(_SIZE_BYTES + len(text), _ALIGNMENT_BYTES)
    head = (start - _SIZE_BYTES).to_bytes(_SIZE_BYTES, "little") + text
    data = np.zeros(start + size_bytes, np.uint8)
    data[:start] = np.frombuffer(head.ljust(start), np.uint8)
    for offset, tensor in placed.values():
        data[start + offset :][: tensor.nbytes] = _as_bytes(tensor).numpy()
    return data


def _quantised_parts(tensor: Tensor) -> list[Any]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return [tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()]
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return [tensor.int_repr(), scales, zero_points, tensor.q_per_channel_axis()]


def decode_state(data: NDArray[np.uint8]) -> tuple[list[str], StateDict]:
    """Return what `encode_state` was given. The tensors are views of `data`."""
    start = _SIZE_BYTES + int.from_bytes(data[:_SIZE_BYTES].tobytes(), "little")
    try:
        fields = json.loads(data[_SIZE_BYTES:start].tobytes())
        state = StateDict(
            (key, _decode(value, data[start:])) for key, value in fields["state"].items()
        )
        state._metadata = fields["metadata"]
        return fields["tables"], state
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise FileFormatError(f"the model's other state in the save is invalid: {error}") from error


def _decode(value: Any, data: NDArray[np.uint8]) -> Any:
    if isinstance(value, list):
        return [_decode(item, data) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    content = _decode(content, data)
    if kind == "dtype":
        return _DTYPES[content]
    if kind == "quantised":
        if len(content) == 3:
            return torch._make_per_tensor_quantized_tensor(*content)
        return torch._make_per_channel_quantized_tensor(*content)
    if kind != "tensor":
        return {"tuple": tuple, "dict": dict}[kind](content)
    dtype, shape, offset = _DTYPES[content[0]], content[1], content[2]
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data.data, dtype=dtype, count=count, offset=offset).view(shape)


def _as_bytes(tensor: Tensor) -> Tensor:
    """Return a tensor's values as bytes in order, on the CPU."""
    values = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def share_tensors(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Have a model that has loaded `state` use those very tensors, in place of its copies."""
    for key, own in (*model.named_parameters(), *model.named_buffers()):
        saved = state.get(key)
        is_plain = type(own) in (Tensor, nn.Parameter) and own.is_cpu and not own.is_quantized
        if (
            is_plain
            and isinstance(saved, Tensor)
            and (own.dtype, own.shape, own.stride()) == (saved.dtype, saved.shape, saved.stride())
            and torch.equal(_as_bytes(own), _as_bytes(saved))  # or a load hook has changed it
        ):
            own.data = saved


@dataclass(frozen=True)
class Save:
    """A checkpoint that `Store.save` has written."""

    path: Path
    tables: list[str]
    whole: ModelState | None
    """Its other state, if it is of a whole model."""

    @staticmethod
    def at(checkpoint: object) -> "Save | None":
        """Return the save that a checkpoint is, if it is one."""
        path = Path(checkpoint).expanduser() if isinstance(checkpoint, str | os.PathLike) else None
        if path is None or not path.is_file():
            return None
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                return None
        with read_store(path) as saved:
            return Save(path, list(saved.tables), saved.read_state())

    def open(
        self,
        survey: Survey,
        dtypes: Mapping[str, str],
        page_rows: Mapping[str, int],
        options: Mapping[str, Any],
    ) -> Store:
        """Return a store of a model's tables. If they are all kept as saved, so is their heat."""
        with read_store(self.path) as saved:
            tables = {
                found: _converted(saved.tables[found], dtypes.get(name), page_rows.get(name))
                for name, found in match_tables(survey, saved.tables, str(self.path)).items()
            }
            if tables == saved.tables:
                store = Store.open(self.path, **options)
                version = internal.reader_of(store).manifest.version
            else:
                store, version = Store(tables, **options), saved.fingerprint
        if self.whole and version != self.whole.version:
            store.close()
            raise FileFormatError(f"{self.path} was replaced while it was being read")
        return store


def _converted(table: Table, dtype: str | None, page_rows: int | None) -> Table:
    old = table.shape
    if dtype in (None, old.dtype) and page_rows in (None, old.page_rows):
        return table
    shape = table_shape(old.rows, old.dim, dtype or old.dtype, page_rows)

    def recode(start: int, stop: int) -> Packed:
        values = FORMATS[old.dtype].decode(table._read_rows(start, stop), old.dim)
        return encode_rows(shape, values, lambda index: start + index)

    read = table._read_rows if shape.dtype == old.dtype else recode
    return Table._from_reader(shape, read, mode=table.mode, padding_idx=table.padding_idx)


def match_tables(survey: Survey, source: Store | Mapping[str, Table], where: str) -> dict[str, str]:
    """Return the name in `source` of each of a model's tables, having checked that it fits."""
    held = source.tables if isinstance(source, Store) else {n: t.shape for n, t in source.items()}

    def read(name: str, start: int, stop: int) -> bytes:
        if isinstance(source, Store):
            return internal.packed_rows(source, name, start, stop).tobytes()
        return source[name]._read_rows(start, stop).tobytes()

    for name in survey.tied.keys() & held.keys():
        raise InvalidValueError(
            f"{where} holds {name!r}, which the model ties to {survey.tied[name]!r}; "
            "build the model without that tie"
        )
    names = {}
    for name, members in survey.tables.items():
        form = members[0].form
        found = [alias for member in members for alias in member.names if alias in held]
        if not found:
            raise UnknownNameError(
                f"{where} has no table {name!r}, only {list(held)}; "
                f"to leave it in the model, pass exclude=[{name!r}]"
            )
        names[name] = found[0]
        for alias in found:
            info = held[alias]
            if (width := form.width(info.dtype)) is None:
                raise InvalidValueError(
                    f"table {alias!r} is {info.dtype} in {where}, and {form.dtype} in the model"
                )
            if (info.rows, info.dim) != (form.rows, width):
                raise InvalidValueError(
                    f"table {alias!r} is {[info.rows, info.dim]} in {where}, "
                    f"and {[form.rows, width]} in the model"
                )
            if alias != found[0] and any(
                read(alias, *c) != read(found[0], *c) for c in form.chunks()
            ):
                raise differing(found[0], alias)
    return names


def check_rows(store: Store, table: str, form: Form, arrays: Arrays) -> None:
    """Raise if a checkpoint's rows differ from a store's more than rounding and updates explain."""
    info = store.tables[table]
    if info.max_rows is not None:
        return
    saved_as = FLOAT_DTYPES.get(torch_dtype(table, arrays[next(iter(form.keys))].dtype), "fp32")
    step = FORMATS[info.dtype].step + FORMATS[saved_as].step
    run_rows, compared, different = ceil_div(_RUN_BYTES, 4 * form.dim), 0, 0
    for start in range(0, form.rows, max(run_rows, ceil_div(form.rows, _RUNS))):
        stop = min(start + run_rows, form.rows)
        given = form.pack(table, arrays, start, stop, info.dtype)
        held = internal.packed_rows(store, table, start, stop)
        differs = (given != held).any(axis=1)
        if differs.any() and info.dtype != BYTES:
            ours, theirs = (FORMATS[info.dtype].decode(rows, info.dim) for rows in (given, held))
            with np.errstate(invalid="ignore"):
                allowed = step * np.abs(ours).max(axis=1) + _SMALLEST_STEP
                differs &= ~(np.abs(ours - theirs).max(axis=1) <= allowed)
        compared, different = compared + stop - start, different + int(differs.sum())
    updated = internal.updated_rows(store, table)
    share = min(updated / form.rows + _SAMPLING_MARGIN, _MOST_UPDATED_SHARE)
    if different > min(updated, share * compared):
        raise InvalidValueError(
            f"the store holds another version of table {table!r} than the checkpoint: "
            f"{different:,} of {compared:,} compared rows differ. Use the checkpoint that the "
            "store was made from or, if this is meant, one without the tables"
        )


def check_dense_layers(
    model: nn.Module | None,
    saved: ModelState,
    cure: str = "To follow whole versions, use tierstore.torch.attach",
) -> None:
    """Raise unless a model has the other state of the whole model that a store holds."""
    own = {} if model is None else other_state(model)
    for key, value in decode_state(saved.data)[1].items():
        if not _has_loaded(own.get(key), value):
            raise InvalidValueError(
                f"the store holds version {saved.version}, whose dense layers are not this "
                f"model's ({key!r} differs). {cure}"
            )


def _has_loaded(own: Any, saved: Any) -> bool:
    if isinstance(own, dict) and isinstance(saved, dict):
        return own.keys() == saved.keys() and all(_has_loaded(own[k], saved[k]) for k in saved)
    if isinstance(own, list | tuple) and isinstance(saved, list | tuple):
        return len(own) == len(saved) and all(map(_has_loaded, own, saved))
    if not (isinstance(own, Tensor) and isinstance(saved, Tensor)):
        return str(own) == str(saved)  # which holds for NaN too
    if own.is_quantized or saved.is_quantized:
        own, saved = own.dequantize(), saved.dequantize()
    return own.shape == saved.shape and torch.equal(_as_bytes(own), _as_bytes(saved.to(own.dtype)))

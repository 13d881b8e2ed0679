"""Decide where each table's rows, and each other tensor, come from. Changes nothing."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tierstore._base.errors import InvalidValueError, UnknownNameError, UnsupportedError
from tierstore._base.formats import FORMATS, FP8, FloatFormat, Packed, row_format
from tierstore._base.shapes import table_shape
from tierstore._base.sizes import MIB
from tierstore._store.table import Table
from tierstore.torch._buffers import recomputed
from tierstore.torch._checkpoints import Opener
from tierstore.torch._forms import Arrays, Form
from tierstore.torch._members import Member, join, own_tensors
from tierstore.torch._naming import Names
from tierstore.torch._survey import Survey
from tierstore.torch._tensors import as_array, as_tensor

logger = logging.getLogger("tierstore")
_REMAP_BYTES = 32 * MIB
"""How much of a mapped file may be resident before it is mapped afresh."""


@dataclass(frozen=True)
class Assignment:
    """A parameter or buffer outside the tables, and its new value."""

    module: nn.Module
    name: str
    value: Tensor


class Sources:
    """The rows of each table: from the checkpoint if there is one, else from the model."""

    def __init__(self, checkpoint: object, found: Mapping[str, Opener], survey: Survey) -> None:
        self._survey, self._given = survey, checkpoint is not None
        # Only a mapping may leave tables out. In a file, that is far more likely a wrong name.
        self._partial = isinstance(checkpoint, Mapping | None)
        if self._given and survey.packed:
            raise UnsupportedError(
                f"the quantised table {survey.packed[0]!r} stays in the model, where a checkpoint "
                "cannot load it; tier it too, or load the model first"
            )
        if len(found) == len(survey.tables) == 1 and _is_nameless(checkpoint):
            found = dict(zip(survey.tables, found.values(), strict=True))
        self._table_keys = [
            key
            for members in survey.tables.values()
            for part in members[0].behaviour.form.keys
            for key in _keys(members, part)
        ]
        self._names = Names(found, self._table_keys, list(survey.others))
        self._kept: list[str] = []

    def table(self, name: str, dtype: str | None, page_rows: int | None) -> Table:
        """Return one of the survey's tables, to be read when the store is built."""
        members = self._survey.tables[name]
        first = members[0].behaviour
        reader = _Reader(name, first.form, self._openers(name, members), dtype)
        paddings = {member.behaviour.padding_idx for member in members}
        return Table._from_reader(
            table_shape(first.form.rows, first.form.dim, reader.stored, page_rows),
            reader.read,
            mode=first.mode,
            # For calls on the store itself: each module passes its own.
            padding_idx=first.padding_idx if len(paddings) == 1 else None,
            source=None if (rows := reader.in_place()) is None else [rows],
        )

    def assignments(self, *, required: bool) -> list[Assignment]:
        """Return new values for the rest of the model. Call it after `table`.

        A file holds all of the parameters or, unless they are `required`, none. Nothing is left on
        the meta device, where torch may run a layer on real input and return garbage.
        """
        if not (self._given or required):
            return []
        others = self._survey.others
        owners: dict[Tensor, list[str]] = {}
        for key, (module, name) in others.items():
            owners.setdefault(own_tensors(module)[name], []).append(key)
        found = {tensor: self._names.take(keys) for tensor, keys in owners.items()}
        required = not self._partial and (required or any(found.values()))
        assignments = []
        for tensor, keys in owners.items():
            value = self._value(keys[0], tensor, found[tensor], required)
            assignments += [Assignment(*others[key], value) for key in keys if value is not tensor]
        if self._kept and self._names.unused:
            raise UnknownNameError(
                f"the checkpoint has {min(self._names.unused)!r}, which the model lacks, "
                f"and nothing for table {self._kept[0]!r}"
            )
        self._warn_of_the_rest()
        return assignments

    def _warn_of_the_rest(self) -> None:
        """Name state that is no parameter or buffer. It may be right already, or never be used."""
        self._names.take(self._table_keys)  # a store may have given the tables
        for path, module in self._survey.model.named_modules():
            if _loads_itself(module) and (keys := self._names.unused_within(path)):
                logger.warning(
                    "the checkpoint's %r was not loaded, since it is no parameter or buffer; "
                    "load its module with load_state_dict",
                    keys[0],
                )
            # A hook may compute it before each call, as that of weight_norm does.
            for name, value in () if module._forward_pre_hooks else vars(module).items():
                if type(value) is Tensor and value.is_meta:
                    logger.warning(
                        "%r is still on the meta device, since it is no parameter or buffer, and "
                        "may give wrong results; create it with device='cpu'",
                        join(path, name),
                    )

    def _value(self, key: str, tensor: Tensor, opener: Opener | None, required: bool) -> Tensor:
        module, name = self._survey.others[key]
        if name in module._non_persistent_buffers_set:
            if not tensor.is_meta:
                return tensor
            if (value := recomputed(self._survey.model, key)) is not None:
                return value
            if opener is None:
                raise UnsupportedError(
                    f"{key!r} is a non-persistent buffer on the meta device, so it has no value; "
                    "create it with device='cpu', or set it in its module's reset_parameters()"
                )
        if opener is not None:
            array = opener()[...]
            if scale := self._scale([key], array):
                array = array.astype(np.float32) * scale()
            return _like(key, tensor, array)
        if tensor.is_meta and not self._given:
            raise InvalidValueError(
                f"{key!r} is on the meta device, and a store or a save holds only tables; use "
                "tier(model, store=opened_or_attached, checkpoint=the_other_weights)"
            )
        if tensor.is_meta or (required and isinstance(tensor, nn.Parameter)):
            raise self._names.absent(key)
        return tensor

    def _openers(self, name: str, members: list[Member]) -> dict[str, Opener]:
        form = members[0].behaviour.form
        openers = {k: opener for k in form.keys if (opener := self._names.take(_keys(members, k)))}
        if len(openers) == len(form.keys):
            if not form.quantised and (
                scale := self._scale(members[0].keys("weight"), openers["weight"]())
            ):
                openers["weight_scale"] = scale
            return openers
        absent = members[0].keys(next(key for key in form.keys if key not in openers))[0]
        if openers or not self._partial:
            raise self._names.absent(absent)
        tensors = members[0].tensors()
        if any(tensor.is_meta for tensor in tensors.values()):
            if self._given:
                raise self._names.absent(absent)
            raise UnsupportedError(
                f"table {name!r} is on the meta device and has no rows; "
                f"pass a checkpoint that holds {absent!r}"
            )
        self._kept.append(name)
        arrays = {key: as_array(f"table {name!r}", tensors[key]) for key in form.keys}
        return {key: partial(arrays.__getitem__, key) for key in form.keys}

    def _scale(self, keys: list[str], array: NDArray[Any]) -> Opener | None:
        """Return what a float8 matrix was published with, if the model does not apply it itself."""
        names = [key + suffix for key in keys for suffix in ("_scale", "_scale_inv")]
        if "float8" not in array.dtype.name or not self._survey.others.keys().isdisjoint(names):
            return None
        if (opener := self._names.take(names)) is None:
            return None
        rows, shape = array.shape[0], opener().shape
        if len(array.shape) != 2 or shape not in ((), (1,), (1, 1), (rows,), (rows, 1)):
            raise UnsupportedError(
                f"{keys[0]!r} has scales of shape {list(shape)}; "
                "only one for each row, or one for all, can be loaded"
            )
        return lambda: np.broadcast_to(opener()[...].reshape(-1, 1), (rows, 1))


def _loads_itself(module: nn.Module) -> bool:
    """Whether ``load_state_dict`` runs code of the module's own, as for a quantised layer."""
    return bool(module._load_state_dict_pre_hooks) or any(
        getattr(getattr(module, method), "__func__", None) is not getattr(nn.Module, method)
        for method in ("_load_from_state_dict", "set_extra_state")
    )


def _keys(members: list[Member], key: str) -> list[str]:
    """Return all that a checkpoint may call one of the keys of a table's form."""
    keys = [full for member in members for full in member.keys(key)]
    if len(members[0].behaviour.form.keys) == 1:
        keys += [name for member in members for name in member.names]
    return keys


class _Reader:
    """Reads ranges of one table, with a bounded part of its file in the process at a time."""

    def __init__(self, name: str, form: Form, openers: dict[str, Opener], dtype: str | None):
        self._name, self._form, self._openers = name, form, openers
        self._arrays: Arrays | None = None
        self._resident_bytes = 0
        arrays = self._open()
        form.check(name, arrays)
        is_fp8 = arrays[form.keys[0]].dtype == FP8.element
        self.stored = row_format(
            (FP8.name if is_fp8 else form.dtype) if dtype is None else dtype
        ).name
        if form.quantised and self.stored != form.dtype:
            raise UnsupportedError(
                f"table {name!r} is quantised to {form.dtype} already, and cannot be {self.stored}"
            )

    def read(self, start: int, stop: int) -> Packed:
        arrays = self._arrays = self._arrays or self._open()
        packed = self._form.pack(self._name, arrays, start, stop, self.stored)
        mapped = [array for array in arrays.values() if isinstance(array, np.ndarray)]
        self._resident_bytes += sum(array[start:stop].nbytes for array in mapped)
        if self._resident_bytes >= _REMAP_BYTES or stop == self._form.rows:
            self._arrays, self._resident_bytes = None, 0
        return packed

    def in_place(self) -> Packed | None:
        """Return the table's own bytes, if they are in the stored format as they lie."""
        stored = FORMATS[self.stored]
        if isinstance(stored, FloatFormat):
            array = self._open()["weight"]
            lies_whole = isinstance(array, np.ndarray) and array.flags.c_contiguous
            if lies_whole and array.dtype == stored.element:
                return array.view(np.uint8)
        return None

    def _open(self) -> Arrays:
        return {key: opener() for key, opener in self._openers.items()}


def _is_nameless(checkpoint: object) -> bool:
    """Whether the checkpoint is a lone array, which is then the model's only table."""
    return not isinstance(checkpoint, Mapping) and Path(str(checkpoint)).suffix == ".npy"


def _like(key: str, tensor: Tensor, array: NDArray[Any]) -> Tensor:
    if array.shape != tuple(tensor.shape) or array.dtype.kind in "OSUMm":
        raise InvalidValueError(
            f"the checkpoint's {key!r} is {array.dtype.name} {list(array.shape)}, "
            f"but the model's is {list(tensor.shape)}"
        )
    with torch.inference_mode(False):
        value = as_tensor(np.array(array, array.dtype.newbyteorder("="), order="C"))
        # The copy is aligned as torch aligns its own tensors, which its fastest kernels want.
        value = value.to("cpu" if tensor.is_meta else tensor.device, tensor.dtype, copy=True)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(value, requires_grad=tensor.requires_grad)
        return value

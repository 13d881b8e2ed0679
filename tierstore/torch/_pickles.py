"""The files that ``torch.save`` writes, read by torch's loader of tensors and plain values."""

import argparse
import copy
import pickle
import re
import sys
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tierstore._base.errors import FileFormatError
from tierstore._base.raw import address_of
from tierstore.torch._tensors import as_array

NESTS = ("state_dict", "model_state_dict", "model")
"""Where a training checkpoint keeps the model's state."""


class State(OrderedDict[str, Any]):
    """A state dict."""

    _metadata: Any = None
    """The version of each module, by which torch reads older checkpoints."""


def open_pickle(path: Path) -> State:
    """Return a file's state dict, with its plain tensors as arrays that lie in the file."""
    mapping = np.memmap(path, np.uint8, "r") if _can_be_mapped(path) else None
    content = _load(path, mapping)
    if isinstance(content, torch.Tensor):
        content = {path.stem: content}
    if not isinstance(content, Mapping):
        raise FileFormatError(f"{path} holds a {type(content).__name__}, not a state dict")
    state = state_dict_of(content)
    if mapping is None:
        return state
    for key, value in state.items():
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu
        is_plain = is_plain and value.layout == torch.strided and not value.is_quantized
        array = as_array(key, value) if is_plain and not key.endswith("_extra_state") else None
        if array is not None and np.may_share_memory(array, mapping):
            offset = array.ctypes.data - address_of(mapping)
            state[key] = np.ndarray(array.shape, array.dtype, mapping, offset, array.strides)
        else:
            state[key] = copy.deepcopy(value)  # its module may keep it, and the map will go
    return state


def state_dict_of(content: Mapping[Any, Any]) -> State:
    """Return the model's part of a training checkpoint, or else all of it, with dotted keys."""
    if nest := next((key for key in NESTS if isinstance(content.get(key), Mapping)), None):
        return state_dict_of(content[nest])
    state = State()
    state._metadata = copy.deepcopy(getattr(content, "_metadata", None))
    for key, value in content.items():
        if isinstance(value, Mapping) and not str(key).endswith("_extra_state"):
            state.update({f"{key}.{inner}": item for inner, item in state_dict_of(value).items()})
        else:
            state[str(key)] = value
    return state


def _can_be_mapped(path: Path) -> bool:
    """Whether the file holds its tensors as memory does. torch before 1.6 wrote a stream."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            orders = {archive.read(e) for e in entries if e.filename.endswith("/byteorder")}
    except zipfile.BadZipFile:
        return False
    stored = all(entry.compress_type == zipfile.ZIP_STORED for entry in entries)
    return stored and orders <= {sys.byteorder.encode()}


def _load(path: Path, mapping: NDArray[np.uint8] | None) -> Any:
    try:
        with torch.serialization.safe_globals(_harmless_globals()):
            if mapping is None:
                return torch.load(path, map_location="cpu", weights_only=True)
            # This is torch.load(mmap=True), but on a read-only map. Its own is private and
            # writable, and Linux refuses such a map if it is larger than memory.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                storage = torch.from_numpy(mapping).untyped_storage()
            with torch.serialization._open_zipfile_reader(str(path)) as archive:
                unpickler = torch._weights_only_unpickler
                return torch.serialization._load(
                    archive, "cpu", unpickler, overall_storage=storage, encoding="utf-8"
                )
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        refused = isinstance(error, pickle.UnpicklingError)
        if refused and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise FileFormatError(
                f"{path} holds a {found[1]}, and only tensors and plain values are loaded; save "
                "model.state_dict() alone, or allow it with torch.serialization.add_safe_globals"
            ) from error
        # torch's own words for a file that it does not understand advise loading it unchecked.
        raise FileFormatError(
            f"{path} cannot be read as a safetensors, .npy or torch.save file of tensors"
            + ("" if "weights_only" in str(error) else f": {error}")
        ) from error


def _harmless_globals() -> list[Any]:
    """Return what unpickles the numbers and flags that training scripts save beside the weights."""
    scalar, array = np.float64().__reduce__()[0], np.zeros(0).__reduce__()[0]
    kinds = [type(np.dtype(kind)) for kind in ("f8", "f4", "f2", "i8", "i4", "u4", "u1", "?")]
    old_names = [(f, f"numpy.core.multiarray.{f.__name__}") for f in (scalar, array)]  # type: ignore[union-attr]
    wanted = [scalar, array, *old_names, np.ndarray, np.dtype, *kinds, argparse.Namespace]
    # Leaving safe_globals removes its entries, even those that the program had allowed before.
    allowed = torch.serialization.get_safe_globals()
    return [entry for entry in wanted if entry not in allowed]

"""The files that ``torch.save`` writes, read by torch's loader of tensors and plain values."""

import argparse
import pickle
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tierstore._base.errors import FileFormatError
from tierstore._base.raw import address_of
from tierstore.torch._tensors import as_array

_NESTS = ("state_dict", "model_state_dict", "model")


def open_pickle(path: Path) -> dict[str, Callable[[], NDArray[Any]]]:
    """Return a function for each tensor, which maps it afresh."""
    mapping = np.memmap(path, np.uint8, "r") if _can_be_mapped(path) else None
    content = _load(path, mapping)
    if isinstance(content, torch.Tensor):
        content = {path.stem: content}
    if not isinstance(content, Mapping):
        raise FileFormatError(f"{path} holds a {type(content).__name__}, not a state dict")

    def load(key: str, value: torch.Tensor | NDArray[Any]) -> NDArray[Any]:
        array = value if isinstance(value, np.ndarray) else as_array(f"{key!r} in {path}", value)
        if mapping is None or not np.may_share_memory(array, mapping):
            return array
        offset = array.ctypes.data - address_of(mapping)
        fresh = np.memmap(path, np.uint8, "r")
        return np.ndarray(array.shape, array.dtype, fresh, offset, array.strides)

    return {
        key: partial(load, key, value)
        for key, value in state_dict_of(content).items()
        if isinstance(value, torch.Tensor | np.ndarray)
    }


def state_dict_of(content: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the model's part of a training checkpoint, or else all of it, with dotted keys."""
    nest = next((key for key in _NESTS if isinstance(content.get(key), Mapping)), None)
    found = {}
    for key, value in content.items():
        if not isinstance(value, Mapping):
            found[str(key)] = value
        elif nest is None:
            found |= {f"{key}.{inner}": item for inner, item in state_dict_of(value).items()}
    return found | (state_dict_of(content[nest]) if nest else {})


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

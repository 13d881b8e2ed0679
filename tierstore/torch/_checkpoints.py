"""Checkpoints as named arrays that stay in their files until rows are read."""

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import torch
from numpy.typing import NDArray

from tierstore._base.errors import (
    FileFormatError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    UnsupportedError,
)
from tierstore.torch._pickles import open_pickle, state_dict_of
from tierstore.torch._tensors import as_array

Opener = Callable[[], NDArray[Any]]
"""Maps an array afresh. Pages that were read leave the process when the array is dropped."""

_SUFFIXES = {".safetensors", ".npy", ".pt", ".pth", ".bin", ".ckpt"}
# What a published folder is loaded from, best first. Its other files hold variants of these
# weights, shards of an older revision, or a trainer's state.
_PUBLISHED = (
    "model.safetensors.index.json",
    "*.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
_NOT_WEIGHTS = re.compile(
    r"(pytorch_)?model(\..+|-\d+-of-\d+.*)?\.(safetensors|bin)"
    r"|(training_args|optimizer|scheduler|scaler|rng_state\w*)\.(bin|pt|pth)|model\.ckpt"
)
_SAFETENSORS_DTYPES: dict[str, Any] = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16, "BOOL": "?",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1",
    "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2,
}  # fmt: skip


def open_checkpoint(checkpoint: object) -> dict[str, Opener]:
    """Return the arrays of a file, of a folder of files, or of a mapping, by name."""
    if isinstance(checkpoint, Mapping):
        return {
            key: _open_value(key, value)
            for key, value in state_dict_of(checkpoint).items()
            if not isinstance(value, torch.dtype)
        }
    if not isinstance(checkpoint, str | os.PathLike):
        raise InvalidTypeError(
            f"checkpoint must be a path or a mapping, not {type(checkpoint).__name__}"
        )
    path = Path(checkpoint).expanduser()
    return _open_folder(path) if path.is_dir() else _open_file(path)


def _open_folder(folder: Path) -> dict[str, Opener]:
    if (folder / ".metadata").is_file():
        from tierstore.torch._distributed import open_distributed  # slow to import

        return open_distributed(folder)
    files = sorted(f for f in folder.iterdir() if f.suffix in _SUFFIXES and f.name[0] != ".")
    main = next((file for name in _PUBLISHED for file in sorted(folder.glob(name))), None)
    if main is not None and main.suffix == ".json":
        return _open_index(main)
    if any(file.suffix == ".safetensors" for file in files):
        files = [file for file in files if file.suffix in (".safetensors", ".npy")]
    if main is not None:
        files = [file for file in files if not _NOT_WEIGHTS.fullmatch(file.name)]
    elif not files:
        raise MissingFileError(f"{folder} holds no safetensors, .npy or .pt file")
    arrays: dict[str, Opener] = {}
    for file in files:
        found = _open_file(file)
        if main is None and (twice := found.keys() & arrays.keys()):
            raise FileFormatError(f"more than one file in {folder} holds {min(twice)!r}")
        arrays |= found
    return arrays | (_open_file(main) if main else {})


def _open_index(path: Path) -> dict[str, Opener]:
    """Return each array that an index names, from the shard that it names."""
    try:
        places = {
            key: Path(name) for key, name in json.loads(path.read_bytes())["weight_map"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FileFormatError(
            f"{path} is not an index of shards, whose weight_map gives each key's file"
        ) from error
    shards = {}
    for name in dict.fromkeys(places.values()):
        if name.is_absolute() or ".." in name.parts or name.suffix == ".json":
            raise FileFormatError(f"{path} names {name}, which is not a shard in its folder")
        shards[name] = _open_file(path.parent / name)
    for key, name in places.items():
        if key not in shards[name]:
            raise FileFormatError(f"{path} puts {key!r} in {name}, and it is not there")
    return {key: shards[name][key] for key, name in places.items()}


def _open_value(key: str, value: object) -> Opener:
    if isinstance(value, torch.Tensor):
        return partial(as_array, repr(key), value)
    if isinstance(value, np.ndarray):
        return lambda: value
    if not isinstance(value, str | os.PathLike):
        return partial(_refuse_value, key, value)  # harmless unless the model asks for it
    arrays = _open_file(Path(value).expanduser())
    for name in (key, f"{key}.weight", *(arrays if len(arrays) == 1 else ())):
        if name in arrays:
            return arrays[name]
    raise InvalidValueError(f"{value} holds {len(arrays)} arrays, and none is named {key!r}")


def _refuse_value(key: str, value: object) -> NDArray[Any]:
    raise InvalidTypeError(
        f"checkpoint[{key!r}] must be a tensor, an array or a path, not {type(value).__name__}"
    )


def _open_file(path: Path) -> dict[str, Opener]:
    if not path.is_file():
        raise MissingFileError(f"there is no checkpoint file or folder {path} on this machine")
    if path.suffix == ".json":
        return _open_index(path)
    if path.suffix == ".distcp" or path.name == ".metadata":
        raise InvalidValueError(f"{path} is a part of a distributed checkpoint; pass its folder")
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"\x93NUMPY"):
        read = _open_npy
    elif start[8:] == b"{" or path.suffix == ".safetensors":
        read = _open_safetensors
    else:
        read = open_pickle
    version = _version(path)

    def unchanged(opener: Opener) -> NDArray[Any]:
        array = opener()
        if _version(path) != version:
            raise FileFormatError(f"{path} changed while it was being read")
        return array

    return {key: partial(unchanged, opener) for key, opener in read(path).items()}


def _version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _open_npy(path: Path) -> dict[str, Opener]:
    def load() -> NDArray[Any]:
        try:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise FileFormatError(f"{path} is not a whole .npy file of numbers: {error}") from error

    return {path.stem: load}


def _open_safetensors(path: Path) -> dict[str, Opener]:
    # The library checks the file. Its tensors are copies or writable maps, and Linux refuses a
    # writable private map that is larger than memory, so the arrays are mapped here.
    try:
        with safetensors.safe_open(path, framework="np") as checked:
            keys = checked.keys()
    except safetensors.SafetensorError as error:
        raise FileFormatError(f"{path} is not a whole safetensors file: {error}") from error
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))

    def load(key: str) -> NDArray[Any]:
        entry = header[key]
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise UnsupportedError(f"{key!r} in {path} is {entry['dtype']}, which is not supported")
        start, stop = (8 + header_bytes + offset for offset in entry["data_offsets"])
        content = np.memmap(path, np.uint8, "r")[start:stop]
        return content.view(_SAFETENSORS_DTYPES[entry["dtype"]]).reshape(entry["shape"])

    return {key: partial(load, key) for key in keys}

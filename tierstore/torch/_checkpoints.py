"""A checkpoint's files as a state dict, whose tensors stay in those files until they are used."""

import argparse
import copy
import json
import os
import pickle
import re
import sys
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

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
from tierstore._base.raw import address_of
from tierstore._store.sources import map_npy, release
from tierstore.torch._tensors import (
    SAFETENSORS_DTYPES,
    DeferredTensor,
    as_array,
    numpy_dtype,
    torch_dtype,
)

NESTS = ("state_dict", "model_state_dict", "model")
"""Where a training checkpoint keeps the model's state."""
_SUFFIXES = {".safetensors", ".npy", ".pt", ".pth", ".bin", ".ckpt"}
# What a published folder is loaded from, in the order that transformers looks. Its other files hold
# variants of these weights, shards of an older revision, or a trainer's state.
_PUBLISHED = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*.safetensors.index.json",
)
# What a distributed checkpoint's metadata may hold, beside dtypes and torch's own records.
_METADATA_GLOBALS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("collections", "OrderedDict"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}


class StateDict(OrderedDict[str, Any]):
    """A state dict, as ``nn.Module.state_dict`` returns it."""

    _metadata: Any = None
    """The version of each module, by which torch reads older checkpoints."""

    def __init__(self, *entries: Any) -> None:
        super().__init__(*entries)
        self.beside: list[str] = []
        """The keys of the tensors that were left out, as a trainer's state."""

    def add(self, other: Mapping[str, Any]) -> None:
        """Take in another file's state."""
        self.update(other)
        self._metadata = getattr(other, "_metadata", self._metadata)
        self.beside += getattr(other, "beside", ())


class Checkpoint:
    """The state in files, folders or mappings. Of a key that several hold, the last one counts."""

    def __init__(self, *sources: object) -> None:
        self._versions: dict[Path, tuple[int, ...]] = {}
        self.state = StateDict()
        for source in sources:
            self.state.add(self._open(source))
        self.state.update({key: _deferred(key, value) for key, value in self.state.items()})

    def check_unchanged(self) -> None:
        """Raise if a file was written since it was opened, as what was read may be a mixture."""
        for path, version in self._versions.items():
            if _version(path) != version:
                raise FileFormatError(f"{path} changed while it was being read")

    def _open(self, source: object) -> Mapping[str, Any]:
        if isinstance(source, Mapping):
            state = _state_dict_of(source)
            for key, value in state.items():
                if isinstance(value, str | os.PathLike) and not key.endswith("_extra_state"):
                    state[key] = self._open_value(key, Path(value).expanduser())
            return state
        if not isinstance(source, str | os.PathLike):
            raise InvalidTypeError(
                f"checkpoint must be a path or a mapping, not {type(source).__name__}"
            )
        path = Path(source).expanduser()
        return self._open_folder(path) if path.is_dir() else self._open_file(path)

    def _open_value(self, key: str, path: Path) -> Any:
        arrays = self._open_file(path)
        for name in (key, f"{key}.weight", *(arrays if len(arrays) == 1 else ())):
            if name in arrays:
                return arrays[name]
        raise InvalidValueError(f"{path} holds {len(arrays)} arrays, and none is named {key!r}")

    def _open_folder(self, folder: Path) -> Mapping[str, Any]:
        if (folder / ".metadata").is_file():
            return _open_distributed(folder)
        if main := next((file for name in _PUBLISHED for file in sorted(folder.glob(name))), None):
            return self._open_file(main)
        files = sorted(f for f in folder.iterdir() if f.suffix in _SUFFIXES and f.name[0] != ".")
        if any(file.suffix == ".safetensors" for file in files):
            files = [file for file in files if file.suffix in (".safetensors", ".npy")]
        if not files:
            raise MissingFileError(f"{folder} holds no safetensors, .npy or .pt file")
        state = StateDict()
        for found in map(self._open_file, files):
            if twice := found.keys() & state.keys():
                raise FileFormatError(f"more than one file in {folder} holds {min(twice)!r}")
            state.add(found)
        return state

    def _open_index(self, path: Path) -> Mapping[str, Any]:
        """Return each array that an index names, from the shard that it names."""
        try:
            places = {k: Path(v) for k, v in json.loads(path.read_bytes())["weight_map"].items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise FileFormatError(
                f"{path} is not an index of shards, whose weight_map gives each key's file"
            ) from error
        shards = {}
        for name in dict.fromkeys(places.values()):
            if name.is_absolute() or ".." in name.parts or name.suffix == ".json":
                raise FileFormatError(f"{path} names {name}, which is not a shard in its folder")
            shards[name] = self._open_file(path.parent / name)
        for key, name in places.items():
            if key not in shards[name]:
                raise FileFormatError(f"{path} puts {key!r} in {name}, and it is not there")
        return {key: shards[name][key] for key, name in places.items()}

    def _open_file(self, path: Path) -> Mapping[str, Any]:
        if not path.is_file():
            raise MissingFileError(f"there is no checkpoint file or folder {path} on this machine")
        if path.suffix == ".json":
            return self._open_index(path)
        if path.suffix == ".distcp" or path.name == ".metadata":
            raise InvalidValueError(
                f"{path} is a part of a distributed checkpoint; pass its folder"
            )
        self._versions[path] = _version(path)
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith(b"\x93NUMPY"):
            return {path.stem: map_npy(path)}
        is_safetensors = start[8:] == b"{" or path.suffix == ".safetensors"
        return _open_safetensors(path) if is_safetensors else _open_pickle(path)


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _state_dict_of(content: Mapping[Any, Any]) -> StateDict:
    """Return the model's part of a training checkpoint, or else all of it, with dotted keys."""
    if nest := next((key for key in NESTS if isinstance(content.get(key), Mapping)), None):
        state = _state_dict_of(content[nest])
        rest = _state_dict_of({key: value for key, value in content.items() if key != nest})
        state.beside += rest.beside + [key for key, value in rest.items() if _holds_tensor(value)]
        return state
    state = StateDict()
    state._metadata = copy.deepcopy(getattr(content, "_metadata", None))
    for key, value in content.items():
        if isinstance(value, Mapping) and not str(key).endswith("_extra_state"):
            inner = _state_dict_of(value)
            state.update({f"{key}.{name}": item for name, item in inner.items()})
            state.beside += inner.beside
        else:
            state[str(key)] = value
    return state


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return Path(value).suffix in _SUFFIXES
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def _deferred(key: str, value: Any) -> Any:
    is_array = hasattr(value, "shape") and not isinstance(value, torch.Tensor | np.generic)
    if not is_array or key.endswith("_extra_state"):
        return value
    return DeferredTensor(value.shape, torch_dtype(key, value.dtype), partial(_read, value), value)


def _read(array: Any) -> torch.Tensor:
    tensor = torch.empty(array.shape, dtype=torch_dtype("", array.dtype), device="cpu")
    as_array("", tensor)[...] = values = array[...]
    release(values)
    return tensor


def _open_safetensors(path: Path) -> dict[str, Any]:
    # The library checks the file. Its tensors are copies or writable maps, and Linux refuses a
    # writable private map that is larger than memory, so the arrays are mapped here.
    try:
        with safetensors.safe_open(path, framework="np") as checked:
            keys = checked.keys()
    except safetensors.SafetensorError as error:
        raise FileFormatError(f"{path} is not a whole safetensors file: {error}") from error
    content = np.memmap(path, np.uint8, "r")
    first = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header, arrays = json.loads(content[8:first].tobytes()), {}
    for key in keys:
        name, shape, (start, stop) = (header[key][f] for f in ("dtype", "shape", "data_offsets"))
        if name not in SAFETENSORS_DTYPES:
            raise UnsupportedError(f"{key!r} in {path} is {name}, which is not supported")
        values = content[first + start : first + stop].view(numpy_dtype(SAFETENSORS_DTYPES[name]))
        # The header counts 4-bit values, and torch counts pairs of them.
        arrays[key] = values.reshape([*shape[:-1], -1] if name == "F4" else shape)
    return arrays


def _open_pickle(path: Path) -> StateDict:
    """Return a file's state dict, with its plain tensors as arrays that lie in the file."""
    mapping = np.memmap(path, np.uint8, "r") if _can_be_mapped(path) else None
    content = _unpickle(path, mapping)
    if isinstance(content, torch.Tensor):
        content = {path.stem: content}
    if not isinstance(content, Mapping):
        raise FileFormatError(f"{path} holds a {type(content).__name__}, not a state dict")
    state = _state_dict_of(content)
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


def _unpickle(path: Path, mapping: NDArray[np.uint8] | None) -> Any:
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


def _open_distributed(folder: Path) -> dict[str, "_ShardedArray"]:
    """Return the tensors that ``torch.distributed.checkpoint`` has written, unread."""
    from torch.distributed import checkpoint  # slow to import

    class Unpickler(pickle.Unpickler):
        """torch unpickles the metadata unchecked. This builds only what belongs there."""

        def find_class(self, module: str, name: str) -> Any:
            is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
            record = vars(checkpoint.metadata).get(name)
            is_record = isinstance(record, type) and (
                module == record.__module__ == checkpoint.metadata.__name__
            )
            if not (is_dtype or is_record or (module, name) in _METADATA_GLOBALS):
                raise pickle.UnpicklingError(f"it holds a {module}.{name}, which is not loaded")
            return super().find_class(module, name)

    try:
        with (folder / ".metadata").open("rb") as file:
            metadata = Unpickler(file).load()
        reader = checkpoint.FileSystemReader(folder)
        reader.set_up_storage_reader(metadata, True)
        entries = metadata.state_dict_metadata.items()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise FileFormatError(f"{folder / '.metadata'} cannot be read: {error}") from error
    return {
        key: _ShardedArray(reader, key, entry)
        for key, entry in entries
        if isinstance(entry, checkpoint.TensorStorageMetadata)
    }


class _ShardedArray:
    """A saved tensor that can be sliced by rows. torch reads a shard whole, so the last is kept."""

    def __init__(self, reader: Any, key: str, entry: Any) -> None:
        self._reader, self._key, self._entry = reader, key, entry
        self.shape = tuple(entry.size)
        self.dtype = numpy_dtype(entry.properties.dtype)
        self._kept: dict[int, NDArray[Any]] = {}

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        if rows is Ellipsis:
            return self._read([0] * len(self.shape), list(self.shape))
        edges = sorted({0, self.shape[0], *(chunk.offsets[0] for chunk in self._entry.chunks)})
        parts = []
        for low, high in pairwise(edges):
            if low < rows.stop and rows.start < high:
                if low not in self._kept:
                    self._kept.clear()
                    self._kept[low] = self._read([low, 0], [high - low, self.shape[1]])
                parts.append(self._kept[low][max(rows.start - low, 0) : rows.stop - low])
        if rows.stop >= self.shape[0]:
            self._kept.clear()
        return np.concatenate(parts)

    def _read(self, offsets: list[int], shape: list[int]) -> NDArray[Any]:
        from torch.distributed import checkpoint

        target = torch.empty(shape, dtype=self._entry.properties.dtype, device="cpu")
        planner = checkpoint.DefaultLoadPlanner()
        planner.lookup_tensor = lambda index: target
        part = checkpoint.ChunkStorageMetadata(torch.Size(offsets), target.shape)
        try:
            items = checkpoint.planner_helpers.create_read_items_for_chunk_list(
                self._key, self._entry, [part]
            )
            if sum(item.lengths.numel() for item in items) < target.numel():
                raise ValueError("its shards do not cover it")
            self._reader.read_data(checkpoint.LoadPlan(items), planner).wait()
        except MemoryError:
            raise
        except Exception as error:
            raise FileFormatError(
                f"{self._key!r} in {self._reader.path} cannot be read: {error}"
            ) from error
        return as_array(repr(self._key), target)

"""Meta's ``dlrm_datasets``: gzip around ``torch.save((indices, offsets, lengths))``.

A torch file is a pickle, and a pickle can name any function to call. Here it can name only
stand-ins that describe tensors, so nothing of the file's choosing runs, and torch is not needed.
"""

import io
import pickle
import pickletools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tierstore._base.sizes import MIB
from tierstore.traces._parsing.arrays import (
    Archive,
    Features,
    NotATrace,
    jagged,
    read_archive,
    view,
)
from tierstore.traces._parsing.source import Selection, Source

LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
"""The pickled number that starts a file in the format that torch wrote before zip."""

_MAX_PICKLE_BYTES = MIB  # three tensors take some 300 bytes
_STORAGE_TYPES = {
    "DoubleStorage": "f8",
    "FloatStorage": "f4",
    "LongStorage": "i8",
    "IntStorage": "i4",
    "ShortStorage": "i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
}
_PARTS = "indices", "offsets", "lengths"


class _Storage(NamedTuple):
    key: str
    type_code: str


class _Tensor(NamedTuple):
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read(path: Path, selection: Selection) -> Source:
    return read_archive(path, selection, _load)


def _load(archive: Archive) -> Features:
    saved, data_of, byte_order = _load_zip(archive) if archive.names else _load_legacy(archive)
    if isinstance(saved, dict):
        saved = [saved.get(part) for part in _PARTS]
    if type(saved) not in (tuple, list) or [type(part) for part in saved] != [_Tensor] * 3:
        raise NotATrace("it must hold three tensors: (indices, offsets, lengths)")
    arrays = []
    for storage, start, shape, strides in saved:
        dtype = np.dtype(byte_order + storage.type_code)
        data = data_of(storage.key)[start * dtype.itemsize :]
        arrays.append(view(data, dtype, shape, strides=[n * dtype.itemsize for n in strides]))
    return jagged(arrays[0], arrays[1], arrays[2])


_Loaded = tuple[Any, Callable[[str], memoryview], str]


def _load_zip(archive: Archive) -> _Loaded:
    name = next((name for name in archive.names if name.endswith("/data.pkl")), "data.pkl")
    folder = name.removesuffix("data.pkl")
    saved, _ = _unpickle(io.BytesIO(archive.member(name)[:_MAX_PICKLE_BYTES]))
    big = f"{folder}byteorder" in archive.names and archive.member(f"{folder}byteorder") == b"big"
    return saved, lambda key: archive.member(f"{folder}data/{key}"), ">" if big else "<"


def _load_legacy(archive: Archive) -> _Loaded:
    head = io.BytesIO(archive.content[:_MAX_PICKLE_BYTES])
    if LEGACY_MAGIC not in head.getvalue()[:32]:
        raise NotATrace("it was not written by torch.save")
    # The magic number, a version, a note on the machine, the tensors, and the order of their data.
    *_, (saved, storages), (keys, _) = (_unpickle(head) for _ in range(5))
    data, rest = {}, archive.content[head.tell() :]
    for key in map(str, keys):
        end = 8 + int.from_bytes(rest[:8], "little") * np.dtype(storages[key]).itemsize
        if end > len(rest):
            raise ValueError("it ends before its tensors do")
        data[key], rest = rest[8:end], rest[end:]
    return saved, data.__getitem__, "<"


def _unpickle(stream: io.BytesIO) -> tuple[Any, dict[str, str]]:
    """Return the next pickled value, and the type of each storage that it refers to."""
    start = stream.tell()
    # A dry run first: it fails on any length past the end, before memory is set aside for it.
    for opcode, argument, _ in pickletools.genops(stream):
        sized = opcode.name.endswith("PUT") or opcode.name == "FRAME"
        if opcode.name.startswith("EXT") or (sized and int(argument or 0) > _MAX_PICKLE_BYTES):
            raise ValueError("its pickle does more than describe tensors")
    unpickler = _Unpickler(io.BytesIO(stream.getvalue()[start : stream.tell()]))
    return unpickler.load(), unpickler.storages


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.storages: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Fresh functions, since a pickle can also set attributes on what it is given.
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _describe_tensor(*arguments[:4])
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: {}  # noqa: PIE807
        if module == "torch" and name in _STORAGE_TYPES:
            return name
        raise NotATrace(
            f"it asks to load {module}.{name}, and only plain tensors of numbers are allowed"
        )

    def persistent_load(self, reference: Any) -> _Storage:
        key, type_code = str(reference[2]), _STORAGE_TYPES[reference[1]]
        self.storages[key] = type_code
        return _Storage(key, type_code)


def _describe_tensor(storage: Any, start: Any, shape: Any, strides: Any) -> _Tensor:
    sizes = start, *shape, *strides
    if type(storage) is not _Storage or any(type(size) is not int or size < 0 for size in sizes):
        raise pickle.UnpicklingError("a tensor in it is malformed")
    return _Tensor(storage, start, tuple(shape), tuple(strides))

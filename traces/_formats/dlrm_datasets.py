"""Meta's ``dlrm_datasets``: gzip around ``torch.save((indices, offsets, lengths))``.

A torch file is a pickle, and a pickle can name any function to call. Here it can name only
stand-ins that describe tensors, so nothing of the file's choosing runs, and torch is not needed.
"""

import io
import pickle
import pickletools
import re
from typing import Any, NamedTuple

import numpy as np

from tierstore._base.sizes import MIB
from tierstore.traces._formats import arrays
from tierstore.traces._formats.arrays import Archive, Array, ArrayTrace, view
from tierstore.traces._formats.source import ZIP_MAGIC, Source, TraceFile
from tierstore.traces._ids import BadValue

_LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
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


class _Tensor(NamedTuple):
    key: str
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def within(self, storage: Array) -> Array:
        if any(type(n) is not int or n < 0 for n in (self.start, *self.shape, *self.strides)):
            raise ValueError("a tensor in it is malformed")
        strides = [stride * storage.itemsize for stride in self.strides]
        return view(storage[self.start :].data, storage.dtype, self.shape, strides=strides)


def fits(file: TraceFile) -> bool:
    if file.start.startswith(ZIP_MAGIC) and b".npy" not in file.start:
        return bool(re.search(rb"data\.pkl|/version|/\.format_version", file.start))
    return _LEGACY_MAGIC in file.start[:32]


def read(file: TraceFile) -> Source:
    return arrays.read_archive(_load, file)


def _load(archive: Archive) -> ArrayTrace:
    saved, storages = _load_zip(archive) if archive.names else _load_legacy(archive)
    if isinstance(saved, dict):
        saved = [saved.get(part) for part in ("indices", "offsets", "lengths")]
    if type(saved) not in (tuple, list) or [type(part) for part in saved] != [_Tensor] * 3:
        raise BadValue("it must hold three tensors: (indices, offsets, lengths)")
    indices, offsets, lengths = (tensor.within(storages[tensor.key]) for tensor in saved)
    return arrays.feature_major(indices, offsets, lengths)


def _load_zip(archive: Archive) -> tuple[Any, dict[str, Array]]:
    name = next((name for name in archive.names if name.endswith("/data.pkl")), "data.pkl")
    folder = name.removesuffix("data.pkl")
    saved, types = _unpickle(io.BytesIO(archive.member(name)[:_MAX_PICKLE_BYTES]))
    big = f"{folder}byteorder" in archive.names and archive.member(f"{folder}byteorder") == b"big"
    data = {key: archive.member(f"{folder}data/{key}") for key in types}
    return saved, {key: np.frombuffer(data[key], "<>"[big] + types[key]) for key in types}


def _load_legacy(archive: Archive) -> tuple[Any, dict[str, Array]]:
    head = io.BytesIO(archive.content[:_MAX_PICKLE_BYTES])
    if _LEGACY_MAGIC not in head.getvalue()[:32]:
        raise BadValue("it was not written by torch.save")
    # The magic number, a version, a note on the machine, the tensors, and the order of their data.
    *_, (saved, types), (keys, _) = (_unpickle(head) for _ in range(5))
    storages, rest = {}, archive.content[head.tell() :]
    for key in map(str, keys):
        storages[key] = view(rest[8:], np.dtype(types[key]), [int.from_bytes(rest[:8], "little")])
        rest = rest[8 + storages[key].nbytes :]
    return saved, storages


def _unpickle(stream: io.BytesIO) -> tuple[Any, dict[str, str]]:
    """Return the next pickled value, and the type of each storage that it refers to."""
    start, types = stream.tell(), {}
    # A dry run first: it fails on any length past the end, before memory is set aside for it.
    for opcode, argument, _ in pickletools.genops(stream):
        sized = opcode.name.endswith("PUT") or opcode.name == "FRAME"
        if opcode.name.startswith("EXT") or (sized and int(argument or 0) > _MAX_PICKLE_BYTES):
            raise ValueError("its pickle does more than describe tensors")

    class LayoutUnpickler(pickle.Unpickler):
        find_class = staticmethod(_stand_in)

        def persistent_load(self, reference: Any) -> str:
            types[str(reference[2])] = _STORAGE_TYPES[reference[1]]
            return str(reference[2])

    return LayoutUnpickler(io.BytesIO(stream.getvalue()[start : stream.tell()])).load(), types


def _stand_in(module: str, name: str) -> Any:
    # Fresh functions, since a pickle can also set attributes on what it is given.
    if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
        return lambda *arguments: _Tensor(*arguments[:4])
    if (module, name) == ("collections", "OrderedDict"):
        return lambda: {}  # noqa: PIE807
    if module == "torch" and name in _STORAGE_TYPES:
        return name
    raise BadValue(f"it asks to load {module}.{name}, and only plain tensors are allowed")

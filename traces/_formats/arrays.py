"""Arrays inside files, mapped and read a piece at a time. NumPy's are never unpickled."""

import contextlib
import errno
import io
import math
import mmap
import re
import struct
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tierstore._base.errors import FileFormatError
from tierstore._base.sizes import MIB
from tierstore.traces._blocks import Bags, Ints, block_samples, check_empty_bags
from tierstore.traces._formats.cells import whole_numbers
from tierstore.traces._formats.source import Records, Source, TraceFile, is_damage
from tierstore.traces._ids import BadValue
from tierstore.traces._tables import find_columns, listing

NPY_MAGIC, ZIP_MAGIC = b"\x93NUMPY", b"PK\x03\x04"
MAX_FEATURES = 1 << 16
Array = NDArray[Any]


class ArrayTrace(NamedTuple):
    """What a file holds of a trace."""

    names: Sequence[str]
    samples: int
    lookups: int
    read: Callable[[int, int, int], Bags]
    """Takes a feature, and a range of samples that goes on where its last one stopped."""


class Archive:
    """A file, and the members of a zip file, mapped into memory."""

    def __init__(self, file: TraceFile, stream: IO[bytes]) -> None:
        self._file = file
        self.maps: list[mmap.mmap] = []
        self.content = self._map(stream)
        self._zip = zipfile.ZipFile(stream) if self.content[:2] == b"PK" else None
        self.names = self._zip.namelist() if self._zip else []

    def member(self, name: str) -> memoryview:
        """Return the bytes of a member, once their checksum has been verified."""
        if self._zip is None or name not in self.names:
            raise ValueError(f"it lacks its part {name!r}")
        entry = self._zip.getinfo(name)
        with self._zip.open(entry) as stream:
            if entry.compress_type != zipfile.ZIP_STORED and entry.file_size:
                with self._file.unpack(stream) as copy:
                    return self._map(copy)
            while entry.CRC and stream.read(MIB):  # torch may leave checksums out, as zeros
                pass
        # The data follows a local header of 30 bytes, which ends with the sizes of two more fields.
        start = entry.header_offset + 30
        start += sum(struct.unpack_from("<HH", self.content, start - 4))
        return self.content[start : start + entry.file_size]

    def _map(self, file: IO[bytes]) -> memoryview:
        self.maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return memoryview(self.maps[-1])


def view(content: memoryview, dtype: np.dtype[Any], shape: Sequence[int], **layout: Any) -> Array:
    """Return an array of numbers that lies in `content`."""
    if dtype.kind not in "iuf":
        raise BadValue(f"it holds an array of {dtype}, where numbers are needed")
    # NumPy's own check of strides can overflow.
    last = sum((n - 1) * step for n, step in zip(shape, layout.get("strides", ()), strict=False))
    if min(shape, default=0) < 0 or max(math.prod(shape) * dtype.itemsize, last) > content.nbytes:
        raise ValueError(f"an array of shape {shape} passes the end of its data")
    return np.ndarray(shape, dtype, content, **layout)


def read_archive(file: TraceFile, load: Callable[[Archive], ArrayTrace]) -> Source:
    """Return a source, to be read once, of the features that `load` finds in a file."""
    with file.open_seekable() as stream, _blaming(path := file.path):
        archive = Archive(file, stream)
        unread = [(load(archive), archive.maps)]
    names, samples, lookups, _ = unread[0][0]
    check_empty_bags(path, samples * len(names), lookups)
    positions = find_columns(path, file.options.columns, names) or tuple(range(len(names)))

    def whole(bags: Bags) -> Bags:
        ids = np.array(bags.ids)
        return Bags(bags.offsets, whole_numbers(ids) if ids.dtype.kind == "f" else ids)

    def records() -> Iterator[Records]:
        (*_, read), maps = unread.pop()  # so that unpacked files go with this
        step = block_samples(samples, lookups, len(names))
        for start in range(0, samples, step):
            with _blaming(path):
                block = [whole(read(at, start, min(start + step, samples))) for at in positions]
            for pages in maps:
                pages.madvise(mmap.MADV_DONTNEED)
            yield Records(block, file.counting("sample", start))

    return Source(records, tuple(names[at] for at in positions), positions)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except BadValue as error:
        raise FileFormatError(f"{path} cannot be read as a trace: {error}") from None
    except Exception as error:  # zip, pickle and NumPy's headers raise many types between them
        if not (is_damage(error) or getattr(error, "errno", None) == errno.EINVAL):
            raise
        raise FileFormatError(f"{path} is truncated or malformed: {error}") from None


def dense(tables: Sequence[Array] | Array, names: Sequence[str] = ()) -> ArrayTrace:
    """Return the features of arrays that are each ``[samples]`` or ``[samples, ids]``."""
    names = _table_names(len(tables), names)
    if any(ids.ndim not in (1, 2) or len(ids) != len(tables[0]) for ids in tables):
        raise BadValue("each table must be [samples] or [samples, ids], for the same samples")

    def read(feature: int, start: int, stop: int) -> Bags:
        ids = tables[feature][start:stop]
        return Bags(np.arange(len(ids) + 1) * ids[0].size, ids.ravel())

    return ArrayTrace(names, len(tables[0]), sum(ids.size for ids in tables), read)


def jagged(
    indices: Array, offsets: Array | None, lengths: Array | None, names: Sequence[str] = ()
) -> ArrayTrace:
    """Return the features of bags that lie one feature after another, as in FBGEMM."""
    if indices.ndim != 1 or (offsets is not None and offsets.ndim != 1):
        raise BadValue("indices and offsets must both be one-dimensional")
    count = len(lengths) if lengths is not None and lengths.ndim == 2 else len(names) or 1
    names, lookups = _table_names(count, names), len(indices)
    bags = np.asarray(offsets if lengths is None else lengths).size
    if lengths is None and offsets is not None and bags:
        # torch's embedding_bag leaves the last offset out, and FBGEMM does not.
        bags -= bool(offsets[-1] >= lookups if count == 1 else bags % count)
    samples, left_over = divmod(bags, count)
    if left_over or (offsets is not None and len(offsets) - bags not in (0, 1)):
        raise ValueError(f"its offsets or lengths do not fit {count} x {samples} bags")
    sizes = None if lengths is None else lengths.reshape(count, samples)

    def stored(first: int, last: int) -> Ints:
        bounds = _integers(np.asarray(offsets)[first : last + 1])
        return bounds if len(bounds) > last - first else np.append(bounds, lookups)

    if offsets is None:
        cursors = np.append(0, np.cumsum(np.asarray(sizes).sum(axis=1, dtype=np.int64)))
        span = 0, cursors[-1]
    else:
        span = stored(0, 0)[0], stored(bags, bags)[0]
    if span != (0, lookups):
        raise ValueError(f"its bags span {span[0]} to {span[1]}, but it has {lookups} indices")

    def read(feature: int, start: int, stop: int) -> Bags:
        if offsets is not None:
            bounds = stored(feature * samples + start, feature * samples + stop)
        elif sizes is not None:
            bounds = np.cumsum(np.append(cursors[feature], _integers(sizes[feature, start:stop])))
            cursors[feature] = bounds[-1]
        wrong = (bounds[:-1] < 0) | (bounds[1:] < bounds[:-1]) | (bounds[1:] > lookups)
        if sizes is not None:
            wrong |= np.diff(bounds) != sizes[feature, start:stop]
        if wrong.any():
            raise ValueError(
                f"at sample {start + wrong.argmax() + 1} of {names[feature]}, offsets fall, "
                "pass the end of the indices, or disagree with lengths"
            )
        return Bags(bounds - bounds[0], indices[bounds[0] : bounds[-1]])

    return ArrayTrace(names, samples, lookups, read)


def _table_names(count: int, names: Sequence[str]) -> Sequence[str]:
    if not 0 < count <= MAX_FEATURES:
        raise BadValue(f"it has {count} tables, and the limit is 1 to {MAX_FEATURES:,}")
    if names and not len(set(names)) == len(names) == count:
        raise BadValue(f"it needs {count} different table names")
    return names or [f"table_{index}" for index in range(count)]


def _integers(values: Array) -> Ints:
    return whole_numbers(values) if values.dtype.kind == "f" else values.astype(np.int64)


def fits_npy(file: TraceFile) -> bool:
    # A table that is declared by a name of its own can only be the one that bags read.
    return file.start.startswith(NPY_MAGIC) and not (fits_bags(file) and file.options.declared)


def fits_bags(file: TraceFile) -> bool:
    """Tell whether this is a 2-D array of which nothing says that its columns are tables."""
    shape = re.match(rb"(?s)\x93NUMPY.*?'shape': \(\d+, (\d+)\)", file.start[:256])
    if not shape or shape[1] == b"1" or file.options.columns:
        return False
    is_criteo = shape[1] == b"26" and "sparse" in file.path.name  # as TorchRec saves it
    return not (is_criteo or any(re.fullmatch(r"(table_)?\d+", n) for n in file.options.declared))


def read_npy(file: TraceFile, *, bags: bool = False) -> Source:
    def load(archive: Archive) -> ArrayTrace:
        ids = _array(archive.content)
        if _header(archive.content)[0][ids.nbytes :][: len(NPY_MAGIC)] == NPY_MAGIC:
            raise BadValue("it holds several arrays, one after another; save each in its own file")
        return dense(ids if ids.ndim == 3 else ids.T if ids.ndim == 2 and not bags else [ids])

    return read_archive(file, load)


def read_bags(file: TraceFile) -> Source:
    return read_npy(file, bags=True)


def fits_npz(file: TraceFile) -> bool:
    return file.start.startswith(ZIP_MAGIC) and b".npy" in file.start


def read_npz(file: TraceFile) -> Source:
    return read_archive(file, _load_npz)


def _load_npz(archive: Archive) -> ArrayTrace:
    stored = {name.removesuffix(".npy"): name for name in archive.names}
    members = {key.lower(): name for key, name in stored.items()}

    def array(*keys: str) -> Array | None:
        return next((_array(archive.member(members[key])) for key in keys if key in members), None)

    if (indices := array("indices")) is not None:
        if "format" in members and archive.member(members["format"])[-3:] in (b"csc", b"bsr"):
            raise BadValue("a sparse matrix must be stored by rows: save its tocsr()")
        offsets, lengths = array("offsets", "indptr"), array("lengths")
        names = _names(archive.member(members["tables"])) if "tables" in members else []
        if offsets is None and lengths is None:
            return dense(indices if indices.ndim == 3 else [indices], names)
        return jagged(indices, offsets, lengths, names)
    if (ids := array("x_cat", "x_cat_t")) is not None:  # Criteo, as facebookresearch/dlrm saves it
        return dense(ids.T if "x_cat" in members else ids)
    if not (stored and all(map(str.isdecimal, stored))):  # else as MLPerf does, a table in each
        raise BadValue(
            "it needs an array named indices or X_cat, or arrays named 0, 1 and so on, and it has "
            + (listing(list(stored)) or "none")
        )
    names = sorted(stored, key=int)
    return dense([_array(archive.member(stored[name])) for name in names], names)


def _header(content: memoryview) -> tuple[memoryview, tuple[int, ...], bool, np.dtype[Any]]:
    head = io.BytesIO(content[:MIB])
    first = npy.read_magic(head) == (1, 0)
    header = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(head)
    return content[head.tell() :], *header


def _array(content: memoryview) -> Array:
    data, shape, fortran, dtype = _header(content)
    return view(data, dtype, shape, order="F" if fortran else "C")


def _names(content: memoryview) -> list[str]:
    data, _, _, dtype = _header(content)
    if dtype.kind not in "US" or len(data) > 16 * MIB:
        raise BadValue("its array named tables must hold the tables' names as strings")
    return np.frombuffer(data, dtype).astype(str).tolist()

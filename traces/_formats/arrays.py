"""Arrays inside files, mapped and read a piece at a time. NumPy's are never unpickled."""

import functools
import io
import math
import mmap
import re
import struct
import zipfile
from collections.abc import Callable, Sequence
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tierstore._base.sizes import MIB
from tierstore.traces._formats.source import NPY_MAGIC, ZIP_MAGIC, Records, Source, TraceFile
from tierstore.traces._ids import BadValue, whole_numbers
from tierstore.traces._tables import listing
from tierstore.traces._trace import Ints, Jagged, block_samples, check_empty_bags, to_offsets

MAX_FEATURES = 1 << 16
_TORCHREC_NAME = r"(day_\d+|train)_sparse[._]"
Array = NDArray[Any]
ArrayTrace = tuple[Sequence[str], int, int, Callable[[int, int, int], Jagged]]
"""The names of the features, the samples, the lookups, and a function that returns bags. It takes
a feature, and a range of samples that goes on where that feature's last range stopped."""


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
                with self._file.unpacked(stream) as copy:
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


def read_archive(load: Callable[[Archive], ArrayTrace], file: TraceFile) -> Source:
    """Return a source, to be read once, of the features that `load` finds in a file."""
    with file.open() as stream, file.unpacked(stream) as plain:
        names, samples, lookups, read = load(archive := Archive(file, plain))
    check_empty_bags(file.path, samples * len(names), lookups)
    step = block_samples(samples, lookups, len(names))

    def records(positions: Sequence[int]) -> Records:
        with file.open():  # which reports what is wrong in the arrays
            for start in range(0, samples, step):
                block = (read(at, start, min(start + step, samples)) for at in positions)
                copies = [Jagged(offsets, _integers(ids)) for offsets, ids in block]
                for pages in archive.maps:
                    pages.madvise(mmap.MADV_DONTNEED)
                yield copies, file.counting("sample", start)

    return Source(records, names, names)


def dense(tables: Sequence[Array] | Array, names: Sequence[str] = ()) -> ArrayTrace:
    """Return the features of arrays that are each ``[samples]`` or ``[samples, ids]``."""
    names = _table_names(len(tables), names)
    if any(ids.ndim not in (1, 2) or len(ids) != len(tables[0]) for ids in tables):
        raise BadValue("each table must be [samples] or [samples, ids], for the same samples")

    def read(feature: int, start: int, stop: int) -> Jagged:
        ids = tables[feature][start:stop]
        return Jagged(np.arange(len(ids) + 1) * ids[0].size, ids.ravel())

    return names, len(tables[0]), sum(ids.size for ids in tables), read


def feature_major(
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
        bounds = _integers(np.asarray(offsets)[first : last + 1]).astype(np.int64, copy=False)
        return bounds if len(bounds) > last - first else np.append(bounds, lookups)

    if offsets is None:
        cursors = to_offsets(np.asarray(sizes).sum(axis=1, dtype=np.int64))
        span = 0, cursors[-1]
    else:
        span = stored(0, 0)[0], stored(bags, bags)[0]
    if span != (0, lookups):
        raise ValueError(f"its bags span {span[0]} to {span[1]}, but it has {lookups} indices")

    def read(feature: int, start: int, stop: int) -> Jagged:
        if offsets is not None:
            bounds = stored(feature * samples + start, feature * samples + stop)
        elif sizes is not None:
            bounds = cursors[feature] + to_offsets(_integers(sizes[feature, start:stop]))
            cursors[feature] = bounds[-1]
        wrong = (bounds[:-1] < 0) | (bounds[1:] < bounds[:-1]) | (bounds[1:] > lookups)
        if sizes is not None:
            wrong |= np.diff(bounds) != sizes[feature, start:stop]
        if wrong.any():
            place = f"at sample {start + wrong.argmax() + 1} of {names[feature]}"
            raise ValueError(f"{place}, offsets fall, pass the indices, or disagree with lengths")
        return Jagged(bounds - bounds[0], indices[bounds[0] : bounds[-1]])

    return names, samples, lookups, read


def _table_names(count: int, names: Sequence[str]) -> Sequence[str]:
    if not 0 < count <= MAX_FEATURES:
        raise BadValue(f"it has {count} tables, and the limit is 1 to {MAX_FEATURES:,}")
    if names and not len(set(names)) == len(names) == count:
        raise BadValue(f"it needs {count} different table names")
    return names or [f"table_{index}" for index in range(count)]


def _integers(values: Array) -> Array:
    """Return a copy, which outlives the pages of the file."""
    return whole_numbers(values) if values.dtype.kind == "f" else np.array(values)


def fits_npy(file: TraceFile) -> bool:
    # A table that is declared by a name of its own can only be the one that bags read.
    return file.start.startswith(NPY_MAGIC) and not (fits_bags(file) and file.declared)


def fits_bags(file: TraceFile) -> bool:
    """Tell whether this is a 2-D array of which nothing says that its columns are tables."""
    shape = re.match(rb"(?s)\x93NUMPY.*?'shape': \(\d+, (\d+)\)", file.start[:256])
    if not shape or shape[1] == b"1" or file.columns:
        return False
    is_criteo = shape[1] == b"26" and re.match(_TORCHREC_NAME, file.path.name)
    return not (is_criteo or any(re.fullmatch(r"(table_)?\d+", name) for name in file.declared))


def _load_npy(archive: Archive, bags: bool = False) -> ArrayTrace:
    ids = _array(archive.content)
    if _header(archive.content)[0][ids.nbytes :][: len(NPY_MAGIC)] == NPY_MAGIC:
        raise BadValue("it holds several arrays, one after another; save each in its own file")
    return dense(ids if ids.ndim == 3 else ids.T if ids.ndim == 2 and not bags else [ids])


def fits_npz(file: TraceFile) -> bool:
    return file.start.startswith(ZIP_MAGIC) and b".npy" in file.start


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
        return feature_major(indices, offsets, lengths, names)
    if (ids := array("x_cat", "x_cat_t")) is not None:  # Criteo, as facebookresearch/dlrm saves it
        return dense(ids.T if "x_cat" in members else ids)
    if not (stored and all(map(str.isdecimal, stored))):  # else as MLPerf does, a table in each
        needed = "an array named indices or X_cat, or arrays named 0, 1 and so on"
        raise BadValue(f"it needs {needed}, and it has {listing(list(stored)) or 'none'}")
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


read_npz = functools.partial(read_archive, _load_npz)
read_npy = functools.partial(read_archive, _load_npy)
read_bags = functools.partial(read_archive, functools.partial(_load_npy, bags=True))

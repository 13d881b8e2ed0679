"""Arrays inside files, read a piece at a time: the common ground of NumPy's and torch's files."""

import contextlib
import errno
import math
import mmap
import struct
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import FileFormatError
from tierstore._base.sizes import MIB
from tierstore.traces._core.blocks import Bags, Ints, block_samples
from tierstore.traces._core.ids import BadValue
from tierstore.traces._core.names import find_columns
from tierstore.traces._parsing.cells import whole_numbers
from tierstore.traces._parsing.files import is_damage, open_seekable, unpack
from tierstore.traces._parsing.source import Records, Selection, Source, check_empty_bags, counting

MAX_FEATURES = 1 << 16
Array = NDArray[Any]


class Features(NamedTuple):
    """What a file holds of a trace."""

    names: Sequence[str]
    samples: int
    lookups: int
    read: Callable[[int, int, int], Bags]
    """Takes a feature, and a range of samples that goes on where its last one stopped."""


class Archive:
    """A file, and the members of a zip file, mapped into memory."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path = path
        self.warnings: list[str] = []
        self.maps: list[mmap.mmap] = []
        self.content = self._map(file)
        self._zip = zipfile.ZipFile(file) if self.content[:2] == b"PK" else None
        self.names = self._zip.namelist() if self._zip else []

    def member(self, name: str) -> memoryview:
        """Return the bytes of a member, once their checksum has been verified."""
        if self._zip is None or name not in self.names:
            raise ValueError(f"it lacks its part {name!r}")
        entry = self._zip.getinfo(name)
        with self._zip.open(entry) as stream:
            if entry.compress_type != zipfile.ZIP_STORED and entry.file_size:
                with unpack(stream, self.path) as copy:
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


def read_archive(path: Path, selection: Selection, load: Callable[[Archive], Features]) -> Source:
    """Return a source, to be read once, of the features that `load` finds in a file."""
    with open_seekable(path) as file, _blaming(path):
        archive = Archive(path, file)
        unread = [(load(archive), archive.maps)]
    names, samples, lookups, _ = unread[0][0]
    warnings = archive.warnings
    check_empty_bags(path, samples * len(names), lookups)
    positions = find_columns(path, selection.columns, names) or tuple(range(len(names)))

    def whole(bags: Bags) -> Bags:
        ids = np.array(bags.ids)
        if ids.dtype.kind == "f":
            if np.abs(ids).max(initial=0) > 2 ** (np.finfo(ids.dtype).nmant + 1):
                warnings.append(
                    f"{path.name} stores ids as floats too short for them, so rows that were "
                    "neighbours may have become one."
                )
            ids = whole_numbers(ids, exact=False)
        return Bags(bags.offsets, ids)

    def records() -> Iterator[Records]:
        (*_, read), maps = unread.pop()  # so that unpacked files go with this
        step = block_samples(samples, lookups, len(names))
        for start in range(0, samples, step):
            with _blaming(path):
                block = [whole(read(at, start, min(start + step, samples))) for at in positions]
            for pages in maps:
                pages.madvise(mmap.MADV_DONTNEED)
            yield Records(block, counting(path, "sample", start))

    return Source(tuple(names[at] for at in positions), records, positions, warnings=warnings)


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


def dense(tables: Sequence[Array] | Array, names: Sequence[str] = ()) -> Features:
    """Return the features of arrays that are each ``[samples]`` or ``[samples, ids]``."""
    names = _table_names(len(tables), names)
    if any(ids.ndim not in (1, 2) or len(ids) != len(tables[0]) for ids in tables):
        raise BadValue("each table must be [samples] or [samples, ids], for the same samples")

    def read(feature: int, start: int, stop: int) -> Bags:
        ids = tables[feature][start:stop]
        return Bags(np.arange(len(ids) + 1) * ids[0].size, ids.ravel())

    return Features(names, len(tables[0]), sum(ids.size for ids in tables), read)


def jagged(
    indices: Array, offsets: Array | None, lengths: Array | None, names: Sequence[str] = ()
) -> Features:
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

    return Features(names, samples, lookups, read)


def _table_names(count: int, names: Sequence[str]) -> Sequence[str]:
    if not 0 < count <= MAX_FEATURES:
        raise BadValue(f"it has {count} tables, and the limit is 1 to {MAX_FEATURES:,}")
    if names and not len(set(names)) == len(names) == count:
        raise BadValue(f"it needs {count} different table names")
    return names or [f"table_{index}" for index in range(count)]


def _integers(values: Array) -> Ints:
    return whole_numbers(values) if values.dtype.kind == "f" else values.astype(np.int64)

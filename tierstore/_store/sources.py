"""Where a table's rows come from, and in which files they lie if they can be served from there."""

import contextlib
import logging
import mmap
import os
import re
import stat
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from tierstore._base.errors import CapacityError, FileFormatError
from tierstore._base.files import PathLike, check_path, explained
from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._base.sizes import HUGE_PAGE_BYTES, format_size
from tierstore._flash.files import is_in_memory
from tierstore._flash.layout import Extent, Home, HotCopy, SourceFile
from tierstore._memory import linux

logger = logging.getLogger("tierstore")
_SHARED = re.compile(r"VmFlags:.* sh\b")  # of a mapping through which its file can be written


@dataclass(frozen=True)
class RowSource:
    """A table's rows: from arrays, a save, a checkpoint, or any function."""

    read: Callable[[int, int], Packed]
    """Returns the rows ``start:stop`` in the stored format."""
    parts: Sequence[Packed | Extent] | None = None
    """The same rows, one part after another, if they lie in that format in arrays or a save."""
    scales: NDArray[Any] | None = None
    """If the parts have FP8 values alone: one scale for all rows, or one for each."""
    hot_copy: HotCopy | None = None


def map_npy(given: PathLike) -> NDArray[Any]:
    """Return the mapped array of a .npy file."""
    path = check_path(given)
    with explained(f"cannot open {path}"):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FileFormatError(f"{path} is not a .npy file: that is one regular file")
        try:
            return np.lib.format.open_memmap(path, "r")
        except ValueError as error:
            raise FileFormatError(f"{path} is not a whole .npy file of numbers: {error}") from None


def unmapped(packed: Packed, array: NDArray[Any], start: int, stop: int) -> Packed:
    """Return what was made of an array's rows, and keep a mapped array out of resident memory.

    `packed` may be a view, whose pages the next chunk releases. So the last chunk is copied.
    """
    packed = packed.copy() if stop >= len(array) and _shared_mapping(array) else packed
    release(array[max(2 * start - stop, 0) : stop])
    return packed


def _shared_mapping(array: NDArray[Any]) -> mmap.mmap | None:
    owner: Any = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    mapping = owner.base.obj if isinstance(owner.base, memoryview) else owner.base
    if not isinstance(mapping, mmap.mmap):
        return None
    with memoryview(mapping) as view:  # a private mapping would lose its changes
        return mapping if view.readonly or getattr(owner, "mode", None) in ("r+", "w+") else None


def release(rows: NDArray[Any]) -> None:
    """Take rows of a mapped file out of resident memory. They stay in the page cache."""
    if not rows.size or (mapping := _shared_mapping(rows)) is None:
        return
    origin = address_of(np.frombuffer(mapping, np.uint8))
    low, high = (bound - origin for bound in byte_bounds(rows))
    # A fault maps its neighbours too, so some of what was released before has come back.
    low = max(low - HUGE_PAGE_BYTES, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    with contextlib.suppress(OSError):  # locked memory stays, which does no harm
        mapping.madvise(mmap.MADV_DONTNEED, low, high - low)


def find_homes(sources: Mapping[str, RowSource | None], files: contextlib.ExitStack) -> list[Home]:
    """Return where the parts of each source lie, in files that stay open with `files`.

    An array that lies in no file is copied to one in memory. None stands for an empty table.
    """
    finder, homes = _FileFinder(files), []
    for name, source in sources.items():
        if source is None or source.parts is None:
            homes.append(Home([]))
            continue
        extents = [finder.extent_of(name, part) for part in source.parts if part.size]
        scales: Extent | float | None = None
        if (given := source.scales) is not None and given.size == 1:
            scales = float(given.item())
        elif given is not None:
            dtype = given.dtype if given.dtype.name == "bfloat16" else np.float32
            scales = finder.extent_of(name, np.ascontiguousarray(given, dtype))
        homes.append(Home(extents, scales, source.hot_copy))
    if finder.copied:
        logger.warning(
            "table %r is no unchanged mapping of a file, so its tier in place is emulated in "
            "memory; save the table to a .npy file and pass that, or give the tier a path",
            finder.copied[0],
        )
    return homes


class _FileFinder:
    """Finds the files behind mapped arrays, and opens each once."""

    def __init__(self, files: contextlib.ExitStack) -> None:
        self._resources = files
        self._mappings: list[linux.MappedRange] = []
        self._files: dict[tuple[int, int], SourceFile] = {}  # by device and inode
        self._memory: SourceFile | None = None
        self.copied: list[str] = []

    def extent_of(self, name: str, part: NDArray[Any] | Extent) -> Extent:
        if isinstance(part, Extent):
            return part
        self._mappings = self._mappings or linux.mappings()
        start, end = address_of(part), address_of(part) + part.nbytes
        # Advice on a part of a mapping splits it in the kernel's list.
        ranges = [each for each in self._mappings if each.start < end and start < each.end]
        origins = {(each.inode, each.offset - each.start) for each in ranges}
        is_changed = any(each.sizes.get(kind) for each in ranges for kind in ("Anonymous", "Swap"))
        file = None if is_changed or len(origins) != 1 else self._open(ranges[0])
        # A write to shared memory sets no time, so it would go unnoticed.
        if not file or (is_in_memory(file.descriptor) and _SHARED.search(ranges[0].details)):
            return self._copy(name, part)
        return Extent(file, ranges[0].offset + start - ranges[0].start, part.nbytes)

    def _open(self, mapping: linux.MappedRange) -> SourceFile | None:
        names, path = [mapping.path], mapping.path.removesuffix(" (deleted)")
        if path != mapping.path:  # it can still be reached through an open descriptor
            links = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
            names += (link for link in links if os.path.realpath(link) == mapping.path)
        for name in names if mapping.inode else ():
            with explained(f"cannot open {path}"), contextlib.suppress(FileNotFoundError):
                status = os.stat(name)
                if status.st_ino == mapping.inode and stat.S_ISREG(status.st_mode):
                    if (key := (status.st_dev, status.st_ino)) not in self._files:
                        self._files[key] = self._keep(path, os.open(name, os.O_RDONLY))
                        # A write through a mapping sets no time if its page is dirty already.
                        with contextlib.suppress(OSError):  # as on a read-only file system
                            os.fdatasync(self._files[key].descriptor)
                    return self._files[key]
        return None

    def _copy(self, name: str, part: NDArray[Any]) -> Extent:
        if part.nbytes > (available := linux.available_memory_bytes() or part.nbytes):
            raise CapacityError(
                f"table {name!r} is no unchanged mapping of a file, and a copy needs "
                f"{format_size(part.nbytes)} of the {format_size(available)} of memory that is "
                "left; save it to a .npy file and pass that, or give the tier a path"
            )
        self._memory = self._memory or self._keep("", os.memfd_create("tierstore"))
        self.copied.append(name)
        with open(self._memory.descriptor, "ab", closefd=False) as file:
            return Extent(self._memory, file.tell(), file.write(part.view(np.uint8).data))

    def _keep(self, path: str, descriptor: int) -> SourceFile:
        self._resources.callback(os.close, descriptor)
        return SourceFile(path, descriptor)

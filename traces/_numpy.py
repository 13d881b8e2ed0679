"""NumPy's ``.npy`` and ``.npz``. Nothing in them is ever unpickled."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from tierstore._base.sizes import MIB
from tierstore.traces._core.ids import BadValue
from tierstore.traces._core.names import listing
from tierstore.traces._parsing.arrays import (
    Archive,
    Array,
    Features,
    dense,
    jagged,
    read_archive,
    view,
)
from tierstore.traces._parsing.source import Selection, Source

MAGIC = b"\x93NUMPY"
_CRITEO_TABLES = 26


def read_npy(path: Path, selection: Selection) -> Source:
    def load(archive: Archive) -> Features:
        ids = _array(archive.content)
        if _header(archive.content)[0][ids.nbytes :][: len(MAGIC)] == MAGIC:
            raise BadValue("it holds several arrays, one after another; save each in its own file")
        if ids.ndim == 2 and ids.shape[1] not in (1, _CRITEO_TABLES) and not selection.columns:
            archive.warnings.append(
                f"Each column of {path.name} is read as a table. If a row is one bag of one "
                "table, save it with numpy.savez(file, indices=array)."
            )
        return dense(ids.T if ids.ndim == 2 else ids if ids.ndim == 3 else [ids])

    return read_archive(path, selection, load)


def read_npz(path: Path, selection: Selection) -> Source:
    return read_archive(path, selection, _load_npz)


def _load_npz(archive: Archive) -> Features:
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

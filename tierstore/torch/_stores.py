"""Tables that are in a store or a save already, and whether they fit a model."""

import os
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from tierstore._base.errors import FileFormatError, InvalidValueError, UnknownNameError
from tierstore._base.formats import FORMATS, Packed
from tierstore._base.shapes import TableShape, table_shape
from tierstore._store import internal
from tierstore._store.saving import ModelState, read_store
from tierstore._store.saving.header import MAGIC
from tierstore._store.store import Store
from tierstore._store.table import Table, encode_rows
from tierstore.torch._rows import differing
from tierstore.torch._survey import Survey


def is_save(checkpoint: object) -> bool:
    """Whether a checkpoint is the file that `Store.save` writes."""
    if not isinstance(checkpoint, str | os.PathLike):
        return False
    if not (path := Path(checkpoint).expanduser()).is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def match_tables(survey: Survey, source: Store | Mapping[str, Table], where: str) -> dict[str, str]:
    """Return the name in `source` of each of a model's tables, having checked that it fits."""
    held = source.tables if isinstance(source, Store) else {n: t.shape for n, t in source.items()}

    def read(name: str, start: int, stop: int) -> bytes:
        if isinstance(source, Store):
            return internal.packed_rows(source, name, start, stop).tobytes()
        return source[name]._read_rows(start, stop).tobytes()

    for name in survey.tied.keys() & held.keys():
        raise InvalidValueError(
            f"{where} holds {name!r}, which the model ties to {survey.tied[name]!r}; "
            "build the model without that tie"
        )
    names = {}
    for name, members in survey.tables.items():
        form = members[0].form
        found = [alias for member in members for alias in member.names if alias in held]
        if not found:
            raise UnknownNameError(
                f"{where} has no table {name!r}, only {list(held)}; "
                f"to leave it in the model, pass exclude=[{name!r}]"
            )
        names[name] = found[0]
        for alias in found:
            info = held[alias]
            if (width := form.width(info.dtype)) is None:
                raise InvalidValueError(
                    f"table {alias!r} is {info.dtype} in {where}, and {form.dtype} in the model"
                )
            if (info.rows, info.dim) != (form.rows, width):
                raise InvalidValueError(
                    f"table {alias!r} is {[info.rows, info.dim]} in {where}, "
                    f"and {[form.rows, width]} in the model"
                )
            if alias != found[0] and any(
                read(alias, *c) != read(found[0], *c) for c in form.chunks()
            ):
                raise differing(found[0], alias)
    return names


def read_model(checkpoint: Any) -> tuple[ModelState | None, list[str]]:
    """Return a save's other state, if it is of a whole model, and the names of its tables."""
    with closing(read_store(Path(checkpoint).expanduser())) as saved:
        return saved.read_state(), list(saved.tables)


def open_save(
    checkpoint: Any,
    whole: ModelState | None,
    survey: Survey,
    dtypes: Mapping[str, str],
    page_rows: Mapping[str, int],
    options: Mapping[str, Any],
) -> Store:
    """Return a store of the model's tables. If they are all kept as saved, so is their heat."""
    path = Path(checkpoint).expanduser()
    with closing(read_store(path)) as saved:
        tables = {}
        for name, found in match_tables(survey, saved.tables, str(path)).items():
            tables[found] = _converted(saved.tables[found], dtypes.get(name), page_rows.get(name))
        is_as_saved = tables == saved.tables
        store = Store.open(path, **options) if is_as_saved else Store(tables, **options)
        version = internal.reader_of(store).manifest.version if is_as_saved else saved.fingerprint
    if whole and version != whole.version:
        store.close()
        raise FileFormatError(f"{path} was replaced while it was being read")
    return store


def _converted(table: Table, dtype: str | None, page_rows: int | None) -> Table:
    old = table.shape
    if dtype in (None, old.dtype) and page_rows in (None, old.page_rows):
        return table
    shape = table_shape(old.rows, old.dim, dtype or old.dtype, page_rows)
    read = table._read_rows if shape.dtype == old.dtype else partial(_recoded, table, shape)
    return Table._from_reader(shape, read, mode=table.mode, padding_idx=table.padding_idx)


def _recoded(table: Table, shape: TableShape, start: int, stop: int) -> Packed:
    values = FORMATS[table.shape.dtype].decode(table._read_rows(start, stop), shape.dim)
    return encode_rows(shape, values, lambda index: start + index)

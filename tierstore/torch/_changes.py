"""The rows that a state dict would change in a store: found and checked first, written later."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._base.errors import UnsupportedError
from tierstore._base.formats import FORMATS, Packed
from tierstore._store import internal
from tierstore.torch._forms import Arrays
from tierstore.torch._weight import BoundTable


@dataclass(frozen=True)
class Change:
    """New values for a table, all of which its format can hold."""

    table: BoundTable
    arrays: Arrays
    ids: list[NDArray[np.int64]]
    """The rows that differ from the store's, in chunks."""


def find_change(table: BoundTable, arrays: Arrays) -> Change:
    """Compare a table's entries in a state dict with the store, and refuse what cannot load."""
    name, form, store = table.name, table.form, table.handle.store
    form.check(name, arrays)
    stored, ids = table.stored_dtype(), []
    for start, stop in form.chunks():
        new = form.pack(name, arrays, start, stop, stored)
        old = internal.packed_rows(store, name, start, stop)
        if np.array_equal(new, old):
            continue
        if form.quantised:
            # torch.ao keeps a zero point in place of the bias, which may cost its last bit.
            given, held = (FORMATS[stored].decode(rows, form.dim) for rows in (new, old))
            if not (np.abs(given - held) <= 1e-6 * np.abs(held).max(axis=1, keepdims=True)).all():
                raise UnsupportedError(
                    f"table {name!r} is quantised, and new rows would be quantised again; "
                    "load them before tier(), or pass them as its checkpoint"
                )
        else:
            ids.append(start + np.flatnonzero((new != old).any(axis=1)))
    if ids and table.handle.serves_other_models():
        raise UnsupportedError(
            f"table {name!r} is shared with a copy of the model, which would change too; "
            "drop the copy or, if that is meant, use store.update"
        )
    return Change(table, arrays, ids)


def apply_changes(changes: Sequence[Change]) -> None:
    """Write the changes. If the store fails part-way, put the old rows back."""
    for handle in {change.table.handle for change in changes if change.ids}:
        if handle.is_shared:  # its workers would get the new rows, and keep their dense layers
            handle.check_unchanged()
    with contextlib.ExitStack() as undo:
        for change in changes:
            table, store = change.table, change.table.handle.store
            for ids in change.ids:
                old = internal.packed_rows(store, table.name, ids[0], ids[-1] + 1)[ids - ids[0]]
                arrays = {key: array[ids] for key, array in change.arrays.items()}
                rows = table.form.unpack(arrays, table.stored_dtype())
                store.update(table.name, ids, rows)
                undo.callback(_put_back, table, ids, old)
        undo.pop_all()


def _put_back(table: BoundTable, ids: NDArray[Any], rows: Packed) -> None:
    values = FORMATS[table.stored_dtype()].decode(rows, table.form.dim)
    table.handle.store.update(table.name, ids, values)

"""Parts tensors that a model ties and its checkpoint does not, as ``from_pretrained`` does.

A model that is built from its configuration alone may tie an output layer that was trained apart.
"""

import logging
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from tierstore._base.formats import FORMATS, Packed
from tierstore._base.shapes import TableShape
from tierstore._store import internal
from tierstore._store.requests import TableInfo
from tierstore._store.saving import read_store
from tierstore._store.store import Store
from tierstore.torch._checkpoints import Opener
from tierstore.torch._members import address, join
from tierstore.torch._naming import Names

logger = logging.getLogger("tierstore")
# Matrices that were trained apart differ throughout, and a table may be too large to read whole.
_COMPARED_VALUES = 1 << 20
Stored = Mapping[str, tuple[TableInfo | TableShape, Callable[[int, int], Packed]]]
"""For each table of a store or a save, its shape and a function that reads a range of its rows."""


@contextmanager
def _stored_tables(store: Store | None, save: Any) -> Iterator[Stored]:
    """Yield the tables of whichever is given."""
    if save is not None:
        with closing(read_store(Path(save).expanduser())) as saved:
            yield {name: (table.shape, table.packed_rows) for name, table in saved.tables.items()}
    elif store is not None:
        yield {n: (i, partial(internal.packed_rows, store, n)) for n, i in store.tables.items()}
    else:
        yield {}


def untie(
    model: nn.Module, arrays: Mapping[str, Opener], store: Store | None, save: Any, undo: ExitStack
) -> None:
    """Give a tied parameter a tensor of its own if it is to be loaded with values of its own."""
    ties: dict[Hashable, dict[tuple[nn.Module, str], list[str]]] = {}
    keys = []
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            keys.append(key := join(path, name))
            aliases = ties.setdefault(address(parameter), {}).setdefault((module, name), [])
            aliases += [key, key.removesuffix(".weight")]  # the second is a table's name
    tied = [tie for tie in ties.values() if len(tie) > 1]
    if not tied:
        return
    names = Names(arrays, [next(iter(tie.values()))[0] for tie in tied], keys)
    with _stored_tables(store, save) as stored:
        for tie in tied:
            versions: list[tuple[NDArray[Any], nn.Parameter, str]] = []
            for (module, name), aliases in tie.items():
                if (values := _first_values(aliases, names, stored)) is None:
                    continue
                old = module.get_parameter(name)
                new = next((p for v, p, _ in versions if np.array_equal(v, values, True)), None)
                if new is None and versions:
                    new = nn.Parameter(old.detach().clone(), old.requires_grad)
                    message = "%r is no longer tied to %r, since their saved values differ"
                    logger.warning(message, aliases[0], versions[0][2])
                versions.append((values, old if new is None else new, aliases[0]))
                undo.callback(module._parameters.update, {name: old})
                module._parameters[name] = versions[-1][1]


def _first_values(aliases: list[str], names: Names, stored: Stored) -> NDArray[Any] | None:
    """Return the start of a tensor, from the checkpoint or else from the stored tables."""
    if opener := names.take(aliases):
        array = opener()
        rows = slice(0, _rows(array.shape)) if len(array.shape) == 2 else ...
        return np.array(array[rows], np.float32)
    for alias in aliases:
        if alias in stored:
            info, read = stored[alias]
            return FORMATS[info.dtype].decode(read(0, _rows((info.rows, info.dim))), info.dim)
    return None


def _rows(shape: tuple[int, ...]) -> int:
    return min(shape[0], math.ceil(_COMPARED_VALUES / max(shape[1], 1)))

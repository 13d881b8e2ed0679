"""Finding columns by the names and positions that people type."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from tierstore._base.errors import InvalidValueError, UnknownNameError

TYPE = re.compile(r"(?i):(token|float)([_ ]seq)?$")
"""What RecBole writes after the name of a column."""


def fold(name: str) -> str:
    """Return `name` without what varies between copies of a header: case, spaces and ``_-``."""
    name = unicodedata.normalize("NFKC", TYPE.sub("", name).lstrip("#") or name)
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name.casefold())


def is_position(name: str) -> bool:
    """Tell whether `name` is a position, or a range of them."""
    return re.fullmatch(r"[0-9]{1,9}(-[0-9]{1,9})?", name) is not None


def find_name(name: str, names: Sequence[str], path: object = "the trace") -> int | None:
    """Return the position of `name`, preferring the exact spelling."""
    found = [index for index, other in enumerate(names) if other == name] or [
        index
        for index, other in enumerate(names)
        if fold(other) == fold(name) and not fold(name).isdigit()  # "1-3" is not "13"
    ]
    if len(found) > 1:
        raise InvalidValueError(
            f"columns {found[0]} and {found[1]} of {path} are both named {name!r}; "
            "choose one by its position"
        )
    return found[0] if found else None


def find_column(path: Path, name: str, names: Sequence[str]) -> int:
    """Return the position of the column that `name` names or numbers."""
    if (index := find_name(name, names, path)) is not None:
        return index
    if re.fullmatch(r"[0-9]{1,9}", name) and int(name) < len(names):
        return int(name)
    raise UnknownNameError(f"{path} has no column {name!r}; its columns are {listing(names)}")


def find_columns(path: Path, wanted: Sequence[str], names: Sequence[str]) -> tuple[int, ...]:
    """Return the positions of columns, and of ranges such as ``1-3`` or ``C1-C26``."""
    positions = tuple(at for name in wanted for at in _find_range(path, name, names))
    if len(set(positions)) < len(positions):
        raise InvalidValueError(f"the columns {listing(wanted)} name one column of {path} twice")
    return positions


def _find_range(path: Path, name: str, names: Sequence[str]) -> range:
    try:
        first = last = find_column(path, name, names)
    except UnknownNameError:
        if not (ends := re.fullmatch(r"([^-]+?) *- *([^-]+)", name)):
            raise
        first, last = (find_column(path, end, names) for end in ends.groups())
    if first > last:
        raise InvalidValueError(f"the range of columns {name!r} runs backwards in {path}")
    return range(first, last + 1)


def listing(names: Sequence[str], most: int = 12) -> str:
    """Return the first few of `names`, for a message."""
    shown = ", ".join(repr(name[:40]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"

"""What makes a table keyed: the keys that it begins with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tierstore._base.checks import check_int
from tierstore._base.errors import InvalidValueError, UnknownKeyError
from tierstore._keys.buckets import MOST_ROWS
from tierstore._keys.given import given_key, key_vector

KeysAndRows = tuple[NDArray[np.int64], NDArray[np.int64]]


@dataclass(frozen=True, eq=False)
class Keys:
    """The keys that a table begins with."""

    read: Callable[[int, int], KeysAndRows]
    """Returns the keys that the rows ``start:stop`` have, and their rows, which ascend."""
    max_rows: int
    missing: str
    """With ``"row"``, the table has one more row, after `max_rows`, which stands in."""

    @classmethod
    def listed(
        cls, keys: NDArray[np.int64], rows: NDArray[np.int64] | None, max_rows: int, missing: str
    ) -> Self:
        """Take keys that are in memory. With no `rows`, key ``i`` has row ``i``."""

        def read(start: int, stop: int) -> KeysAndRows:
            if rows is None:
                return keys[start:stop], np.arange(start, min(stop, len(keys)))
            own = slice(*np.searchsorted(rows, [start, stop]))
            return keys[own], rows[own]

        return cls(read, max_rows, missing)

    @property
    def table_rows(self) -> int:
        """The rows that the table needs."""
        return self.max_rows + (self.missing == "row")

    def read_all(self) -> KeysAndRows:
        """Return every key, and its row."""
        return self.read(0, self.max_rows)


def check_keys(given: object, rows: int, max_rows: object, missing: str) -> Keys:
    """Return the keys of a table that has so many rows now."""
    keys = key_vector("keys", given)
    if len(keys) != rows:
        raise InvalidValueError(f"{rows} rows need as many keys, not {len(keys)}")
    ordered = np.sort(keys)
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        first, second = np.flatnonzero(keys == repeated[0])[:2]
        raise InvalidValueError(
            f"the key {given_key(given, second)} is repeated, at positions {first} and {second}"
        )
    most = rows if max_rows is None else check_int("max_rows", max_rows, rows, MOST_ROWS - 1)
    return Keys.listed(keys, None, most, missing)


def unknown_key(name: str, given: object, position: int) -> UnknownKeyError:
    """Return the error for the key at a flat position of what the caller gave."""
    return UnknownKeyError(
        f"table {name!r} has no key {given_key(given, position)}, which is at position {position}"
    )

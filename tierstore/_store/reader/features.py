"""What the kernel must know of the features of a call, worked out once for each kind of call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tierstore._base.checks import check_choice
from tierstore._base.errors import InvalidTypeError, InvalidValueError
from tierstore._base.formats import FORMATS, FloatFormat
from tierstore._base.raw import address_of
from tierstore._base.sizes import CACHE_LINE_BYTES
from tierstore._kernels.records import FEATURE, MODES, NO_PADDING, STORED, WIDENED
from tierstore._store.requests import TableInfo, check_table_name
from tierstore._store.table import check_padding

_MOST_REMEMBERED = 4096
_FLOAT32, _UINT8 = np.dtype(np.float32), np.dtype(np.uint8)
UNPADDED: Any = object()
"""A ``padding_idx`` that pools every id, where None would leave out the table's own."""


class Features:
    """A ``FEATURE`` record for each of `names`, side by side in the result.

    With `gathered_as`, the one feature's rows are not pooled, but copied into that type. They keep
    their stored bits unless it is float32.
    """

    def __init__(
        self,
        tables: Mapping[str, TableInfo],
        names: Sequence[str],
        modes: Sequence[str],
        paddings: Sequence[int | None],
        gathered_as: np.dtype[Any] | None = None,
    ) -> None:
        self.names, self.modes = tuple(names), tuple(modes)
        self.count = len(names)
        indices = {name: index for index, name in enumerate(tables)}
        infos = [tables[name] for name in names]
        columns = np.cumsum([0, *(info.dim for info in infos)])
        self.records = np.zeros(len(names), FEATURE)
        self.records["table"] = [indices[name] for name in names]
        self.records["column"] = columns[:-1]
        self.records["mode"] = [MODES[mode] for mode in modes]
        self.records["padding"] = [NO_PADDING if row is None else row for row in paddings]
        self.has_keys = any(info.max_rows is not None for info in infos)
        self.address = address_of(self.records)
        row_bytes = np.array([FORMATS[info.dtype].row_bytes(info.dim) for info in infos])
        self.element = _FLOAT32 if gathered_as is None else gathered_as
        is_stored = self.element != _FLOAT32
        if gathered_as is not None:
            self.records["mode"] = STORED if is_stored else WIDENED
        self.result_bytes = int(row_bytes[0] if is_stored else 4 * columns[-1])
        self.width = self.result_bytes // self.element.itemsize
        # A lookup costs its row, and about a line for its entry and for a row that straddles.
        self.cost_bytes = row_bytes + CACHE_LINE_BYTES
        self.mean_cost_bytes = int(self.cost_bytes.mean())

    def check_weighted(self) -> None:
        """Refuse per-sample weights unless every feature is summed, as torch does."""
        if self.modes.count("sum") < len(self.modes):
            name, mode = next(
                pair for pair in zip(self.names, self.modes, strict=True) if pair[1] != "sum"
            )
            raise InvalidValueError(
                f"per_sample_weights need mode 'sum', and table {name!r} is pooled by {mode!r}"
            )


class FeatureCache:
    """Turns the table names and options of a call into `Features`."""

    def __init__(self, tables: Mapping[str, TableInfo]) -> None:
        self._tables = tables
        self._known: dict[Any, Features] = {}
        self._by_mode: dict[tuple[object, object, object], Features] = {}
        self._for_rows: dict[object, Features] = {}
        self._all = self.for_batch(tuple(tables))

    def for_bags(self, name: object, mode: object, padding_idx: object) -> Features:
        """Return the one feature of a ``lookup``."""
        is_row = padding_idx is not None and padding_idx is not UNPADDED
        if not is_row:
            try:
                return self._by_mode[name, mode, padding_idx]
            except (KeyError, TypeError):
                pass
        info = self._tables[name := check_table_name(name, self._tables)]
        chosen = info.mode if mode is None else check_choice("mode", mode, MODES)
        if is_row:
            return self._single(name, chosen, check_padding(padding_idx, info.rows, info.max_rows))
        padding = info.padding_idx if padding_idx is None else None
        features = self._by_mode[name, mode, padding_idx] = self._single(name, chosen, padding)
        return features

    def for_rows(self, name: object) -> Features:
        """Return the one feature of a ``gather``. The maximum of one row is that very row."""
        try:
            return self._for_rows[name]
        except (KeyError, TypeError):
            pass
        return self._for_rows.setdefault(name, self.for_rows_in(name, _FLOAT32))

    def for_rows_in(self, name: object, element: np.dtype[Any]) -> Features:
        """Return the one feature of a ``gather`` into an array of this type."""
        name = check_table_name(name, self._tables)
        stored = FORMATS[self._tables[name].dtype]
        own = stored.element if isinstance(stored, FloatFormat) else _FLOAT32
        if element not in (own, _FLOAT32):
            allowed = "float32" if own == _FLOAT32 else f"float32 or {own}"
            raise InvalidTypeError(f"out must be {allowed} for table {name!r}, not {element}")
        return self._single(name, "max", None, element)

    def for_stored_rows(self, name: object) -> Features:
        """Return the one feature of a gather of rows as bytes, in any format."""
        return self._single(check_table_name(name, self._tables), "max", None, _UINT8)

    def for_batch(self, names: Iterable[str] | None) -> Features:
        """Return the features of a ``lookup_batch``."""
        if names is None:
            return self._all
        if isinstance(names, str | set | frozenset) or not isinstance(names, Iterable):
            raise InvalidTypeError(f"tables must be a list of table names, not {names!r}")
        names = tuple(names)
        try:
            return self._known[names]
        except (KeyError, TypeError):
            infos = [self._tables[check_table_name(name, self._tables)] for name in names]
        if not names:
            raise InvalidValueError("tables is empty: name at least one, or pass None for all")
        modes, paddings = [info.mode for info in infos], [info.padding_idx for info in infos]
        return self._remember(names, Features(self._tables, names, modes, paddings))

    def _single(
        self, name: str, mode: str, padding: int | None, gathered_as: np.dtype[Any] | None = None
    ) -> Features:
        key = Features, name, mode, padding, gathered_as  # unlike any tuple of names
        return self._known.get(key) or self._remember(
            key, Features(self._tables, [name], [mode], [padding], gathered_as)
        )

    def _remember(self, key: Any, features: Features) -> Features:
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        self._known[key] = features
        return features

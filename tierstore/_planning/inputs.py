"""The arguments that `replay`, `analyze` and `plan` have in common."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tierstore._base.errors import InvalidTypeError, InvalidValueError
from tierstore._base.shapes import TableShape, table_shape
from tierstore.traces import Trace, open_trace

TraceSource = Trace | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Progress = Callable[[int, int], object]
"""Called with the work done and its total."""


def as_trace(source: TraceSource, seed: int) -> Trace:
    """Return `source` as a trace that has something to replay."""
    trace = source if isinstance(source, Trace) else open_trace(source, seed=seed)
    if trace.lookups == 0:
        raise InvalidValueError(f"the trace has no lookups ({trace.description})")
    return trace


def as_list(name: str, value: Any) -> list[Any]:
    """Return one item, or several, as a list that is not empty."""
    several = isinstance(value, Sequence | np.ndarray) and not isinstance(value, str | bytes)
    if several and len(value) == 0:
        raise InvalidValueError(f"{name} must not be empty")
    return list(value) if several else [value]


def as_mapping(name: str, value: object) -> dict[str, Any]:
    """Return a mapping from names, or None, as a dict."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise InvalidTypeError(f"{name} must be a mapping from names, not {value!r}")
    return dict(value)


def parse_share(text: str) -> float | None:
    """Return the share that ``0.25`` or ``25%`` stands for, or None for any other text."""
    text = text.strip()
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None


def check_progress(progress: Progress | None) -> Progress:
    """Return something to call, even if the caller wants no progress."""
    if progress is not None and not callable(progress):
        raise InvalidTypeError(f"progress must be a function of (done, total), not {progress!r}")
    return progress or (lambda done, total: None)


def shapes_of(trace: Trace, dim: int, dtype: str, page_rows: int | None) -> dict[str, TableShape]:
    """Return the tables' shapes.

    A table's own `dim` and `dtype` are facts, and win. A recorded page size is only how that store
    was set, so `page_rows` wins over it.
    """
    table_shape(1, dim, dtype, page_rows)  # a wrong option is refused even if no table uses it
    return {
        table.name: table_shape(
            table.rows, table.dim or dim, table.dtype or dtype, page_rows or table.page_rows
        )
        for table in trace.tables
    }

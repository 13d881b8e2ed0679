"""Values as plain data, and as plain text."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

PYTHON_ONLY = {"json": False}
"""Metadata of a field that is too long, or too raw, to print."""


def to_plain(value: Any) -> Any:
    """Return dataclasses, arrays and paths as what strict JSON holds. NaN becomes None."""
    if dataclasses.is_dataclass(value):
        shown = (f.name for f in dataclasses.fields(value) if f.metadata.get("json", True))
        return {name: to_plain(getattr(value, name)) for name in shown}
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return to_plain(value.tolist())
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def printable(text: object) -> str:
    """Return `text` with control characters spelt out, so that no terminal or parser obeys them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))

"""Row formats. Each file has all that is particular to one kind, as `RowFormat` lays out."""

from tierstore._base.checks import check_choice
from tierstore._base.formats.floats import BF16, BYTES, FP16, FP32, FloatFormat
from tierstore._base.formats.fp8 import FP8
from tierstore._base.formats.interface import Packed, RowFormat
from tierstore._base.formats.quantised import INT4, INT8, QuantisedFormat

__all__ = ["FP8", "FloatFormat", "Packed", "QuantisedFormat", "RowFormat"]

FORMATS: dict[str, RowFormat] = {f.name: f for f in (FP32, FP16, BF16, INT8, INT4, FP8, BYTES)}
FORMAT_OF = {f.element_name: f for f in FORMATS.values() if f.element_name}
"""The format that keeps the bits of each type of NumPy's or torch's, by the type's name."""


def row_format(name: object) -> RowFormat:
    """Return the format that a ``dtype`` argument names."""
    return FORMATS[check_choice("dtype", name, FORMATS)]

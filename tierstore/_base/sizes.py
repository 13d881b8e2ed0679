"""Sizes as people write them: ``4096``, ``"8GiB"``, ``"1.5 GB"`` or ``"5%"``."""

import numbers
import re
from fractions import Fraction
from pathlib import Path

from tierstore._base.errors import InvalidTypeError, InvalidValueError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
CACHE_LINE_BYTES = 64
MAX_BYTES = 1 << 60

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SIZE = re.compile(r"\s*(\d{1,30}\.?\d{0,30}|\.\d{1,30})\s*([a-z]*|%)\s*", re.IGNORECASE)


def _huge_page_bytes() -> int:
    try:
        return int(Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size").read_text())
    except (OSError, ValueError):
        return 2 * MIB


HUGE_PAGE_BYTES = _huge_page_bytes()


def parse_size(name: str, value: object, *, total_bytes: int | None = None) -> int:
    """Return `value` in bytes, rounded down. A percentage is of `total_bytes`, if that is given."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        size = int(value)
    elif isinstance(value, float) and value.is_integer() and value != 1:
        size = int(value)  # 8e9 is a size; 1.0 and 0.05 were more likely meant as shares
    elif isinstance(value, str):
        size = _parse_text(name, value, total_bytes)
    else:
        raise InvalidTypeError(
            f"{name} must be a whole number of bytes or text like {_forms(total_bytes)}, "
            f"not {value!r}"
        )
    if not 0 <= size <= MAX_BYTES:
        raise InvalidValueError(f"{name} must be between 0 bytes and 1 EiB, not {value!r}")
    return size


def format_size(size_bytes: float) -> str:
    """Return a size for people to read, such as ``"1.5 GiB"``."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(size_bytes) >= 1024**power:
            return f"{size_bytes / 1024**power:.1f} {unit}"
    return f"{size_bytes:.0f} B"


def ceil_div(value: int, divisor: int) -> int:
    """Return the quotient, rounded up."""
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    """Return the least multiple of `multiple` that is not below `value`."""
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    """Return the least power of two that is not below `value`."""
    return 1 << max(value - 1, 0).bit_length()


def _parse_text(name: str, text: str, total_bytes: int | None) -> int:
    if match := _SIZE.fullmatch(text):
        amount, unit = Fraction(match[1]), match[2].lower()
        if unit == "%" and total_bytes is not None:
            if amount > 100:
                raise InvalidValueError(f"{name} must be at most 100%, not {text!r}")
            return int(amount * total_bytes / 100)
        if unit in _UNITS and (_UNITS[unit] > 1 or amount.denominator == 1):
            return int(amount * _UNITS[unit])
    raise InvalidValueError(f"{name} must be a size like {_forms(total_bytes)}, not {text!r}")


def _forms(total_bytes: int | None) -> str:
    return "'8GiB' or '500MB'" if total_bytes is None else "'8GiB', '500MB' or '5%'"

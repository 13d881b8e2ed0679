"""Advises ``MADV_RANDOM`` on mapped files, and leaves them as they were afterwards.

Without it, each fault reads 128 KiB or more around its row, which floods the disk and the page
cache. Its price is that Linux no longer notices which of those pages are in use, and evicts hot
ones as soon as cold ones. That matters little here, since the hot rows are in a faster tier.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tierstore._base.formats import Packed
from tierstore._base.raw import address_of
from tierstore._memory import linux

_ADVICE_BY_FLAG: dict[str, linux.Advice] = {"rr": "random", "sr": "sequential"}


class _Range(NamedTuple):
    start: int
    end: int
    before: linux.Advice


# Those of each open store. Two stores may serve one array, as during a reload.
_advised: dict[object, list[_Range]] = {}


@contextlib.contextmanager
def advised_random(arrays: Sequence[Packed]) -> Iterator[None]:
    """Advise on the parts of files behind some arrays, which must outlive the block."""
    key, ranges = object(), []
    mappings = [mapping for mapping in linux.mappings() if mapping.inode]
    for array in arrays:
        for mapping in mappings:
            start = max(mapping.start, address_of(array))
            end = min(mapping.end, address_of(array) + array.nbytes)
            if start < end:
                ranges.append(_Range(start, end, _advice_before(start, end, mapping)))
    _advised[key] = ranges
    _advise_all()
    try:
        yield
    finally:
        for start, end, before in _advised.pop(key):
            linux.advise(start, end - start, before)
        _advise_all()


def _all_ranges() -> list[_Range]:
    return [each for ranges in list(_advised.values()) for each in ranges]


def _advise_all() -> None:
    for start, end, _ in _all_ranges():
        linux.advise(start, end - start, "random")


def _advice_before(start: int, end: int, mapping: linux.MappedRange) -> linux.Advice:
    for other in _all_ranges():
        if other.start < end and start < other.end:
            return other.before
    found = re.search(r"^VmFlags:.* (rr|sr)\b", mapping.details, re.MULTILINE)
    return _ADVICE_BY_FLAG[found[1]] if found else "normal"

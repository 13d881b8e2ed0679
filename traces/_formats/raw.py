"""Binary records, as cache simulators use them: one table, and one lookup to a sample."""

from collections.abc import Iterator

import numpy as np

from tierstore._base.errors import FileFormatError
from tierstore.traces._blocks import BLOCK_LOOKUPS, Bags
from tierstore.traces._formats.arrays import NPY_MAGIC
from tierstore.traces._formats.source import Records, Source, TraceFile

KEY_TYPES = {"int32-be": ">i4", "int64-be": ">i8", "int32-le": "<i4", "int64-le": "<i8"}
# libCacheSim's. "next" is the number of the key's next record; if none, -1 or the largest.
_ORACLE = np.dtype([("time", "<u4"), ("key", "<u8"), ("size", "<u4"), ("next", "<i8")])


def fits_oracle(file: TraceFile) -> bool:
    """Tell whether a file starts with records whose times rise and that each point ahead."""
    records = np.frombuffer(file.start, _ORACLE, len(file.start) // _ORACLE.itemsize)
    again = (records["next"] != -1) & (records["next"] != np.iinfo(np.int64).max)
    ahead = (records["next"] > np.arange(len(records))) & (records["next"] < 1 << 40)
    falls = np.count_nonzero(records["time"][1:] < records["time"][:-1])
    plausible = len(records) >= 4 and records["size"].any() and falls <= len(records) // 10
    return bool(plausible and ahead[again].all())


def read_oracle(file: TraceFile) -> Source:
    return _read(file, "oracle-general", _ORACLE)


def read_keys(format: str, file: TraceFile) -> Source:
    return _read(file, format, np.dtype([("key", KEY_TYPES[format])]))


def _read(file: TraceFile, format: str, record: np.dtype[np.void]) -> Source:
    path = file.path
    if file.start.startswith(NPY_MAGIC):  # its header would pass for ids
        raise FileFormatError(f"{path} is a NumPy array, not {format}; leave --format out")

    def records() -> Iterator[Records]:
        first = 0
        with file.open(lambda: f" after key {first:,}") as stream:
            while content := stream.read(BLOCK_LOOKUPS * record.itemsize):
                count, extra_bytes = divmod(len(content), record.itemsize)
                if extra_bytes:
                    raise FileFormatError(
                        f"{path} is truncated, or is not {format}: it ends {extra_bytes} bytes "
                        f"into key {first + count + 1:,}"
                    )
                keys = np.frombuffer(content, record)["key"]
                bags = Bags.singles(keys.astype(f"{keys.dtype.kind}8"))
                yield Records([bags], file.counting("key", first))
                first += count

    return Source(records)

"""Binary records, as cache simulators use them: one table, and one lookup to a sample."""

import numpy as np

from tierstore.traces._formats.source import NPY_MAGIC, Records, Source, TraceFile
from tierstore.traces._ids import BadValue
from tierstore.traces._trace import BLOCK_LOOKUPS, Jagged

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


def read(file: TraceFile, format: str = "oracle-general") -> Source:
    record = np.dtype([("key", KEY_TYPES[format])]) if format in KEY_TYPES else _ORACLE

    def records(_: object) -> Records:
        first = 0
        with file.open(lambda: f" after key {first:,}") as stream:
            if file.start.startswith(NPY_MAGIC):  # its header would pass for ids
                raise BadValue(f"it is a NumPy array, not {format}; leave --format out")
            while content := stream.read(BLOCK_LOOKUPS * record.itemsize):
                count, extra = divmod(len(content), record.itemsize)
                if extra:
                    place = f"{extra} bytes into key {first + count + 1:,}"
                    raise ValueError(f"it ends {place}, or else it is not {format}")
                keys = np.frombuffer(content, record)["key"]
                bags = Jagged.singles(keys.astype(f"{keys.dtype.kind}8"))
                yield [bags], file.counting("key", first)
                first += count

    return Source(records)

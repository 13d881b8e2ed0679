"""Binary records, as cache simulators use them: one table, and one lookup to a sample."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tierstore._base.errors import FileFormatError
from tierstore.traces._core.blocks import BLOCK_LOOKUPS, Bags
from tierstore.traces._core.names import find_columns
from tierstore.traces._parsing.files import open_stream
from tierstore.traces._parsing.source import Records, Selection, Source, counting

KEY_TYPES = {"int32-be": ">i4", "int64-be": ">i8", "int32-le": "<i4", "int64-le": "<i8"}
RECORDS = {name: np.dtype([("key", type_)]) for name, type_ in KEY_TYPES.items()} | {
    # libCacheSim's. "next" is the number of the key's next record; if none, -1 or the largest.
    "oracle-general": np.dtype([("time", "<u4"), ("key", "<u8"), ("size", "<u4"), ("next", "<i8")])
}


def is_oracle_general(head: bytes) -> bool:
    """Tell whether a file starts with records whose times rise and that each point ahead."""
    records = np.frombuffer(head, RECORDS["oracle-general"], len(head) // 24)
    again = (records["next"] != -1) & (records["next"] != np.iinfo(np.int64).max)
    ahead = (records["next"] > np.arange(len(records))) & (records["next"] < 1 << 40)
    falls = np.count_nonzero(records["time"][1:] < records["time"][:-1])
    plausible = len(records) >= 4 and records["size"].any() and falls <= len(records) // 10
    return bool(plausible and ahead[again].all())


def read(format: str, path: Path, selection: Selection) -> Source:
    record = RECORDS[format]
    find_columns(path, selection.columns, ["keys"])

    def records() -> Iterator[Records]:
        first = 0
        with open_stream(path, lambda: f" after key {first:,}") as file:
            while content := file.read(BLOCK_LOOKUPS * record.itemsize):
                count, extra_bytes = divmod(len(content), record.itemsize)
                if extra_bytes:
                    raise FileFormatError(
                        f"{path} is truncated, or is not {format}: it ends {extra_bytes} bytes "
                        f"into key {first + count + 1:,}"
                    )
                keys = np.frombuffer(content, record)["key"]
                bags = Bags(np.arange(count + 1), keys.astype(f"{keys.dtype.kind}8"))
                yield Records([bags], counting(path, "key", first))
                first += count

    return Source(("keys",), records, (0,))

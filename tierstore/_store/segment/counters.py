"""The owner's counters, in the segment, where every process can read them."""

import threading
from typing import Any

import numpy as np

from tierstore._engine.engine import Engine
from tierstore._memory.regions import Regions

_OF_THE_ENGINE = (
    "epochs",
    "policy_errors",
    "policy_bytes",
    "latency_ns",
    "bytes_moved_in",
    "bytes_moved_out",
    "resident_pages",
    "pages_moved_in",
    "pages_moved_out",
    "sampled_lookups",
)


class OwnerCounters:
    """Indexed by field name. Each field is an array, which one thread writes."""

    def __init__(self, regions: Regions, tables: int, tiers: int) -> None:
        fields = {
            "epochs policy_errors policy_hangs policy_bytes metadata_bytes": (),
            "partly_reloaded outdated_processes": (),
            "capacity_bytes committed_bytes bytes_moved_in bytes_moved_out latency_ns": (tiers,),
            # The last three are from before the last reload.
            "rows_updated earlier_updated earlier_lookups earlier_skipped": (tables,),
            "resident_pages pages_moved_in pages_moved_out": (tables, tiers),
            "sampled_lookups reported_lookups": (tables, tiers),
        }
        floats = "latency_ns", "sampled_lookups"
        dtype = np.dtype(
            [
                (name, np.float64 if name in floats else np.int64, shape)
                for names, shape in fields.items()
                for name in names.split()
            ]
        )
        self.lock = threading.RLock()
        """Whoever takes the stats writes ``reported_lookups``, under this and the slots' turn."""
        region = regions.region(dtype.itemsize, readers_write=True)
        if regions.is_owner:
            region.allocate()
        self._record = region.memory.array(np.uint8)[: dtype.itemsize].view(dtype).reshape(())

    def __getitem__(self, name: str) -> Any:
        return self._record[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._record[name] = value

    def copy_from(self, engine: Engine) -> None:
        """Publish what the engine has counted."""
        for name in _OF_THE_ENGINE:
            self[name] = getattr(engine, name)
        self["capacity_bytes"] = engine.layout.capacity_bytes

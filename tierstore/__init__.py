"""Embedding tables in pages across DRAM and CXL memory, pooled by a fast CPU kernel."""

import importlib
from typing import TYPE_CHECKING, Any

from tierstore._base.errors import TierStoreError
from tierstore._store.store import Store
from tierstore._store.table import Table
from tierstore._store.tier import Tier

if TYPE_CHECKING:
    from tierstore._pipeline import Pipeline
    from tierstore._planning.analysis import analyze
    from tierstore._planning.plan import plan
    from tierstore._planning.replay import replay
    from tierstore._store.prometheus import PrometheusCollector

__all__ = [
    "Pipeline",
    "PrometheusCollector",
    "Store",
    "Table",
    "Tier",
    "TierStoreError",
    "analyze",
    "plan",
    "replay",
]

# Loaded at first use, so that a serving process does not pay for pyarrow or matplotlib.
_LAZY_NAMES = {
    "Pipeline": "_pipeline",
    "PrometheusCollector": "_store.prometheus",
    "analyze": "_planning.analysis",
    "plan": "_planning.plan",
    "replay": "_planning.replay",
}
_LAZY_MODULES = ("hardware", "ray", "testing", "torch", "traces")


def __getattr__(name: str) -> Any:
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
    if name in _LAZY_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

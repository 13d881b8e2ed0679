"""Traces of embedding lookups: read them from logs, generate them, and write them as Parquet."""

from tierstore.traces._core.open import open_trace
from tierstore.traces._core.trace import Batch, Requests, Trace, TraceTable
from tierstore.traces._generated.workloads import generate
from tierstore.traces._native import write_trace

__all__ = ["Batch", "Requests", "Trace", "TraceTable", "generate", "open_trace", "write_trace"]

"""Traces of embedding lookups: read them from logs, generate them, and write them as Parquet."""

from tierstore.traces._formats.parquet import write_trace
from tierstore.traces._generate import generate
from tierstore.traces._open import open_trace
from tierstore.traces._trace import Batch, Requests, Trace, TraceTable

__all__ = ["Batch", "Requests", "Trace", "TraceTable", "generate", "open_trace", "write_trace"]

"""Runs on next to nothing the compiled loops that a store needs only after it is built.

Compiling holds the GIL for seconds, which would stall the lookups beside a first save, resize,
reload, upsert or delete.
"""

import functools

import numpy as np

from tierstore._base.shapes import table_shape
from tierstore._engine.layouts import build_layout
from tierstore._engine.protocol import Policy
from tierstore._flash.checksums import block_checksums
from tierstore._keys.buckets import index_bytes
from tierstore._keys.index import KeyIndex
from tierstore._memory.copying import write_free_rows
from tierstore.policies import Learned, Static

_NOTHING = np.zeros(0, np.int64)


def compile_changes(policy: Policy, page_tables: int, *, has_keys: bool) -> None:
    """Compile them for a store with this policy, and with its page tables at this address."""
    block_checksums(_NOTHING, 1)
    _start_from_heat(Static)  # for a reload's first placement and a save's hot pages
    if isinstance(policy, Learned):
        _start_from_heat(Learned)
    if has_keys:
        index = KeyIndex("", np.zeros(index_bytes(1), np.uint8), 1, seed=0, wait_for_readers=bool)
        index.publish(index.reserve([0]))
        index.items()
        index.delete([0])
        write_free_rows(page_tables, 0, _NOTHING, _NOTHING, 0)


@functools.cache
def _start_from_heat(kind: type[Static | Learned]) -> None:
    shape, policy = table_shape(2, 1, "fp32", 1), kind()
    policy.start(build_layout({"": shape}, [shape.page_bytes, None], heat=np.ones(2)))
    policy.forget(_NOTHING)

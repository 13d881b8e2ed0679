"""Hands a full window to the pooling loops, with any rows in a file *staged* in memory first.

A row that is in no frame is located at a negative address. The window's addresses are handed to
the store's ``stage(stager, held, addresses, count)``. That function

- replaces the negative ones among the first n addresses by those of staged rows, and returns n,
  from 1 to `count`. The rows stay until it is called again with the same `held`, the address of a
  word that is 0 at first;
- or returns a negative number, which becomes the call's status;
- and is called with a `count` of 0 when the part ends, however it ends.

If the staged rows end inside a bag, its result holds the sum so far, and pooling goes on from that.
So the bits are the same. A call that has no ``out`` is only staged.
"""

from typing import Any

import numpy as np

from tierstore._base.entries import page_table_at
from tierstore._base.jit import inline, subroutine
from tierstore._base.raw import (
    caller,
    copy_bytes,
    fence,
    keep_rolled,
    load_item,
    stack_words,
    store_item,
)
from tierstore._base.sizes import CACHE_LINE_BYTES, MIB
from tierstore._kernels.records import (
    MEAN,
    OK,
    ROWS_AHEAD,
    SUM,
    TASK,
    WINDOW,
    feature_at,
    run_at,
    store_at,
    task_at,
)

STAGED_IDS = 1 << 16
"""The size of a window over a file. The more reads are known at once, the more overlap."""
# A larger result would not stay in the CPU cache, and would push rows and entries out of it.
_STREAMED_BYTES = 8 * MIB
_HELD = WINDOW.fields["held"][1]  # type: ignore[index]
_new_task, _new_ends = stack_words(TASK.itemsize // 8), stack_words(2)
_call_stage, _call_loop = caller(4), caller(1)


@inline
def call_stage(store: Any, window_address: int, addresses: int, count: int) -> int:
    """Call the store's ``stage``."""
    return _call_stage(store.stage, store.stager, window_address + _HELD, addresses, count)


@subroutine
def pool_window(call: Any, window: Any, window_address: int) -> int:
    """Pool the window's runs, empty it, and return the status."""
    store, task_address, piece = store_at(call.store, 0), _new_task(), _new_ends() + 8
    task, rows, count, ends = task_at(task_address, 0), window.rows, window.count, window.ends
    for at in range(count, count + ROWS_AHEAD):  # an unmapped address would cost a page walk
        store_item(rows, np.int64, at, load_item(rows, np.int64, count - 1) if count else rows)
    task.rows, task.weights = rows, window.weights if call.weights else 0
    task.first, task.carried, task.is_cold, task.out_stride = 0, 0, 1, call.out_stride
    staged, slot = 0 if store.stage else count, 0
    is_large = call.bags * call.out_stride >= _STREAMED_BYTES
    for number in range(window.run_count):
        run = run_at(window.runs, number)
        feature, stop = feature_at(call.features, run.feature), slot + run.bags
        loop = load_item(store.loops, np.int64, feature.table)
        out = call.out + run.bag * call.out_stride + 4 * feature.column
        task.streams = is_large and (out | call.out_stride) % CACHE_LINE_BYTES == 0
        while slot < stop:
            if task.first == staged < load_item(ends, np.int64, slot):
                more = call_stage(store, window_address, rows + 8 * staged, count - staged)
                if more < 0:
                    return more
                staged, task.is_cold = staged + more, 1
            whole = stop if load_item(ends, np.int64, stop - 1) <= staged else slot
            while whole < stop and load_item(ends, np.int64, whole) <= staged:
                keep_rolled()
                whole += 1
            task.out, task.mode = out, feature.mode
            if whole > slot:
                task.ends, task.bags = ends + 8 * slot, whole - slot
            else:
                store_item(piece, np.int64, 0, staged)
                task.ends, task.bags, task.mode = piece, 1, SUM if task.mode == MEAN else task.mode
            if call.out:
                _call_loop(loop, task_address)
            end = load_item(task.ends, np.int64, task.bags - 1)
            task.carried = 0 if whole > slot else task.carried + end - task.first
            task.first, task.is_cold = end, 0
            out, slot = out + (whole - slot) * call.out_stride, whole
        size = 4 * page_table_at(store.page_tables, feature.table).dim
        for copy in range(run.copies if call.out else 0):
            keep_rolled()
            copy_bytes(out + copy * call.out_stride, out - call.out_stride, size)
    if is_large:
        fence()
    window.count = window.bag_count = window.run_count = 0
    return OK

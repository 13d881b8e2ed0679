"""torch, FBGEMM and zentorch, each at every setting that might be its best.

The peers get every advantage: operators are called without their modules' Python, ids are split
before the clock starts, and results are not joined or widened to float32.
"""

import functools
import importlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from benches.pooling.contest import Entry, in_parallel
from benches.pooling.weights import Copy, Weights
from benches.pooling.workloads import Batch

_FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_SUM = 0
# ZenDNN reads ZENDNNL_EMBAG_THREAD_ALGO in each call. Its releases number the algorithms
# differently; these three cover batch and table threading in all of them.
_ZENDNN_THREAD_ALGORITHMS = ("1", "0", "2")


def peer_entries(contender: str, weights: Weights, threads: Sequence[int]) -> list[Entry]:
    """Return a peer's entries; none if it is not installed or lacks the format."""
    if contender == "torch":
        return list(_torch(contender, weights, weights.as_installed(), threads))
    if contender == "torch-huge":
        return list(_torch(contender, weights, weights.on_huge_pages, threads))
    if contender == "fbgemm":
        return list(_fbgemm(weights, threads)) if _load("fbgemm_gpu") else []
    if contender == "fbgemm-module":
        return list(_fbgemm_module(weights)) if _load("fbgemm_gpu") else []
    return list(_zentorch(weights, threads)) if _load("zentorch") else []


def gather_entries(weights: Weights, threads: Sequence[int]) -> Iterator[Entry]:
    """Yield ``torch.embedding`` on ordinary and on huge pages, for fp32 rows."""
    for name, copy in {
        "torch": weights.as_installed(),
        "torch-huge": weights.on_huge_pages,
    }.items():
        call = functools.partial(torch.embedding, *_tensors(copy, torch.float32))
        for count in threads:
            prepare = _preparer(lambda batch: torch.from_numpy(batch.indices), count)
            yield Entry(name, "embedding", count, prepare, call)


def _torch(name: str, weights: Weights, copy: Copy, threads: Sequence[int]) -> Iterator[Entry]:
    tables = _tensors(copy, _FLOATS.get(weights.dtype, torch.uint8))
    operator = {
        "int8": torch.ops.quantized.embedding_bag_byte_rowwise_offsets,
        "int4": torch.ops.quantized.embedding_bag_4bit_rowwise_offsets,
    }.get(weights.dtype)

    def floats(bags: Any) -> list[torch.Tensor]:
        return [
            torch.embedding_bag(table, ids, offsets, False, _SUM, False, None, True)[0]
            for table, ids, offsets in zip(tables, *bags, strict=True)
        ]

    def quantised(bags: Any) -> list[torch.Tensor]:
        return [
            operator(table, ids, offsets, False, _SUM, False, None, None, True)
            for table, ids, offsets in zip(tables, *bags, strict=True)
        ]

    for count in threads:
        call = quantised if operator else floats
        yield Entry(name, "embedding_bag", count, _preparer(_by_table, count), call, _joined)


def _fbgemm(weights: Weights, threads: Sequence[int]) -> Iterator[Entry]:
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation

    if weights.dtype == "bf16":
        return
    copy, dim, count = (
        weights.as_installed("fbgemm"),
        weights.workload.dim,
        len(weights.workload.rows),
    )
    memory, starts = torch.from_numpy(copy.memory), torch.from_numpy(copy.starts)
    columns = torch.arange(count + 1, dtype=torch.int32) * dim
    fp32 = SparseType.FP32.as_int()
    tables = (
        memory,
        torch.empty(0, dtype=torch.uint8),
        torch.full((count,), EmbeddingLocation.HOST.value, dtype=torch.int32),
        starts,
        torch.full((count,), SparseType(weights.dtype).as_int(), dtype=torch.uint8),
        columns,
        count * dim,
        *(dim * (weights.dtype == name) for name in ("int2", "int4", "int8", "fp16", "fp32")),
    )
    serve = torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function

    def infer(bags: Any) -> torch.Tensor:
        return serve(*tables, *bags, _SUM, None, fp32, None, None, 1)

    # The inference operator of FBGEMM 1.8 is serial: FBGEMM_TBE_MAX_NUM_THREADS is not in that
    # release. So each thread calls it on a share of the samples, which also serves for one table.
    for used in threads:
        if used == 1:
            yield Entry("fbgemm", "inference", 1, _preparer(_whole, 1), infer)
        else:
            prepare = _preparer(functools.partial(_by_samples, parts=used), 1)
            call = functools.partial(in_parallel, infer)
            yield Entry("fbgemm", "inference", used, prepare, call, np.vstack)
    if weights.dtype in _FLOATS:
        values = memory.view(_FLOATS[weights.dtype])
        first_rows = torch.tensor([0, *weights.workload.rows]).cumsum(0)
        layout = values, starts // values.element_size(), columns, count * dim, first_rows
        train = torch.ops.fbgemm.split_embedding_codegen_forward_cpu
        for used in threads:
            yield Entry(
                "fbgemm",
                "training",
                used,
                _preparer(_whole, used),
                lambda bags: train(*layout, *bags, _SUM, None, fp32),
            )


def _fbgemm_module(weights: Weights) -> Iterator[Entry]:
    """The inference operator as a model calls it: through its module, which checks bounds first."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference

    if weights.dtype == "bf16":
        return
    kind, host = inference.SparseType(weights.dtype), inference.EmbeddingLocation.HOST
    module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", rows, weights.workload.dim, kind, host) for rows in weights.workload.rows],
        device="cpu",
        output_dtype=inference.SparseType.FP32,
        row_alignment=1,
    )
    module.host_size = 1  # or it would allocate gigabytes, only to have them replaced
    module.initialize_weights()
    copy = weights.as_installed("fbgemm")
    module.weights_host, module.weights_offsets = map(torch.from_numpy, (copy.memory, copy.starts))
    yield Entry("fbgemm-module", "inference", 1, _preparer(_whole, 1), lambda bags: module(*bags))


def _zentorch(weights: Weights, threads: Sequence[int]) -> Iterator[Entry]:
    if weights.dtype == "int8" or not _zentorch_has(weights.dtype):  # it quantises only to 4 bits
        return
    tables = _tensors(weights.as_installed(), _FLOATS.get(weights.dtype, torch.int32))
    call = _zentorch_group(tables, weights.dtype)
    for count in threads:
        for algorithm in _ZENDNN_THREAD_ALGORITHMS:
            prepare = _preparer(_by_table, count, ZENDNNL_EMBAG_THREAD_ALGO=algorithm)
            yield Entry("zentorch", f"thread algorithm {algorithm}", count, prepare, call, _joined)


def _zentorch_group(tables: list[torch.Tensor], dtype: str) -> Callable[[Any], Any]:
    zeros = [0] * len(tables)
    options = zeros, zeros, zeros, [None] * len(tables), [1] * len(tables), [-1] * len(tables)
    if dtype == "int4":
        operator = torch.ops.zentorch.zentorch_horizontal_quant_embedding_bag_group.default
        options = (4, torch.float32, *options)
    else:
        operator = torch.ops.zentorch.zentorch_horizontal_embedding_bag_group.default
    return lambda bags: operator(tables, *bags, *options)


@functools.cache
def _zentorch_has(dtype: str) -> bool:
    table = torch.zeros((1, 17), dtype=_FLOATS.get(dtype, torch.int32))
    try:
        _zentorch_group([table], dtype)(([torch.tensor([0])], [torch.tensor([0, 1])]))
    except RuntimeError:
        print(f"zentorch cannot pool {dtype} on this CPU, and is left out there", file=sys.stderr)
        return False
    return True


@functools.cache
def _load(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError as error:
        print(f"{module} is left out: {error}", file=sys.stderr)
        return False
    return True


def _preparer(convert: Callable[[Batch], Any], threads: int, **environment: str) -> Any:
    def prepare(batch: Batch) -> Any:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        os.environ.update(environment)
        return convert(batch)

    return prepare


def _whole(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(batch.indices), torch.from_numpy(batch.offsets)


def _by_samples(batch: Batch, parts: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    parts = min(parts, batch.samples)
    cuts = (batch.samples * part // parts for part in range(parts + 1))
    return [_whole(batch.of_samples(*span)) for span in itertools.pairwise(cuts)]


def _by_table(batch: Batch) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    spans = list(itertools.pairwise(batch.table_offsets.tolist()))
    ids = [torch.from_numpy(batch.indices[start:stop]) for start, stop in spans]
    return ids, [_even_offsets(stop - start, batch.samples) for start, stop in spans]


@functools.cache
def _even_offsets(ids: int, bags: int) -> torch.Tensor:
    return torch.arange(bags + 1) * (ids // bags)


def _tensors(copy: Copy, element: torch.dtype) -> list[torch.Tensor]:
    return [torch.from_numpy(table).view(element) for table in copy.tables]


def _joined(results: list[torch.Tensor]) -> Any:
    return np.hstack([result.float().numpy() for result in results])

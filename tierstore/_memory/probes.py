"""Measures how long memory takes to answer, with no counters and no privileges."""

import platform
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numpy.typing import NDArray

from tierstore._base.jit import jit
from tierstore._base.raw import acquire_i64, now_ns, primitive
from tierstore._base.sizes import CACHE_LINE_BYTES

# Long enough to make reading the clock a hundredth of a chain, and short enough (3 to 20 µs) that
# few chains meet an interrupt.
CHAIN_LOADS = 32

# How to evict a line from every cache, and how to wait for all earlier memory operations. On
# other CPUs only lines that happen to be cold miss, as nearly all do in a large tier.
_X86 = "clflush ($0)", "mfence\nlfence"
_ARM = "dc civac, $0", "dsb sy\nisb"
_EVICT, _DRAIN = {"x86_64": _X86, "aarch64": _ARM}.get(platform.machine(), ("", ""))


def probe_latency_ns(addresses: NDArray[np.int64]) -> float:
    """Return the time of one uncached load from `addresses`, which must all be readable.

    The lines are read in chains, each load waiting for the one before. The median chain counts,
    so preemption does not show. Memory is only read, and the GIL is not held. Returns 0 if there
    are fewer than `CHAIN_LOADS` distinct cache lines.
    """
    lines = np.unique(np.asarray(addresses, np.int64) & -CACHE_LINE_BYTES)
    if len(lines) < CHAIN_LOADS:
        return 0.0
    np.random.default_rng(0).shuffle(lines)  # in any order that a prefetcher cannot follow
    chains = lines[: len(lines) - len(lines) % CHAIN_LOADS].reshape(-1, CHAIN_LOADS)
    elapsed_ns = np.empty(len(chains), np.int64)
    _time_chains(chains, elapsed_ns, 0)
    return float(np.median(elapsed_ns)) / CHAIN_LOADS


def compile_probes() -> None:
    """Compile the probe now, so that no epoch has to."""
    _time_chains(np.empty((0, CHAIN_LOADS), np.int64), np.empty(0, np.int64), 0)


@jit
def _time_chains(chains: NDArray[np.int64], elapsed_ns: NDArray[np.int64], zero: int) -> None:
    # The compiler cannot know that `zero` is 0, so each address really depends on the last load.
    link = 0
    for chain in range(chains.shape[0]):
        for step in range(chains.shape[1]):
            _evict(chains[chain, step])  # also fills the TLB, which keeps page walks out
        _drain()
        start_ns = now_ns()
        for step in range(chains.shape[1]):
            link = acquire_i64(chains[chain, step] + link) & zero
        _drain()
        elapsed_ns[chain] = now_ns() - start_ns


@primitive(types.void(types.int64))
def _evict(builder: Any, address: Any) -> None:
    _emit_assembly(builder, _EVICT, address)


@primitive(types.void())
def _drain(builder: Any) -> None:
    _emit_assembly(builder, _DRAIN)


def _emit_assembly(builder: Any, text: str, *operands: Any) -> None:
    binding.initialize_native_asmparser()  # Numba does not, and LLVM aborts without it
    prototype = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.asm(prototype, text, "r," * len(operands) + "~{memory}", operands, side_effect=True)

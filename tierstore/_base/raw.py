"""Raw memory for compiled code: loads, stores, atomics and records, by int64 address.

Integers always come back as int64, since Numba turns mixed signed and unsigned sums into floats.
"""

import inspect
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()


def address_of(array: NDArray[Any]) -> int:
    """Return the address of an array's first element. The caller keeps the array alive."""
    return int(array.__array_interface__["data"][0])


def pointer(builder: Any, address: Any, element: Any) -> Any:
    """Emit an int64 address as a pointer to `element`."""
    return builder.inttoptr(address, element.as_pointer())


def call_named(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    """Emit a call of an LLVM intrinsic or a C library function."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def primitive(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn ``emit(builder, *values)``, which writes LLVM IR, into a function for compiled code."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if signature.return_type is types.void else result

        def typer(*_: Any) -> Any:
            return signature, generate

        # Numba reads the number of arguments from the typing function's own signature.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(f"_{i}", kind) for i in range(1 + len(signature.args))]
        typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        typer.__name__, typer.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(typer)

    return decorate


_int, _void = types.int64, types.void


def _loader(element: Any, ordering: str, *, signed: bool = True) -> Any:
    @primitive(_int(_int))
    def load(builder: Any, address: Any) -> Any:
        value = builder.load_atomic(
            pointer(builder, address, element), ordering, element.width // 8
        )
        return (builder.sext if signed else builder.zext)(value, I64)

    return load


def _storer(element: Any, ordering: str) -> Any:
    @primitive(_void(_int, _int))
    def store(builder: Any, address: Any, value: Any) -> None:
        target = pointer(builder, address, element)
        builder.store_atomic(builder.trunc(value, element), target, ordering, element.width // 8)

    return store


# Atomic, so that LLVM never loads again a value that was checked: a caller may be changing it.
load_i32, load_i64 = _loader(I32, "monotonic"), _loader(I64, "monotonic")
load_u32 = _loader(I32, "monotonic", signed=False)
store_i32, store_i64 = _storer(I32, "monotonic"), _storer(I64, "monotonic")
# What was written before a release is visible after the acquire that reads it.
acquire_u32, acquire_i64 = _loader(I32, "acquire", signed=False), _loader(I64, "acquire")
release_u32, release_i64 = _storer(I32, "release"), _storer(I64, "release")


# By position, since LLVM makes no vector code of a loop over addresses that are integers.
@intrinsic
def load_item(_: Any, array: Any, kind: Any, position: Any) -> Any:
    """Load an element of an array of signed integers of a NumPy type, not atomically."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        items = pointer(builder, arguments[0], ir.IntType(kind.instance_type.bitwidth))
        return builder.sext(builder.load(builder.gep(items, [arguments[2]])), I64)

    return _int(_int, kind, _int), generate


@intrinsic
def store_item(_: Any, array: Any, kind: Any, position: Any, value: Any) -> Any:
    """Store what `load_item` loads."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        element = ir.IntType(kind.instance_type.bitwidth)
        place = builder.gep(pointer(builder, arguments[0], element), [arguments[2]])
        builder.store(builder.trunc(arguments[3], element), place)
        return context.get_dummy_value()

    return _void(_int, kind, _int, _int), generate


@primitive(_void(_int, _int))
def store_word(builder: Any, address: Any, value: Any) -> None:
    """Store an int64 that no other thread reads. Unlike atomic stores, these can be merged."""
    builder.store(value, pointer(builder, address, I64))


@primitive(_int(_int, _int))
def atomic_add(builder: Any, address: Any, amount: Any) -> Any:
    """Add to an int64, and return what it held before."""
    return builder.atomic_rmw("add", pointer(builder, address, I64), amount, "seq_cst")


def _emit_swap(builder: Any, address: Any, old: Any, new: Any) -> Any:
    outcome = builder.cmpxchg(pointer(builder, address, I64), old, new, "acq_rel", "acquire")
    return builder.extract_value(outcome, 1)


try_swap = primitive(types.boolean(_int, _int, _int))(_emit_swap)
"""Change an int64 from one value to another, and return whether this call was the one that did."""


@primitive(types.boolean(_int))
def try_claim(builder: Any, address: Any) -> Any:
    """Do as `try_swap`, from 0 to 1."""
    return _emit_swap(builder, address, I64(0), I64(1))


@primitive(types.boolean(types.boolean))
def rarely(builder: Any, condition: Any) -> Any:
    """Return `condition`, and have the code for its being true laid out of the way."""
    return call_named(builder, "llvm.expect.i1", condition.type, [condition, condition.type(0)])


@primitive(types.boolean(_int, _int))
def in_range(builder: Any, value: Any, limit: Any) -> Any:
    """Return whether ``0 <= value < limit``, in one comparison."""
    return builder.icmp_unsigned("<", value, limit)


@primitive(_void())
def keep_rolled(builder: Any) -> None:
    """Emit no instruction, but keep LLVM from unrolling the loop, which takes long to compile."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


@primitive(_void())
def keep_apart(builder: Any) -> None:
    """Keep the calling `subroutine` from being inlined, so that its loops have all registers."""
    builder.function.attributes.add("noinline")


@primitive(_void())
def fence(builder: Any) -> None:
    """Order all earlier loads and stores before all later ones."""
    builder.fence("seq_cst")


def emit_prefetch(builder: Any, address: Any, cache_level: int = 1) -> None:
    """Ask for a cache line. Any address will do: a prefetch never faults."""
    for_reading, locality, as_data = I32(0), I32(4 - cache_level), I32(1)
    arguments = [pointer(builder, address, I8), for_reading, locality, as_data]
    call_named(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)


prefetch = primitive(_void(_int))(emit_prefetch)


@primitive(_void(_int))
def prefetch_to_l2(builder: Any, address: Any) -> None:
    """Ask for a cache line as far as L2, which on some CPUs can await more lines than L1 can."""
    emit_prefetch(builder, address, 2)


@primitive(_int())
def now_ns(builder: Any) -> Any:
    """Read the monotonic clock."""
    timespec = cgutils.alloca_once(builder, ir.LiteralStructType([I64, I64]))
    call_named(builder, "clock_gettime", I32, [I32(time.CLOCK_MONOTONIC), timespec])
    seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(timespec), 2)
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)


@primitive(_int(_int))
def data_of(builder: Any, array_id: Any) -> Any:
    """Return the address of the first element of the NumPy array with this ``id``.

    It reads what ``PyArray_DATA`` does, which is fixed in NumPy's ABI. Numba takes several times
    as long to accept an array as an integer. The caller keeps the array alive.
    """
    return builder.load(pointer(builder, builder.add(array_id, I64(object.__basicsize__)), I64))


@primitive(_void(_int, _int, _int))
def copy_bytes(builder: Any, target: Any, source: Any, size: Any) -> None:
    """Copy between ranges that do not overlap."""
    cgutils.raw_memcpy(builder, pointer(builder, target, I8), pointer(builder, source, I8), size, 1)


@primitive(types.boolean(_int, _int, _int))
def same_bytes(builder: Any, one: Any, other: Any, size: Any) -> Any:
    """Return whether two ranges hold the same."""
    arguments = [pointer(builder, one, I8), pointer(builder, other, I8), size]
    return builder.icmp_signed("==", call_named(builder, "memcmp", I32, arguments), I32(0))


@primitive(_int(_int))
def allocate_bytes(builder: Any, size: Any) -> Any:
    """Return the address of memory from the C heap, or 0. It raises nothing, as NumPy would."""
    return builder.ptrtoint(call_named(builder, "malloc", I8.as_pointer(), [size]), I64)


@primitive(_void(_int))
def free_bytes(builder: Any, address: Any) -> None:
    """Give back what `allocate_bytes` returned."""
    call_named(builder, "free", ir.VoidType(), [pointer(builder, address, I8)])


@primitive(_void(_int))
def sleep_us(builder: Any, microseconds: Any) -> None:
    """Sleep."""
    call_named(builder, "usleep", I32, [builder.trunc(microseconds, I32)])


@primitive(_void())
def yield_cpu(builder: Any) -> None:
    """Let another thread have this CPU, if one is waiting for it."""
    call_named(builder, "sched_yield", I32, [])


@primitive(_int())
def thread_hash(builder: Any) -> Any:
    """Return a non-negative number that is fixed for a thread and differs between most."""
    mixed = builder.mul(call_named(builder, "pthread_self", I64, []), I64(0x5851F42D4C957F2D))
    return builder.lshr(mixed, I64(40))


def caller(count: int) -> Any:
    """Return a primitive that calls, by its address, a `c_function` of `count` arguments."""

    @primitive(_int(_int, *[_int] * count))
    def call(builder: Any, address: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(I64, [I64] * count)
        return builder.call(pointer(builder, address, kind), arguments)

    return call


def stack_words(count: int) -> Any:
    """Return a primitive that gives the address of `count` int64s on its caller's stack."""

    @primitive(_int())
    def allocate(builder: Any) -> Any:
        words = cgutils.alloca_once(builder, I64, size=count)
        words.align = 64  # which also aligns the vectors that are spilled beside them
        return builder.ptrtoint(words, I64)

    return allocate


def record_reader(record: np.dtype[Any]) -> Any:
    """Return a primitive that views element ``index`` of an array of `record` at ``address``."""

    @primitive(numba.from_dtype(record)(_int, _int))
    def record_at(builder: Any, address: Any, index: Any) -> Any:
        start = builder.add(address, builder.mul(index, I64(record.itemsize)))
        return pointer(builder, start, ir.ArrayType(I8, record.itemsize))

    return record_at


def int_record(names: str, **others: Any) -> np.dtype[Any]:
    """Return a record of the int64 fields in `names`, then fields of other types."""
    return np.dtype([*((name, np.int64) for name in names.split()), *others.items()], align=True)

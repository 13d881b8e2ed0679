"""Tensors as NumPy arrays and back, and tensors that stand for values in a file or a store."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, Self

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tierstore._base.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tierstore._base.formats import FORMATS, Packed, QuantisedFormat
from tierstore._store.sources import release

QUANTISED_DTYPES = {torch.quint8: "int8", torch.quint4x2: "int4"}
SAFETENSORS_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2, "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu, "F4": torch.float4_e2m1fn_x2,
    "C64": torch.complex64, "BOOL": torch.bool,
}  # fmt: skip
# Neither library takes the other's form of a narrow float, so values cross as integers.
_INTEGERS = {1: torch.int8, 2: torch.int16}
_COMPARED_ELEMENTS = 1 << 20
_DESCRIPTIONS = frozenset({
    "shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "nbytes", "element_size",
    "dtype", "is_floating_point", "is_quantized", "layout", "device", "is_cpu", "is_meta",
    "requires_grad",
})  # fmt: skip


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """Return the same type in NumPy, which holds a pair of 4-bit floats as a plain byte."""
    name = str(dtype).removeprefix("torch.")
    return np.dtype("V1" if dtype == torch.float4_e2m1fn_x2 else getattr(ml_dtypes, name, name))


_TORCH_DTYPES = {numpy_dtype(d).name: d for d in (*SAFETENSORS_DTYPES.values(), torch.complex128)}


def torch_dtype(key: str, dtype: np.dtype[Any]) -> torch.dtype:
    """Return the same type in torch."""
    if dtype.name not in _TORCH_DTYPES:
        raise InvalidTypeError(f"{key!r} is {dtype.name}, which no tensor can hold")
    return _TORCH_DTYPES[dtype.name]


def as_array(name: str, tensor: torch.Tensor) -> NDArray[Any]:
    """Return a tensor's values, uncopied if on the CPU; for a quantised one, its stored rows."""
    if not isinstance(tensor, torch.Tensor):
        raise InvalidTypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_meta:
        raise UnsupportedError(f"{name} is on the meta device, and has no values")
    tensor = tensor if tensor.is_cpu else tensor.cpu()
    if tensor.is_quantized:
        return _packed_rows(name, tensor)
    try:
        tensor = tensor.detach()
        if type(tensor) is not torch.Tensor and tensor.dtype == torch.uint8:
            tensor = tensor.view(torch.uint8)  # unwraps TorchRec's UInt4Tensor
        if tensor.is_floating_point() and tensor.itemsize in _INTEGERS:
            return tensor.view(_INTEGERS[tensor.itemsize]).numpy().view(numpy_dtype(tensor.dtype))
        return tensor.numpy()
    except (TypeError, RuntimeError) as error:
        raise UnsupportedError(f"{name} is not a plain dense tensor: {error}") from error


def as_quantised(packed: Packed, dim: int, dtype: torch.dtype) -> torch.Tensor:
    """Return stored rows as the tensor that ``torch.ao``'s embedding modules save."""
    form = _quantised_format(dtype)
    scale, bias = form.parameters(packed, dim).astype(np.float32).T
    scale = np.where(scale > 0, scale, np.float32(1))  # a constant row; torch divides by its scale
    values, zero_point = form.decode(packed, dim), -bias / scale
    return torch.quantize_per_channel(*map(torch.from_numpy, (values, scale, zero_point)), 0, dtype)


def _packed_rows(name: str, tensor: torch.Tensor) -> Packed:
    if (
        tensor.dtype not in QUANTISED_DTYPES
        or tensor.qscheme() != torch.per_channel_affine_float_qparams
        or tensor.dim() != 2
        or tensor.q_per_channel_axis() != 0
    ):
        raise UnsupportedError(f"{name} is not quantised row by row, as an embedding table is")
    form = _quantised_format(tensor.dtype)
    rows, dim = tensor.shape
    if dim * form.bits % 8:
        raise UnsupportedError(f"{name} has 4-bit rows of an odd dimension, {dim}")
    scale = tensor.q_per_channel_scales().float().numpy()
    bias = -tensor.q_per_channel_zero_points().float().numpy() * scale
    values = tensor.int_repr().numpy().reshape(rows, form.value_bytes(dim))
    return form.assemble(values, np.stack([scale, bias], axis=1))


def _quantised_format(dtype: torch.dtype) -> QuantisedFormat:
    form = FORMATS[QUANTISED_DTYPES[dtype]]
    assert isinstance(form, QuantisedFormat)
    return form


class DeferredTensor(Tensor):
    """Tells its shape and dtype for nothing. Any other use turns it into a plain tensor.

    So a state dict can list a table that is larger than memory, and pass through torch's own code.
    """

    read: Callable[..., Tensor]
    source: Any
    """Where its values lie, for code that streams them."""

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, read: Callable[..., Tensor], source: Any
    ) -> Self:
        with torch.inference_mode(False):
            tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        tensor.read, tensor.source = read, source
        return tensor

    def _loaded(self) -> Tensor:
        return self.read()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        if name == "copy_" and not isinstance(args[0], cls):  # a load, which needs them only once
            return cls.__torch_dispatch__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if name in _DESCRIPTIONS:
                return func(*args, **kwargs)
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, cls):
                    with torch.inference_mode(False):
                        torch.utils.swap_tensors(leaf, leaf._loaded())
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.read(), (args, kwargs or {}))
        return func(*args, **kwargs)


def lost_write(operation: str, table: str) -> UnsupportedError:
    """Return the error for a write to a copy of a table's rows."""
    return UnsupportedError(
        f"{operation} writes to rows of table {table!r}, which is tiered and gives copies; "
        "use store.update or load_state_dict, or clone() the rows first"
    )


class ReadOnlyRows(Tensor):
    """A copy of rows where torch would give a view. A write would be lost, so it raises."""

    table: str
    origin: Tensor | None
    """The rows that these are a view of."""

    @staticmethod
    def of(rows: Tensor, table: str, origin: Tensor | None = None) -> Tensor:
        """Return `rows`, guarded."""
        with torch.inference_mode(False):  # other tensors do not count their writes
            guarded = (rows.clone() if rows.is_inference() else rows).as_subclass(ReadOnlyRows)
        guarded.table, guarded.origin = table, origin
        return guarded

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        if func is Tensor.requires_grad_:
            # nn.Parameter does this to a view, and wants both of one type. They become its own.
            for rows in {first, first if first.origin is None else first.origin}:
                rows.__class__, rows.__dict__ = Tensor, {}
            return func(*args, **kwargs or {})
        versions: dict[Tensor, int] = {}

        def unguard(guarded: Tensor) -> Tensor:
            with torch._C.DisableTorchFunctionSubclass():
                versions[rows := guarded.as_subclass(Tensor)] = guarded._version
            return rows

        def guard(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                value.flags.writeable = False
            is_view = type(value) is Tensor and any(
                torch._C._is_alias_of(value, v) for v in versions
            )
            return cls.of(value, first.table, first) if is_view else value

        args, kwargs = tree_map_only(cls, unguard, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if any(rows._version != version for rows, version in versions.items()):
            raise lost_write(func.__name__, first.table)
        return result if isinstance(result, torch.Size) else tree_map(guard, result)


def intended_device(tensor: Tensor) -> torch.device:
    """Return where a tensor is or, if it is on the meta device, where its values are to go."""
    if not tensor.is_meta:
        return tensor.device
    storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
    return getattr(storage, "intended_device", torch.device("cpu"))


def intend(tensor: Tensor, device: torch.device) -> Tensor:
    """Note where a meta tensor's values are to go: on its storage, which a parameter takes over."""
    if device.type != "meta":
        tensor.untyped_storage().intended_device = device
    return tensor


def source_of(key: str, tensor: Any) -> Any:
    """Return a tensor as an array, which lies in its file if the tensor has not been read."""
    is_in_file = isinstance(tensor, DeferredTensor) and not isinstance(tensor, ReadOnlyRows)
    return tensor.source if is_in_file else as_array(repr(key), tensor)


class SplitMatrix:
    """Tensors that hold a matrix's rows, one after another. A slice is a copy of some rows."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.parts = [source_of(key, tensor) for key, tensor in tensors.items()]
        first = self.parts[0]
        for key, part in zip(tensors, self.parts, strict=True):
            if (part.dtype, part.shape[1:]) != (first.dtype, first.shape[1:]) or not part.shape:
                raise InvalidValueError(
                    f"{key!r} is {part.dtype.name} {list(part.shape)}, which are not rows of "
                    f"{first.dtype.name} {list(first.shape[1:])}"
                )
        self._starts = [0, *accumulate(part.shape[0] for part in self.parts)]
        self.shape, self.dtype = (self._starts[-1], *first.shape[1:]), first.dtype

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        copied = np.empty((rows.stop - rows.start, *self.shape[1:]), self.dtype)
        for start, part in zip(self._starts, self.parts, strict=False):
            low, high = max(rows.start - start, 0), min(rows.stop - start, part.shape[0])
            if low < high:
                values = part[low:high]
                copied[start + low - rows.start : start + high - rows.start] = values
                release(values)
        return copied


def are_equal(first: Any, second: Any) -> bool:
    """Whether two matrices hold the same values. It reads until they differ."""
    if first.shape != second.shape:
        return False
    step = max(1, _COMPARED_ELEMENTS // max(1, math.prod(first.shape[1:])))
    for start in range(0, first.shape[0], step):
        rows = slice(start, min(start + step, first.shape[0]))
        ours, theirs = first[rows], second[rows]
        if ours.dtype != theirs.dtype:
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        if ours.tobytes() != theirs.tobytes():
            return False
    return True

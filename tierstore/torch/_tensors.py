"""Tensors as NumPy arrays and back, narrow floats and quantised tensors included."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from tierstore._base.errors import InvalidTypeError, UnsupportedError
from tierstore._base.formats import FORMATS, Packed, QuantisedFormat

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

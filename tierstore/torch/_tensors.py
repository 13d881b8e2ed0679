"""Tensors as NumPy arrays and back, narrow floats and quantised tensors included."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from tierstore._base.errors import InvalidTypeError, UnsupportedError
from tierstore._base.formats import FORMATS, Packed, QuantisedFormat

QUANTISED_DTYPES = {torch.quint8: "int8", torch.quint4x2: "int4"}
# Neither library takes the other's form of these, so they cross as integers of the same width.
_NARROW_FLOATS: list[tuple[torch.dtype, np.dtype[Any], torch.dtype]] = [
    (torch.bfloat16, np.dtype(ml_dtypes.bfloat16), torch.int16),
    (torch.float8_e4m3fn, np.dtype(ml_dtypes.float8_e4m3fn), torch.int8),
    (torch.float8_e5m2, np.dtype(ml_dtypes.float8_e5m2), torch.int8),
]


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
        for dtype, element, integer in _NARROW_FLOATS:
            if tensor.dtype == dtype:
                return tensor.view(integer).numpy().view(element)
        return tensor.numpy()
    except (TypeError, RuntimeError) as error:
        raise UnsupportedError(f"{name} is not a plain dense tensor: {error}") from error


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """Return a tensor that shares the memory of a writable array."""
    for dtype, element, _ in _NARROW_FLOATS:
        if array.dtype == element:
            return torch.from_numpy(array.view(f"i{element.itemsize}")).view(dtype)
    return torch.from_numpy(array)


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

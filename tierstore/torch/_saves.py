"""A whole model in one save: its tables, and the rest of its state dict as one section of bytes."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tierstore._base.errors import FileFormatError, InvalidValueError, UnsupportedError
from tierstore._base.sizes import round_up
from tierstore._store import internal
from tierstore._store.store import Store
from tierstore.torch._checkpoints import StateDict

# As torch aligns its own tensors. Matrix products can round differently at other alignments.
_ALIGNMENT_BYTES = 64
_SIZE_BYTES = 8
_DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if type(d) is torch.dtype}


class OtherState(NamedTuple):
    """All of a model but its tiered tables."""

    tables: Sequence[str]
    """The state-dict keys that those tables had."""
    state: StateDict


def write_model(store: Store, path: str | os.PathLike[str], other: OtherState) -> str:
    """Save a store's tables with a model's other state, and return the version."""
    encoder = _Encoder()
    fields = {
        "tables": other.tables,
        "metadata": getattr(other.state, "_metadata", None),
        "state": {key: encoder.encode(key, value) for key, value in other.state.items()},
    }
    text = json.dumps(fields).encode()
    start = round_up(_SIZE_BYTES + len(text), _ALIGNMENT_BYTES)
    head = (start - _SIZE_BYTES).to_bytes(_SIZE_BYTES, "little") + text
    data = np.zeros(start + encoder.size_bytes, np.uint8)
    data[:start] = np.frombuffer(head.ljust(start), np.uint8)
    for offset, tensor in encoder.placed.values():
        data[start + offset :][: tensor.nbytes] = as_bytes(tensor).numpy()
    return internal.save_model(store, path, data)


def decode_state(data: NDArray[np.uint8]) -> OtherState:
    """Return what `write_model` wrote. Its tensors are views of `data`."""
    start = _SIZE_BYTES + int.from_bytes(data[:_SIZE_BYTES].tobytes(), "little")
    try:
        fields = json.loads(data[_SIZE_BYTES:start].tobytes())
        state = StateDict(
            (key, _decode(value, data[start:])) for key, value in fields["state"].items()
        )
        state._metadata = fields["metadata"]
        return OtherState(fields["tables"], state)
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise FileFormatError(f"the model's other state in the save is invalid: {error}") from error


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a tensor's values as bytes in order, on the CPU."""
    values = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def share_tensors(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Have a model that has loaded `state` use those very tensors, in place of its copies."""
    for key, own in (*model.named_parameters(), *model.named_buffers()):
        saved = state.get(key)
        is_plain = type(own) in (Tensor, nn.Parameter) and own.is_cpu and not own.is_quantized
        if (
            is_plain
            and isinstance(saved, Tensor)
            and (own.dtype, own.shape, own.stride()) == (saved.dtype, saved.shape, saved.stride())
            and torch.equal(as_bytes(own), as_bytes(saved))  # or a load hook has changed it
        ):
            own.data = saved


class _Encoder:
    """Turns values into JSON, and gives each tensor a place after it."""

    def __init__(self) -> None:
        self.placed: dict[object, tuple[int, Tensor]] = {}
        self.size_bytes = 0

    def encode(self, key: str, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple):
            items = [self.encode(key, item) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict):
            return {"dict": [self.encode(key, list(pair)) for pair in value.items()]}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
            raise UnsupportedError(
                f"{key!r} holds a {type(value).__name__}, and a save takes only dense tensors, "
                "numbers, text, and lists, tuples and dicts of those"
            )
        if value.is_meta:
            raise InvalidValueError(f"{key!r} is on the meta device, and has no values to save")
        if value.is_quantized:
            return {"quantised": self.encode(key, _quantised_parts(value))}
        tied = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
        if tied not in self.placed:
            self.placed[tied] = self.size_bytes, value
            self.size_bytes += round_up(value.nbytes, _ALIGNMENT_BYTES)
        dtype = str(value.dtype).removeprefix("torch.")
        return {"tensor": [dtype, list(value.shape), self.placed[tied][0]]}


def _quantised_parts(tensor: Tensor) -> list[Any]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return [tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()]
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return [tensor.int_repr(), scales, zero_points, tensor.q_per_channel_axis()]


def _decode(value: Any, data: NDArray[np.uint8]) -> Any:
    if isinstance(value, list):
        return [_decode(item, data) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    content = _decode(content, data)
    if kind == "dtype":
        return _DTYPES[content]
    if kind == "quantised":
        if len(content) == 3:
            return torch._make_per_tensor_quantized_tensor(*content)
        return torch._make_per_channel_quantized_tensor(*content)
    if kind != "tensor":
        return {"tuple": tuple, "dict": dict}[kind](content)
    dtype, shape, offset = _DTYPES[content[0]], content[1], content[2]
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data.data, dtype=dtype, count=count, offset=offset).view(shape)

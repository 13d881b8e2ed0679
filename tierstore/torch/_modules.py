"""The modules that stand in for ``nn.Embedding`` and ``nn.EmbeddingBag``."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tierstore._base.errors import TierStoreError, UnsupportedError
from tierstore._base.formats import FORMATS, Packed
from tierstore._store import internal
from tierstore.torch import _operators
from tierstore.torch._operators import Handle
from tierstore.torch._tensors import as_array
from tierstore.torch._weights import Arrays, FloatWeights, QuantisedTensorWeights, Weights


@dataclass(frozen=True)
class Behaviour:
    """What the original module does with its table."""

    weights: Weights
    output_dtype: torch.dtype = torch.float32
    padding_idx: int | None = None
    mode: str = "sum"
    include_last_offset: bool = False
    trainable: bool = False


class TieredTable(nn.Module):
    """A module whose rows are one table of a store, and still part of the state dict."""

    def __init__(self, handle: Handle, table: str, behaviour: Behaviour) -> None:
        super().__init__()
        self.table = table
        self.num_embeddings = behaviour.weights.rows
        self.embedding_dim = behaviour.weights.dim
        self.padding_idx = behaviour.padding_idx
        self.output_dtype = behaviour.output_dtype
        self._handle = handle
        self._weights = behaviour.weights
        self._trainable = behaviour.trainable

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                f"table {self.table!r} is tiered and has no weight tensor; "
                "read its rows with store.gather, or all of them with state_dict()"
            )
        return super().__getattr__(name)

    def __prepare_scriptable__(self) -> None:
        raise UnsupportedError(
            f"a scripted model would lack table {self.table!r}, which is in a store; "
            "use torch.compile"
        )

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, table={self.table!r}"

    def check_inference(self) -> None:
        """Refuse a call in which the original would have recorded a gradient for training."""
        if self.training and self._trainable and torch.is_grad_enabled():
            raise UnsupportedError(
                f"table {self.table!r} is tiered and does not support training; for inference, "
                "call model.eval() or run the model under torch.inference_mode()"
            )

    def _typed(self, rows: Tensor) -> Tensor:
        return rows if self.output_dtype is torch.float32 else rows.to(self.output_dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # model.to(), .half() and .cuda() arrive here, as what they would do to a weight.
        moved = fn(torch.empty(0, dtype=self.output_dtype, device="cpu"))
        if not moved.is_cpu:
            raise UnsupportedError(
                f"table {self.table!r} is tiered and cannot move to {moved.device}"
            )
        if isinstance(self._weights, FloatWeights):
            self.output_dtype = moved.dtype
            self._weights = replace(self._weights, element=moved.dtype)
        return super()._apply(fn, recurse)

    def _stored_rows(self, start: int, stop: int) -> Packed:
        return internal.packed_rows(self._handle.store, self.table, start, stop)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep: bool) -> None:
        stored = self._handle.store.tables[self.table].dtype
        for key, value in self._weights.export(self._stored_rows, stored).items():
            destination[prefix + key] = value

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        keys = {prefix + key: key for key in self._weights.keys}
        known = {*keys, prefix + QuantisedTensorWeights.DTYPE_KEY}
        unexpected += [key for key in state_dict if key.startswith(prefix) and key not in known]
        if absent := [key for key in keys if key not in state_dict]:
            missing += absent
            return
        try:
            self._load({key: as_array(full, state_dict[full]) for full, key in keys.items()})
        except TierStoreError as error:
            errors.append(str(error))

    def _load(self, arrays: Arrays) -> None:
        weights, store = self._weights, self._handle.store
        weights.check(self.table, arrays)
        stored = store.tables[self.table].dtype
        for start, stop in weights.chunks():
            new = weights.pack(self.table, arrays, start, stop, stored)
            old = self._stored_rows(start, stop)
            if weights.quantised:
                # torch.ao keeps a zero point in place of the bias, which may cost its last bit.
                given, held = (FORMATS[stored].decode(rows, weights.dim) for rows in (new, old))
                slack = 1e-6 * np.abs(held).max(axis=1, keepdims=True)
                if (np.abs(given - held) <= slack).all():
                    continue
                raise UnsupportedError(
                    f"table {self.table!r} is quantised, and new rows would be quantised again; "
                    "load them before tier(), or pass them as its checkpoint"
                )
            changed = start + np.flatnonzero((new != old).any(axis=1))
            if not len(changed):
                continue
            if self._handle.copied:
                raise UnsupportedError(
                    f"table {self.table!r} is shared with a copy of the model, which would "
                    "change too; if that is meant, use store.update"
                )
            rows = weights.unpack({key: array[changed] for key, array in arrays.items()})
            store.update(self.table, changed, rows)


class TieredEmbedding(TieredTable):
    """``nn.Embedding``, from a store."""

    def forward(self, input: Tensor) -> Tensor:
        self.check_inference()
        return self._typed(
            _operators.embedding(self._handle, self.table, self.embedding_dim, input)
        )


class TieredEmbeddingBag(TieredTable):
    """``nn.EmbeddingBag``, from a store."""

    def __init__(self, handle: Handle, table: str, behaviour: Behaviour) -> None:
        super().__init__(handle, table, behaviour)
        self.mode = behaviour.mode
        self.include_last_offset = behaviour.include_last_offset

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._typed(self.pool(input, offsets, per_sample_weights, self.mode))

    def pool(
        self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str
    ) -> Tensor:
        """Return the pooled rows in float32."""
        self.check_inference()
        return _operators.embedding_bag(
            self._handle,
            self.table,
            self.embedding_dim,
            ids,
            offsets,
            weights,
            mode,
            self.include_last_offset,
            self.padding_idx,
        )


class TieredQuantisedEmbedding(TieredEmbedding):
    """``torch.ao.nn.quantized.Embedding``, whose argument has another name."""

    def forward(self, indices: Tensor) -> Tensor:
        return super().forward(indices)


class TieredQuantisedEmbeddingBag(TieredEmbeddingBag):
    """``torch.ao.nn.quantized.EmbeddingBag``, whose arguments differ."""

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        compressed_indices_mapping: Tensor | None = None,
    ) -> Tensor:
        # The original reads the mapping only if its rows are pruned, and those are refused.
        return super().forward(indices, offsets, per_sample_weights)

"""The modules that stand in for ``nn.Embedding`` and ``nn.EmbeddingBag``."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tierstore._base.errors import UnsupportedError
from tierstore.torch import _operators
from tierstore.torch._forms import Form
from tierstore.torch._state import hold, tiered_weights
from tierstore.torch._weight import TieredWeight


@dataclass(frozen=True)
class Behaviour:
    """What the original module does with its table."""

    form: Form
    output_dtype: torch.dtype = torch.float32
    padding_idx: int | None = None
    mode: str = "sum"
    include_last_offset: bool = False
    trainable: bool = False


def refuse_training(module: nn.Module, *arguments: Any) -> None:
    """Refuse a call in which a trainable table would have recorded a gradient. It is a hook too."""
    if module.training and torch.is_grad_enabled():
        for weight in tiered_weights(module).values():
            raise UnsupportedError(
                f"table {weight.table.name!r} is tiered and does not support training; for "
                "inference, call model.eval() or run the model under torch.inference_mode()"
            )


class TieredTable(nn.Module):
    """A module that calls the store directly, which is faster than going through `weight`."""

    weight: TieredWeight

    def __init__(self, weight: TieredWeight, behaviour: Behaviour) -> None:
        super().__init__()
        hold(self, "weight", weight)
        self.table = weight.table.name
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx = behaviour.padding_idx
        self.output_dtype = behaviour.output_dtype
        self._handle = weight.table.handle
        self._trainable = behaviour.trainable

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise UnsupportedError(
                f"table {self.table!r} is tiered, and its weight cannot be replaced; "
                "use load_state_dict or store.update"
            )
        super().__setattr__(name, value)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self.output_dtype = self.weight.dtype  # which costs too much to ask for in each call
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, table={self.table!r}"


class TieredEmbedding(TieredTable):
    """``nn.Embedding``, from a store."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and self._trainable:
            refuse_training(self)
        rows = _operators.embedding(self._handle, self.table, self.embedding_dim, input)
        return rows if self.output_dtype is torch.float32 else rows.to(self.output_dtype)


class TieredEmbeddingBag(TieredTable):
    """``nn.EmbeddingBag``, from a store."""

    def __init__(self, weight: TieredWeight, behaviour: Behaviour) -> None:
        super().__init__(weight, behaviour)
        self.mode = behaviour.mode
        self.include_last_offset = behaviour.include_last_offset

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        pooled = self.pool(input, offsets, per_sample_weights, self.mode)
        return pooled if self.output_dtype is torch.float32 else pooled.to(self.output_dtype)

    def pool(
        self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str
    ) -> Tensor:
        """Return the pooled rows in float32."""
        if self.training and self._trainable:
            refuse_training(self)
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

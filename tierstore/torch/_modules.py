"""The classes that ``nn.Embedding`` and ``nn.EmbeddingBag`` take when they are tiered."""

from typing import Any

import torch
from torch import Tensor, nn

from tierstore._base.errors import UnsupportedError
from tierstore.torch import _operators
from tierstore.torch._weight import TieredWeight, tiered_weights


def refuse_training(module: nn.Module, *arguments: Any) -> None:
    """Refuse a call in which a trainable table would have recorded a gradient. It is a hook too."""
    if module.training and torch.is_grad_enabled():
        for weight in tiered_weights(module).values():
            if weight.requires_grad:
                raise UnsupportedError(
                    f"table {weight.table.name!r} is tiered and does not support training; freeze "
                    "it with requires_grad_(False) or, for inference, call model.eval()"
                )


def irreplaceable(weight: TieredWeight) -> UnsupportedError:
    """Return the error for putting another tensor in a tiered table's place."""
    return UnsupportedError(
        f"table {weight.table.name!r} is tiered, and its weight cannot be replaced; "
        f"use load_state_dict or store.update, or pass exclude=[{weight.table.name!r}]"
    )


class TieredTable(nn.Module):
    """A module that calls the store directly, which is faster than going through `weight`."""

    weight: TieredWeight

    def follow_weight(self) -> None:
        """Note what each call needs of `weight`, which costs too much to ask for every time."""
        table = self.weight.table
        self.table, self._handle, self._element = table.name, table.handle, table.element
        self.num_embeddings, self.embedding_dim = self.weight.shape
        self.output_dtype = self.weight.dtype

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif value is not self.weight:
            raise irreplaceable(self.weight)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, table={self.table!r}"


class TieredEmbedding(TieredTable, nn.Embedding):
    """``nn.Embedding``, from a store."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            refuse_training(self)
        rows = _operators.embedding(
            self._handle, self.table, self.embedding_dim, input, self._element
        )
        return rows if self.output_dtype is self._element else rows.to(self.output_dtype)


class TieredEmbeddingBag(TieredTable, nn.EmbeddingBag):
    """``nn.EmbeddingBag``, from a store."""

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
        if self.training:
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

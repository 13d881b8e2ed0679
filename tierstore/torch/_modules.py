"""The classes that ``nn.Embedding``, ``nn.EmbeddingBag`` and their subclasses take when tiered.

They call the store directly. Any other module reaches it through torch's dispatch for tensor
subclasses, which takes as long as a small lookup does.
"""

import functools
from typing import Any

import torch
from torch import Tensor, float32, nn

from tierstore._base.errors import UnsupportedError
from tierstore.torch._operators import embedding_bag
from tierstore.torch._weight import TieredWeight, embedding, refuse_norm, tiered_weights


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
    """A module whose `weight` is in a store."""

    weight: TieredWeight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif value is not self.weight:
            raise irreplaceable(self.weight)

    def extra_repr(self) -> str:
        mode = f", mode={self.mode!r}" if isinstance(self, nn.EmbeddingBag) else ""
        rows, dim = self.weight.shape
        return f"{rows}, {dim}, table={self.weight.table.name!r}{mode}"


class TieredEmbedding(TieredTable, nn.Embedding):
    """``nn.Embedding``, from a store."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            refuse_training(self)
        return embedding(input, self.weight, None, self.max_norm)


class TieredEmbeddingBag(TieredTable, nn.EmbeddingBag):
    """``nn.EmbeddingBag``, from a store."""

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if self.training:
            refuse_training(self)
        weight = self.weight
        if self.max_norm is not None:
            refuse_norm(weight)
        table = weight.table
        # fmt: off
        pooled = embedding_bag(
            table.handle, table.name, table.form.dim, input, offsets, per_sample_weights,
            self.mode, self.include_last_offset, self.padding_idx,
        )
        # fmt: on
        return pooled if weight.dtype is float32 else pooled.to(weight.dtype)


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


def tiered_class(module: nn.Module) -> type[TieredTable] | None:
    """Return the class for a module whose ``weight`` is tiered, or None if it keeps its own."""
    own: Any = type(module)
    # A metaclass or `__init_subclass__` could refuse a further subclass, or register it.
    is_watched = type(own) is not type or any(
        "__init_subclass__" in vars(kind) for kind in own.__mro__[:-1]
    )
    if is_watched or "forward" in vars(module):
        return None
    for stock, tiered in (nn.Embedding, TieredEmbedding), (nn.EmbeddingBag, TieredEmbeddingBag):
        if issubclass(own, stock):
            # In this order a subclass keeps its code, and its `super().forward` is ours.
            return tiered if own is stock else combined(own, tiered)
    return None


@functools.cache
def combined(first: type, second: type) -> Any:
    """Return a subclass of two classes of module, with the name of the first."""
    names = {"__module__": first.__module__, "__qualname__": first.__qualname__}
    return type(first.__name__, (first, second, _Combined), names)


class _Combined(nn.Module):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        # A subclass may read `weight` without our `forward`. A hook would cost ten times as much.
        if self.training:
            refuse_training(self)
        return super().__call__(*arguments, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Its name would lead pickle to the first base.
        return _new_combined, type(self).__bases__[:2], self.__getstate__()


def _new_combined(first: type, second: type) -> Any:
    return object.__new__(combined(first, second))

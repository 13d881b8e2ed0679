"""The classes that ``nn.Embedding``, ``nn.EmbeddingBag`` and their subclasses take when tiered.

They call the store directly. Any other module reaches it through torch's dispatch for tensor
subclasses, which takes as long as a small lookup does.
"""

import functools
import inspect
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
    for stock, tiered in (nn.Embedding, TieredEmbedding), (nn.EmbeddingBag, TieredEmbeddingBag):
        if issubclass(own, stock) and "forward" not in vars(module):
            if any(_minds_a_subclass(kind) for kind in own.__mro__ if kind not in stock.__mro__):
                return None
            # In this order a subclass keeps its code, and its `super().forward` is ours.
            return tiered if own is stock else combined(own, tiered)
    return None


def _minds_a_subclass(kind: type) -> bool:
    """Whether it could refuse or register one, or ``super(type(self), self)`` would never end."""
    for method in filter(inspect.isfunction, vars(kind).values()):
        names = getattr(inspect.unwrap(method), "__code__", method.__code__).co_names
        if "super" in names and ("type" in names or "__class__" in names):
            return True
    return type(kind) is not type or "__init_subclass__" in vars(kind)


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
        if _Combined not in type(self).__bases__:  # the module has taken a further subclass
            return super().__reduce_ex__(protocol)
        # Its name would lead pickle to the first base.
        return _new_combined, type(self).__bases__[:2], self.__getstate__()


def _new_combined(first: type, second: type) -> Any:
    return object.__new__(combined(first, second))

"""Read TorchRec's collections, float and quantised. Imported only if TorchRec has been."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torchrec.distributed.embedding_types import ShardedEmbeddingModule
from torchrec.modules import embedding_modules as floats
from torchrec.modules.embedding_configs import pooling_type_to_str
from torchrec.quant import embedding_modules as quantised
from torchrec.tensor_types import UInt4Tensor

from tierstore.torch._collections import (
    Feature,
    TieredEmbeddingBagCollection,
    TieredEmbeddingCollection,
)
from tierstore.torch._forms import FLOAT_DTYPES, FbgemmForm
from tierstore.torch._members import UNKNOWN, Collection, Member, additions, describe
from tierstore.torch._modules import TieredEmbedding, TieredEmbeddingBag

_KNOWN = (
    floats.EmbeddingBagCollection,
    floats.EmbeddingCollection,
    quantised.EmbeddingBagCollection,
    quantised.EmbeddingCollection,
)
_ANY = (
    floats.EmbeddingBagCollectionInterface,
    floats.EmbeddingCollectionInterface,
    ShardedEmbeddingModule,
)
_FORMATS = {"FP32": "fp32", "FP16": "fp16", "INT8": "int8", "INT4": "int4"}


def describe_collection(module: Any) -> Collection | str | None:
    """Return what replaces a collection, or why it is refused.

    None is for any other module, and for a float collection that has to go on calling its members.
    """
    if isinstance(module, TieredEmbeddingBagCollection | TieredEmbeddingCollection):
        return "it is tiered already"
    base = next((kind for kind in _KNOWN if isinstance(module, kind)), None)
    if base is None:
        return UNKNOWN if isinstance(module, _ANY) else None
    pools = isinstance(module, floats.EmbeddingBagCollectionInterface)
    container = "embedding_bags" if pools else "embeddings"
    configs = module.embedding_bag_configs() if pools else module.embedding_configs()
    if not configs:
        return None
    held, is_quantised = getattr(module, container), hasattr(module, "output_dtype")
    if is_quantised:
        if obstacle := additions(module, base) or _obstacle(module, configs):
            return obstacle
        # Outputs follow FBGEMM's groups of tables, and are named within each unless pooled.
        configs = [config for group in module._key_to_tables.values() for config in group]
        groups = [configs] if pools else list(module._key_to_tables.values())
        members = {c.name: _quantised_member(c, held[c.name], pools) for c in configs}
    else:
        groups = [configs]
        members = {c.name: m for c in configs for m in describe(held[c.name]) if m.kind}
        hooked = any(m._forward_hooks or m._forward_pre_hooks for m in held.values())
        if additions(module, base) or hooked or len(members) < len(configs):
            return None
    features = [feature for group in groups for feature in _features(group)]
    kind = TieredEmbeddingBagCollection if pools else TieredEmbeddingCollection

    def build() -> nn.Module:
        collection = kind(module, features, {name: m.module for name, m in members.items()})
        if hasattr(module, "tbes"):
            collection.tbes = nn.ModuleList(map(_state_of, module.tbes))
        return collection

    return Collection(container, members, build, is_quantised)


def _state_of(operator: nn.Module) -> nn.Module:
    """Return a module with the state dict of one of FBGEMM's operators, which holds no rows."""
    holder = nn.Module()
    for name, tensor in operator.state_dict().items():
        holder.register_buffer(name, tensor)
    return holder


def _features(configs: list[Any]) -> Iterable[Feature]:
    for config, names in zip(configs, floats.get_embedding_names_by_table(configs), strict=True):
        for name, key in zip(names, config.feature_names, strict=True):
            yield Feature(name, key, config.name)


def _obstacle(module: Any, configs: list[Any]) -> str | None:
    for config in configs:
        if config.data_type.name not in _FORMATS:
            return f"table {config.name!r} is {config.data_type.name}"
        if getattr(config, "use_virtual_table", False):
            return f"table {config.name!r} is a virtual table"
    output = module.output_dtype()
    return None if output in FLOAT_DTYPES else f"its output is {output}"


def _quantised_member(config: Any, held: Any, pools: bool) -> Member:
    tensors = {key: tensor for key, tensor in held._buffers.items() if tensor is not None}
    weight = tensors["weight"]
    wrapped = isinstance(weight, UInt4Tensor)
    rows, weight_bytes = (weight.view(torch.uint8) if wrapped else weight).shape
    if wrapped:
        tensors["weight"] = weight.view(torch.uint8)  # the wrapper claims the CPU on any device
    form = FbgemmForm(
        rows,
        config.embedding_dim,
        _FORMATS[config.data_type.name],
        weight_bytes,
        split="weight_qscale" in tensors,
        wrap=UInt4Tensor if wrapped else None,
    )
    mode = pooling_type_to_str(config.pooling) if pools else "sum"
    kind = TieredEmbeddingBag if pools else TieredEmbedding
    return Member(held, kind, form, lambda: tensors, held, mode=mode)

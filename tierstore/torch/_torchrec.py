"""TorchRec's collections, and the classes that they take. Imported only if TorchRec has been."""

from abc import ABC
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec.distributed.embedding_types import ShardedEmbeddingModule
from torchrec.modules import embedding_modules as floats
from torchrec.modules.embedding_configs import pooling_type_to_str
from torchrec.quant import embedding_modules as quantised
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt
from torchrec.tensor_types import UInt4Tensor

from tierstore._base.errors import InvalidValueError, UnknownNameError
from tierstore.torch import _operators
from tierstore.torch._forms import FLOAT_DTYPES, FbgemmForm
from tierstore.torch._modules import TieredEmbedding, TieredEmbeddingBag, combined, refuse_training
from tierstore.torch._survey import UNKNOWN, Collection, Member, additions, describe
from tierstore.torch._tensors import ReadOnlyRows, lost_write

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


class Feature(NamedTuple):
    """One output of a collection."""

    name: str
    key: str
    """The key of its ids in the batch."""
    module: Any
    """The collection's member that has its table."""


# Its bases are those of TorchRec's classes, since an object only takes a class of the same layout.
class _Collection(ABC, nn.Module):
    """Comes before the collection's own class, which goes on describing it."""

    def follow(self, features: list[Feature]) -> None:
        """Note what each call needs, once the members are tiered."""
        self._features, self._quantised = features, hasattr(self, "output_dtype")
        self._dtype = self.output_dtype() if self._quantised else torch.float32

    @property
    def device(self) -> torch.device:
        return self._features[0].module.weight.device

    def _positions(self, keys: list[str]) -> list[int]:
        """Return where the batch has each feature's ids."""
        places = {key: position for position, key in enumerate(keys)}
        for feature in self._features:
            if feature.key not in places:
                raise UnknownNameError(f"the batch has no feature {feature.key!r}, only {keys}")
        return [places[feature.key] for feature in self._features]


class TieredEmbeddingBagCollection(_Collection):
    """``EmbeddingBagCollection``, float or quantised, from a store."""

    def follow(self, features: list[Feature]) -> None:
        super().follow(features)
        self._bags = [feature.module for feature in features]
        self._names = [feature.name for feature in features]
        self._tables = [bag.weight.table.name for bag in self._bags]
        self._dims = [bag.embedding_dim for bag in self._bags]
        self._modes = [bag.mode for bag in self._bags]
        # Padding, which TorchRec never sets, and a weighted mean need a call for each feature.
        self._batched = all(
            bag.padding_idx is None and (bag.mode == "sum" or not self.is_weighted())
            for bag in self._bags
        )

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        features = maybe_td_to_kjt(features, None)
        positions = self._positions(features.keys())
        for bag in self._bags if self.training else ():
            refuse_training(bag)
        if self._batched and not features.variable_stride_per_key():
            pooled = self._pool_together(features, positions)
        else:
            pooled = self._pool_apart(features)
        if any(bag.weight.dtype != torch.float32 for bag in self._bags):
            # The original rounds the sums of a half-precision table before it widens them.
            parts = zip(pooled.split(self._dims, dim=1), self._bags, strict=True)
            pooled = torch.cat([part.to(bag.weight.dtype).float() for part, bag in parts], dim=1)
        if self._dtype is not torch.float32:
            pooled = pooled.to(self._dtype)
        return KeyedTensor(self._names, self._dims, pooled)

    def _pool_together(self, batch: KeyedJaggedTensor, positions: list[int]) -> Tensor:
        """Pool the ids where they lie, and put the far smaller results in order afterwards."""
        ids, offsets, samples = batch.values(), batch.offsets(), batch.stride()
        weights = batch.weights() if self.is_weighted() else None
        if offsets.shape[0] != len(batch.keys()) * samples + 1:
            raise InvalidValueError(
                f"a batch of {len(batch.keys())} keys and {samples} samples "
                f"cannot have {offsets.shape[0]} offsets"
            )
        handle = self._bags[0].weight.table.handle
        parts: dict[int, Tensor] = {}
        for run in _runs(positions):
            tables, dims = [self._tables[f] for f in run], [self._dims[f] for f in run]
            modes, first = [self._modes[f] for f in run], positions[run[0]]
            pooled = _operators.pool_features(
                handle, tables, modes, sum(dims), first, samples, ids, offsets, weights
            )
            if run == list(range(len(positions))):
                return pooled
            parts.update(zip(run, pooled.split(dims, dim=1), strict=True))
        return torch.cat([parts[f] for f in range(len(positions))], dim=1)

    def _pool_apart(self, batch: KeyedJaggedTensor) -> Tensor:
        jagged, inverse = batch.to_dict(), batch.inverse_indices_or_none()
        parts = []
        for _, key, bag in self._features:
            ids = jagged[key]
            weights = ids.weights() if self.is_weighted() else None
            # FBGEMM has a weighted mean, which torch lacks.
            divides = self._quantised and weights is not None and bag.mode == "mean"
            table, mode = bag.weight.table, "sum" if divides else bag.mode
            bags = ids.values(), ids.offsets(), weights, mode, True, bag.padding_idx
            part = _operators.embedding_bag(table.handle, table.name, table.form.dim, *bags)
            if divides:
                part = part / ids.lengths().clamp(min=1).unsqueeze(1)
            if inverse is not None:  # each distinct bag was sent once
                part = part.index_select(0, inverse[1][inverse[0].index(key)])
            parts.append(part)
        return torch.cat(parts, dim=1)


class TieredEmbeddingCollection(_Collection):
    """``EmbeddingCollection``, float or quantised, from a store."""

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        features = maybe_td_to_kjt(features, None)
        self._positions(features.keys())
        jagged, results = features.to_dict(), {}
        for name, key, embedding in self._features:
            ids = jagged[key]
            results[name] = JaggedTensor(
                values=embedding(ids.values()).to(self._dtype),
                lengths=ids.lengths(),
                weights=ids.values() if self.need_indices() else None,
            )
        return results


def _runs(positions: list[int]) -> list[list[int]]:
    """Group features into runs whose ids are neighbours in the batch, in the batch's order."""
    runs: list[list[int]] = []
    for position, feature in sorted([(p, f) for f, p in enumerate(positions)]):
        for run in runs:
            if positions[run[-1]] == position - 1:
                run.append(feature)
                break
        else:
            runs.append([feature])
    return runs


def describe_collection(module: Any) -> Collection | str | None:
    """Return how a collection is tiered, or why it is refused.

    None is for any other module, and for a float collection that has to go on calling its members.
    """
    if isinstance(module, _Collection):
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
        plain = TieredEmbedding, TieredEmbeddingBag
        members = {c.name: m for c in configs for m in describe(held[c.name]) if m.kind in plain}
        hooked = any(m._forward_hooks or m._forward_pre_hooks for m in held.values())
        if additions(module, base) or hooked or len(members) < len(configs):
            return None
    features = [feature for group in groups for feature in _features(group, held)]

    def convert() -> None:
        kind = TieredEmbeddingBagCollection if pools else TieredEmbeddingCollection
        module.__class__ = combined(kind, module.__class__)
        module.follow(features)
        if is_quantised:  # these hold its rows too
            module._emb_modules, module._table_name_to_quantized_weights = [], None
        if hasattr(module, "tbes"):
            module.tbes = nn.ModuleList(map(_state_of, module.tbes))

    return Collection(container, members, convert, is_quantised)


def _state_of(operator: nn.Module) -> nn.Module:
    """Return a module with the state dict of one of FBGEMM's operators, which holds no rows."""
    holder = nn.Module()
    for name, tensor in operator.state_dict().items():
        holder.register_buffer(name, tensor)
    return holder


def _features(configs: list[Any], held: nn.ModuleDict) -> Iterable[Feature]:
    for config, names in zip(configs, floats.get_embedding_names_by_table(configs), strict=True):
        for name, key in zip(names, config.feature_names, strict=True):
            yield Feature(name, key, held[config.name])


def _obstacle(module: Any, configs: list[Any]) -> str | None:
    for config in configs:
        if config.data_type.name not in _FORMATS:
            return f"table {config.name!r} is {config.data_type.name}"
        if getattr(config, "use_virtual_table", False):
            return f"table {config.name!r} is a virtual table"
    output = module.output_dtype()
    return None if output in FLOAT_DTYPES else f"its output is {output}"


class ReadOnlyUInt4(UInt4Tensor):
    """What `ReadOnlyRows` is, for TorchRec's wrapper of 4-bit rows, which would bypass that."""

    table: str

    @classmethod
    def of(cls, rows: Tensor, table: str) -> Tensor:
        """Return `rows`, wrapped and guarded."""
        guarded = cls(rows)
        guarded.table = table
        return guarded

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        first = args[0]
        if func is torch.ops.aten.copy_.default and isinstance(first, cls):
            raise lost_write("copy_", first.table)
        result = UInt4Tensor.__torch_dispatch__(func, types, args, kwargs)
        is_view = isinstance(result, UInt4Tensor) and func.is_view
        return cls.of(result.elem, first.table) if is_view else result

    def view(self, *args: Any, **kwargs: Any) -> Any:
        """Return a view, which is guarded even if it is of bytes."""
        rows = super().view(*args, **kwargs)
        return rows if isinstance(rows, UInt4Tensor) else ReadOnlyRows.of(rows, self.table)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return UInt4Tensor(self.elem).__reduce_ex__(protocol)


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
        guard=ReadOnlyUInt4.of if wrapped else ReadOnlyRows.of,
    )
    mode = pooling_type_to_str(config.pooling) if pools else "sum"
    kind = TieredEmbeddingBag if pools else TieredEmbedding
    return Member(held, kind, form, lambda: tensors, held, mode=mode)

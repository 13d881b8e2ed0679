"""TorchRec's collections, and the modules that replace them. Imported only if TorchRec has been."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec.distributed.embedding_types import ShardedEmbeddingModule
from torchrec.modules import embedding_modules as floats
from torchrec.modules.embedding_configs import pooling_type_to_str
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollectionInterface,
    EmbeddingCollectionInterface,
)
from torchrec.quant import embedding_modules as quantised
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt
from torchrec.tensor_types import UInt4Tensor

from tierstore._base.errors import InvalidValueError, UnknownNameError
from tierstore.torch import _operators
from tierstore.torch._deferred import ReadOnlyRows, lost_write
from tierstore.torch._forms import FLOAT_DTYPES, FbgemmForm
from tierstore.torch._members import UNKNOWN, Collection, Member, additions, describe
from tierstore.torch._modules import (
    TieredEmbedding,
    TieredEmbeddingBag,
    TieredTable,
    refuse_training,
)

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
    member: str
    """The collection's own name for its table."""


class _Collection(nn.Module):
    def __init__(self, original: Any, features: list[Feature]) -> None:
        super().__init__()
        self._features = features
        self._quantised = hasattr(original, "output_dtype")
        self._output_dtype = original.output_dtype() if self._quantised else torch.float32

    @property
    def device(self) -> torch.device:
        return next(m.weight.device for m in self.modules() if isinstance(m, TieredTable))

    def output_dtype(self) -> torch.dtype:
        return self._output_dtype

    def _positions(self, keys: list[str]) -> list[int]:
        """Return where the batch has each feature's ids."""
        places = {key: position for position, key in enumerate(keys)}
        for feature in self._features:
            if feature.key not in places:
                raise UnknownNameError(f"the batch has no feature {feature.key!r}, only {keys}")
        return [places[feature.key] for feature in self._features]


# The interface comes first so that an original can take this class: see `serve`.
class TieredEmbeddingBagCollection(EmbeddingBagCollectionInterface, _Collection):
    """``EmbeddingBagCollection``, float or quantised, from a store."""

    def __init__(
        self, original: Any, features: list[Feature], members: Mapping[str, TieredEmbeddingBag]
    ) -> None:
        super().__init__(original, features)
        self.embedding_bags = nn.ModuleDict(members)
        self._embedding_bag_configs = original.embedding_bag_configs()
        self._is_weighted = original.is_weighted()
        self._bags = [members[feature.member] for feature in features]
        self._names = [feature.name for feature in features]
        self._tables = [bag.table for bag in self._bags]
        self._dims = [bag.embedding_dim for bag in self._bags]
        self._modes = [bag.mode for bag in self._bags]
        # Padding, which TorchRec never sets, and a weighted mean need a call for each feature.
        self._batched = all(
            bag.padding_idx is None and (bag.mode == "sum" or not self._is_weighted)
            for bag in self._bags
        )

    def embedding_bag_configs(self) -> list[Any]:
        return self._embedding_bag_configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        features = maybe_td_to_kjt(features, None)
        positions = self._positions(features.keys())
        if self._batched and not features.variable_stride_per_key():
            pooled = self._pool_together(features, positions)
        else:
            pooled = self._pool_apart(features)
        if any(bag.output_dtype != torch.float32 for bag in self._bags):
            # The original rounds the sums of a half-precision table before it widens them.
            parts = zip(pooled.split(self._dims, dim=1), self._bags, strict=True)
            pooled = torch.cat([part.to(bag.output_dtype).float() for part, bag in parts], dim=1)
        return KeyedTensor(self._names, self._dims, pooled.to(self._output_dtype))

    def _pool_together(self, batch: KeyedJaggedTensor, positions: list[int]) -> Tensor:
        """Pool the ids where they lie, and put the far smaller results in order afterwards."""
        ids, offsets, samples = batch.values(), batch.offsets(), batch.stride()
        weights = batch.weights() if self._is_weighted else None
        for bag in self._bags if self.training else ():
            refuse_training(bag)
        if offsets.shape[0] != len(batch.keys()) * samples + 1:
            raise InvalidValueError(
                f"a batch of {len(batch.keys())} keys and {samples} samples "
                f"cannot have {offsets.shape[0]} offsets"
            )
        parts: dict[int, Tensor] = {}
        for run in _runs(positions):
            tables, dims = [self._tables[f] for f in run], [self._dims[f] for f in run]
            handle, first = self._bags[0]._handle, positions[run[0]]
            modes = [self._modes[f] for f in run]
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
        for feature, bag in zip(self._features, self._bags, strict=True):
            ids = jagged[feature.key]
            weights = ids.weights() if self._is_weighted else None
            if self._quantised and weights is not None and bag.mode == "mean":
                # FBGEMM has a weighted mean, which torch lacks.
                part = bag.pool(ids.values(), ids.offsets(), weights, "sum")
                part = part / ids.lengths().clamp(min=1).unsqueeze(1)
            else:
                part = bag.pool(ids.values(), ids.offsets(), weights, bag.mode)
            if inverse is not None:  # each distinct bag was sent once
                part = part.index_select(0, inverse[1][inverse[0].index(feature.key)])
            parts.append(part)
        return torch.cat(parts, dim=1)


class TieredEmbeddingCollection(EmbeddingCollectionInterface, _Collection):
    """``EmbeddingCollection``, float or quantised, from a store."""

    def __init__(
        self, original: Any, features: list[Feature], members: Mapping[str, TieredEmbedding]
    ) -> None:
        super().__init__(original, features)
        self.embeddings = nn.ModuleDict(members)
        self._embedding_configs = original.embedding_configs()
        self._embedding_dim = original.embedding_dim()
        self._embedding_names_by_table = original.embedding_names_by_table()
        self._need_indices = original.need_indices()

    def embedding_configs(self) -> list[Any]:
        return self._embedding_configs

    def embedding_dim(self) -> int:
        return self._embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        return self._embedding_names_by_table

    def need_indices(self) -> bool:
        return self._need_indices

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        features = maybe_td_to_kjt(features, None)
        self._positions(features.keys())
        jagged, results = features.to_dict(), {}
        for feature in self._features:
            ids = jagged[feature.key]
            results[feature.name] = JaggedTensor(
                values=self.embeddings[feature.member](ids.values()).to(self._output_dtype),
                lengths=ids.lengths(),
                weights=ids.values() if self._need_indices else None,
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

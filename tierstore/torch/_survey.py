"""Find a model's tables, choose which to tier, and refuse what cannot be. Changes nothing."""

import dis
import logging
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn import quantized

from tierstore._base.errors import (
    InvalidTypeError,
    InvalidValueError,
    UnknownNameError,
    UnsupportedError,
)
from tierstore._base.sizes import MIB
from tierstore.torch import _modules
from tierstore.torch._forms import (
    BYTES,
    Form,
    MatrixForm,
    QuantisedTensorForm,
    exact_format,
    state_key,
)
from tierstore.torch._weight import tiered_weights

logger = logging.getLogger("tierstore")
UNKNOWN = "it is an embedding module that tierstore does not know"
# What a subclass may define and still behave, once built, exactly as its base does.
_HARMLESS = {"reset_parameters", "extra_repr", "_abc_impl"}


@dataclass(eq=False)
class Member:
    """One module's use of a table."""

    module: nn.Module
    kind: type[nn.Module] | None
    """The module's class once it is tiered. With None it keeps its own."""
    form: Form
    tensors: Callable[[], Mapping[str, Tensor]]
    """Returns its rows, by the keys of its form. Some modules have to unpack a copy."""
    identity: Hashable
    """Equal for members that share their table."""
    attribute: str = "weight"
    obstacle: str | None = None
    """Why it cannot be tiered, which matters only if it is chosen."""
    mode: str = "sum"
    padding_idx: int | None = None
    paths: list[str] = field(default_factory=list)
    """Those of its module."""

    @property
    def names(self) -> list[str]:
        """What its table may be called: by the module's path alone, if it is the ``weight``."""
        if self.attribute == "weight":
            return [path or "weight" for path in self.paths]
        return self.keys("weight")

    def keys(self, key: str) -> list[str]:
        """Return where the model's state dict has one of its form's keys."""
        return [join(path, state_key(self.attribute, key)) for path in self.paths]


@dataclass(frozen=True)
class Collection:
    """A module that serves several members in one call."""

    container: str
    members: Mapping[str, Member]
    convert: Callable[[], None]
    """Has it call the store, once its members are tiered."""
    quantised: bool
    """Then its members are no use without it, so all are tiered or none."""


def join(path: str, name: str) -> str:
    """Return the state-dict key of `name` within the module at `path`."""
    return f"{path}.{name}" if path else name


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's parameters and buffers, without its children's."""
    slots = [*module._parameters.items(), *module._buffers.items()]
    return {name: tensor for name, tensor in slots if tensor is not None}


def _address(tensor: Tensor) -> int:
    """Return where a tensor's values start or, if it has none, where it is itself."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (plain and tensor.data_ptr()) or id(tensor)


def refusal(module: nn.Module, path: str, reason: str) -> UnsupportedError:
    """Return the error for a module that cannot be tiered."""
    where = repr(path) if path else "the model"
    cure = f". To tier the rest, pass exclude=[{path!r}]" if path else ""
    return UnsupportedError(f"cannot tier {where} ({type(module).__name__}): {reason}{cure}")


def additions(module: nn.Module, base: type) -> str | None:
    """Say what a module adds to the behaviour of `base`, which a replacement would lose."""
    added = [
        name
        for kind in type(module).__mro__
        if kind not in base.__mro__
        for name in vars(kind)
        if name not in _HARMLESS and (name == "__call__" or not name.startswith("__"))
    ]
    if "forward" in vars(module):
        added.append("forward")
    return f"it has its own {', '.join(added)}, which would be lost" if added else None


class Survey:
    """The tables of a model that are to be tiered, and the tensors that stay in it."""

    def __init__(
        self, model: nn.Module, include: object, exclude: object, smallest_bytes: int = 0
    ) -> None:
        self.model, self._smallest_bytes = model, smallest_bytes
        self.tables: dict[str, list[Member]] = {}
        """For each table to tier, those that share it."""
        self.collections: dict[nn.Module, Collection] = {}
        self.others: dict[str, tuple[nn.Module, str]] = {}
        """For each other tensor's key, its module and its name there."""
        self.tied: dict[str, str] = {}
        """For each table that stays because a dense layer is tied to it, that layer's key."""
        self._include, self._exclude = Patterns("include", include), Patterns("exclude", exclude)
        self._members: dict[tuple[nn.Module, str], Member] = {}
        self._paths: list[str] = []
        self._visit(model, "")
        self._choose()

    @property
    def members(self) -> list[Member]:
        """Those of all the tables to tier."""
        return [member for group in self.tables.values() for member in group]

    def _is_chosen(self, keys: list[str]) -> bool:
        included = not self._include.given or self._include.cover(keys)
        return included and not self._exclude.cover(keys)

    def _visit(self, module: nn.Module, path: str) -> None:
        self._paths.append(path)
        if any(map(nn.parameter.is_lazy, own_tensors(module).values())):
            raise UnsupportedError(
                f"{path!r} has lazy parameters, which have no shape yet; call the model once"
            )
        found = self.collections.get(module) or _collection(module) or _obstacle(module)
        if isinstance(found, str) and self._is_chosen([path]):
            raise refusal(module, path, found)
        if isinstance(found, Collection):
            self.collections[module] = found
            for name, member in found.members.items():
                self._add(member, join(path, f"{found.container}.{name}"))
            return
        for member in describe(module, lambda name: self._is_named(module, path, name)):
            self._add(member, path)
        for name in own_tensors(module):
            self.others[join(path, name)] = module, name
        for name, child in module._modules.items():
            if child is not None:
                self._visit(child, join(path, name))

    def _is_named(self, module: nn.Module, path: str, name: str) -> bool:
        """Whether ``include`` spells out a matrix, or a module of the user's with one table."""
        alone = _is_one_table([t for t in own_tensors(module).values() if t.dim() == 2])
        custom = not type(module).__module__.startswith("torch.")
        spelt = self._include.patterns
        return join(path, name) in spelt or (alone and custom and path in spelt)

    def _add(self, member: Member, path: str) -> None:
        self._members.setdefault((member.module, member.attribute), member).paths.append(path)
        if member.attribute in own_tensors(member.module):
            self.others[join(path, member.attribute)] = member.module, member.attribute

    def _choose(self) -> None:
        groups: dict[Hashable, list[Member]] = {}
        for member in self._members.values():
            groups.setdefault(member.identity, []).append(member)
        found = {group[0].names[0]: group for group in groups.values()}
        keys = _keys(self._members.values())
        self._include.check_used(keys, "table", list(found))
        self._exclude.check_used([*keys, *self._paths, *self.others], "module", list(found))
        dense = {
            _address(own_tensors(module)[name]): key
            for key, (module, name) in self.others.items()
            if (module, name) not in self._members
        }
        left, small = [], []
        for name, group in found.items():
            weight = own_tensors(group[0].module).get(group[0].attribute)
            if not self._is_chosen(_keys(group)):
                continue
            if weight is not None and (tied := dense.get(_address(weight))):
                reason = f"{name!r} is tied to {tied!r}, whose layer multiplies the whole table"
                if self._include.given:
                    raise UnsupportedError(f"include names a table that cannot be tiered: {reason}")
                left.append(reason)
                self.tied[name] = tied
            elif weight is not None and weight.nbytes < self._smallest_bytes:
                small.append(name)
            else:
                self._take(name, group)
        if not self.tables:
            none = f"{type(self.model).__name__} has no embedding module to tier"
            if small:
                limit = f"{self._smallest_bytes // MIB} MiB"
                none += f" of {limit} or more; to tier a smaller one, name it in include: {small}"
            raise UnsupportedError("; ".join([none, *left]))
        self._keep_whole_collections()
        for reason in left:
            logger.warning("a table stays in the model: %s", reason)

    def _take(self, name: str, group: list[Member]) -> None:
        self.tables[name] = group
        for member in group:
            if member.obstacle:
                raise refusal(member.module, member.paths[0], member.obstacle)
            for key in member.keys("weight"):
                self.others.pop(key, None)

    def _keep_whole_collections(self) -> None:
        """Let a collection with a table that stays go on calling its members one by one."""
        tiered = {member.module for member in self.members}
        for module, collection in list(self.collections.items()):
            stay = [name for name, m in collection.members.items() if m.module not in tiered]
            if stay and collection.quantised and len(stay) < len(collection.members):
                raise UnsupportedError(
                    f"the tables of a quantised collection are tiered all or none, "
                    f"and include or exclude leaves out {stay[0]!r}"
                )
            if stay:
                del self.collections[module]


def _keys(members: Iterable[Member]) -> list[str]:
    return [key for member in members for key in member.keys("weight")]


def _collection(module: nn.Module) -> Collection | str | None:
    if "torchrec" not in sys.modules:  # then the model cannot hold any of its modules
        return None
    from tierstore.torch._torchrec import describe_collection

    return describe_collection(module)


def _obstacle(module: nn.Module) -> str | None:
    """Say why a module is refused, if it has tables that would otherwise stay behind unnoticed."""
    if tiered_weights(module):
        return "it is tiered already"
    if any("TableBatched" in kind.__name__ for kind in type(module).__mro__):
        return UNKNOWN
    # A parametrisation makes it a property, and the older hooks a plain attribute.
    is_computed = "weight" in vars(module) or hasattr(type(module), "weight")
    if is_computed and isinstance(module, nn.Embedding | nn.EmbeddingBag):
        sources = ", ".join(name for name, _ in module.named_parameters())
        return f"its weight is computed from the whole of {sources or 'another matrix'}"
    return None


def describe(module: Any, named: Callable[[str], bool] = lambda name: False) -> list[Member]:
    """Return the module's tables. `named` says if the caller has named one of its tensors."""
    if isinstance(module, quantized.Embedding):
        return [_quantised_member(module)]
    matrices = {
        name: tensor
        for name, tensor in own_tensors(module).items()
        if tensor.dim() == 2 and name not in module._non_persistent_buffers_set
    }
    tables = _looked_up(module, matrices)
    return [_matrix_member(module, name) for name in matrices if name in tables or named(name)]


def _is_one_table(matrices: list[Tensor]) -> bool:
    """Whether these are one matrix, or codes and their scales, with the same rows."""
    is_coded = any(exact_format(matrix.dtype) == BYTES for matrix in matrices)
    return len(matrices) == 1 or (is_coded and len({len(matrix) for matrix in matrices}) == 1)


def _looked_up(module: Any, matrices: Mapping[str, Tensor]) -> list[str]:
    """Return the matrices that a module seems to look rows up in."""
    if isinstance(module, torch.jit.ScriptModule):
        kinds = getattr(module, "original_name", "")
    else:
        kinds = " ".join(kind.__name__ for kind in type(module).__mro__)
    if not matrices or isinstance(module, nn.Linear):
        return []
    says_so = hasattr(module, "num_embeddings") or "EmbeddingBag" in kinds
    alone = _is_one_table(list(matrices.values()))
    if "weight" in matrices and (says_so or "Embedding" in kinds):
        return list(matrices) if alone else ["weight"]
    # The call may as well be on a child's table.
    alone &= not any(hasattr(child, "num_embeddings") for child in module.modules())
    return list(matrices) if says_so or (alone and _calls_embedding(module)) else []


def _calls_embedding(module: nn.Module) -> bool:
    """Whether its forward names ``F.embedding`` or ``F.embedding_bag``, and not some attribute."""
    code = getattr(module.forward, "__code__", None)
    return any(
        step.opname.startswith("LOAD_")
        and step.argval in ("embedding", "embedding_bag")
        and (step.opname == "LOAD_GLOBAL" or before.argval in ("F", "functional", "torch"))
        for before, step in pairwise(dis.get_instructions(code) if code else ())
    )


def _matrix_member(module: Any, attribute: str) -> Member:
    weight = own_tensors(module)[attribute]
    strides = weight.stride() if weight.layout == torch.strided else None
    member = Member(
        module,
        None,
        MatrixForm(weight.shape[0], weight.shape[1], weight.dtype),
        lambda: {"weight": weight},
        (_address(weight), weight.shape, strides, weight.dtype),
        attribute,
        _matrix_obstacle(module, attribute, weight),
    )
    if attribute == "weight":
        member.kind = _modules.tiered_class(module)
    if member.kind in (_modules.TieredEmbedding, _modules.TieredEmbeddingBag):
        member.mode, member.padding_idx = getattr(module, "mode", "sum"), module.padding_idx
    return member


def _matrix_obstacle(module: nn.Module, attribute: str, weight: Tensor) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return UNKNOWN
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        return "max_norm rewrites rows at each lookup"
    if not (weight.is_cpu or weight.is_meta):
        return f"its {attribute} is on {weight.device}; call tier first, and then move the model"
    if weight.is_quantized or weight.layout != torch.strided:
        return f"its {attribute} is not a plain dense tensor"
    # Training mode alone proves nothing, as every new module is in it: see `refuse_training`.
    if module.training and weight.requires_grad and weight.grad is not None:
        return "it is in training and has a gradient; if that is over, call model.eval()"
    return None


def _quantised_member(module: Any) -> Member:
    pools = isinstance(module, quantized.EmbeddingBag)
    obstacle = additions(module, quantized.EmbeddingBag if pools else quantized.Embedding)
    if pools and module.pruned_weights:
        obstacle = "its rows are pruned"
    # from_float labels 4-bit modules as 8-bit, so only the rows themselves can tell.
    form = QuantisedTensorForm(module.num_embeddings, module.embedding_dim, module.weight().dtype)
    return Member(
        module,
        _modules.TieredQuantisedEmbeddingBag if pools else _modules.TieredQuantisedEmbedding,
        form,  # the mode stays "sum": torch's quantised bag sums, whatever its attribute says
        lambda: {form.KEY: module.weight()},
        module._packed_params,
        obstacle=obstacle,
    )


class Patterns:
    """Shell-style patterns. One that matches a module's path covers all that the module holds."""

    def __init__(self, argument: str, value: Any) -> None:
        self._argument, self.given = argument, value is not None
        many = isinstance(value, Iterable) and not isinstance(value, str)
        self.patterns = list(value) if many else [value] * self.given
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise InvalidTypeError(
                f"{argument} must be a pattern of module paths or a list of them, not {value!r}"
            )

    def cover(self, keys: Iterable[str]) -> bool:
        """Whether any pattern covers any of these paths or keys."""
        return any(_covers(pattern, key) for key in keys for pattern in self.patterns)

    def check_used(self, keys: list[str], what: str, tables: list[str]) -> None:
        """Refuse a pattern that covers none of `keys`, since it is likely mistyped."""
        for pattern in self.patterns:
            if not any(_covers(pattern, key) for key in keys):
                raise UnknownNameError(
                    f"{self._argument} has {pattern!r}, which matches no {what}; "
                    f"the tables are {tables}"
                )


def _covers(pattern: str, key: str) -> bool:
    return fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")


def by_table(argument: str, value: Any, tables: Mapping[str, list[Member]]) -> dict[str, Any]:
    """Read a setting that is given once for all tables, or for some by any of their names."""
    if not isinstance(value, Mapping):
        return {} if value is None else dict.fromkeys(tables, value)
    names = {
        alias: name
        for name, members in tables.items()
        for member in members
        for alias in (*member.paths, *member.names)
    }
    settings: dict[str, Any] = {}
    for alias, setting in value.items():
        if alias not in names:
            raise UnknownNameError(f"{argument} names {alias!r}, but the tables are {list(tables)}")
        if settings.setdefault(names[alias], setting) != setting:
            raise InvalidValueError(
                f"{argument} gives the shared table {names[alias]!r} two values"
            )
    return settings

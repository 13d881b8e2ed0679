"""Choose which of a model's tables to tier, and refuse what cannot be. Changes nothing."""

import logging
import sys
from collections.abc import Hashable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from tierstore._base.errors import (
    InvalidTypeError,
    InvalidValueError,
    UnknownNameError,
    UnsupportedError,
)
from tierstore._base.sizes import MIB
from tierstore.torch._members import (
    UNKNOWN,
    Collection,
    Member,
    address,
    describe,
    is_one_table,
    join,
    own_tensors,
    refusal,
)
from tierstore.torch._weight import tiered_weights

logger = logging.getLogger("tierstore")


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
        alone = is_one_table([t for t in own_tensors(module).values() if t.dim() == 2])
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
            address(own_tensors(module)[name]): key
            for key, (module, name) in self.others.items()
            if (module, name) not in self._members
        }
        left, small = [], []
        for name, group in found.items():
            weight = own_tensors(group[0].module).get(group[0].attribute)
            if not self._is_chosen(_keys(group)):
                continue
            if weight is not None and (tied := dense.get(address(weight))):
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

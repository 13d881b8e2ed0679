"""The arguments of `tier` that pick tables: ``include``, ``exclude`` and settings by table."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from tierstore._base.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from tierstore.torch._members import Member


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

"""Placement policies, and how one is found by name: built in, installed, in a module or a file.

Each file here is a built-in one: ``_cxl_aware.py`` holds ``CxlAware``, or ``cxl-aware``. The
imports of those classes are only for programs and type checkers that use them directly.
"""

import contextlib
import hashlib
import importlib.metadata
import inspect
import os
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tierstore._base.errors import (
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    PolicyError,
    TierStoreError,
    UnknownNameError,
)
from tierstore._engine.protocol import Epoch, Layout, Moves, Policy
from tierstore.policies._cxl_aware import CxlAware
from tierstore.policies._frequency import Frequency
from tierstore.policies._interleave import Interleave
from tierstore.policies._learned import Learned
from tierstore.policies._lru import Lru
from tierstore.policies._oracle import Oracle
from tierstore.policies._static import Static

__all__ = [
    "CxlAware",
    "Epoch",
    "Frequency",
    "Interleave",
    "Layout",
    "Learned",
    "Lru",
    "Moves",
    "Oracle",
    "Policy",
    "Static",
    "make_policy",
    "policy_names",
]

_ENTRY_POINT_GROUP = "tierstore.policies"

_BUILT_IN = {
    file.stem[1:].replace("_", "-"): file.stem
    for file in sorted(Path(__file__).parent.glob("_[!_]*.py"))
}


def policy_names() -> tuple[str, ...]:
    """Return the names of the built-in policies, then of the installed ones."""
    installed = importlib.metadata.entry_points(group=_ENTRY_POINT_GROUP).names
    return (*_BUILT_IN, *sorted(installed - set(_BUILT_IN)))


def make_policy(policy: str | Policy | Callable[..., Policy], /, **options: Any) -> Policy:
    """Return a policy, ready for one store.

    Parameters
    ----------
    policy
        A built-in name, a name in the entry-point group ``tierstore.policies``,
        ``"module:Class"``, ``"file.py:Class"``, or a class. A policy object is returned as it is.
        Naming a module or a file runs its code.
    **options
        Passed to the class.
    """
    if _is_policy(policy):
        if options:
            raise InvalidValueError("options go with a policy's name or class, not with an object")
        return policy  # type: ignore[return-value]
    factory = _find(policy) if isinstance(policy, str) else policy
    name = policy if isinstance(policy, str) else getattr(policy, "__name__", policy)
    if not callable(factory):
        raise InvalidTypeError(
            f"policy {name!r} is not a name, a class, or an object with start() and step()"
        )
    _check_options(name, factory, options)
    with _blamed(name, "built"):
        made = factory(**options)
    if not _is_policy(made):
        raise InvalidTypeError(f"policy {name!r} must have the methods start() and step()")
    return made


def _is_policy(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("start", "step"))
    return not isinstance(value, type) and all(map(callable, methods))


def _find(name: str) -> Any:
    if module := _BUILT_IN.get(name):
        class_name = module.title().replace("_", "")
        return pkgutil.resolve_name(f"tierstore.policies.{module}:{class_name}")
    if name.endswith(".py"):
        raise InvalidValueError(f"name the policy's class after its file, as in {name}:Class")
    with _blamed(name, "loaded"):
        return _find_by_location(name) if ":" in name else _find_installed(name)


def _find_installed(name: str) -> Any:
    entries = importlib.metadata.entry_points(group=_ENTRY_POINT_GROUP, name=name)
    targets = {entry.value: entry for entry in entries}
    if not targets:
        raise UnknownNameError(
            f"there is no policy {name!r}: choose from {', '.join(policy_names())}, "
            "or give module:Class or file.py:Class"
        )
    if len(targets) > 1:
        raise InvalidValueError(
            f"several packages register the policy {name!r}: name one of {sorted(targets)}"
        )
    return targets.popitem()[1].load()


def _find_by_location(name: str) -> Any:
    location, _, attribute = name.rpartition(":")
    module = _run_file(location).__name__ if location.endswith(".py") else location
    try:
        return pkgutil.resolve_name(f"{module}:{attribute}")
    except AttributeError as error:
        raise UnknownNameError(f"{location} has no policy class {attribute!r}: {error}") from error


def _run_file(location: str) -> types.ModuleType:
    path = Path(location).expanduser().resolve()
    if not path.is_file():
        raise MissingFileError(f"there is no policy file {location}")
    source = path.read_bytes()
    # Named by its content, so a file runs once, an edited one runs again, and none can take the
    # place of a real module.
    name = "_tierstore_policy_" + hashlib.sha256(os.fsencode(path) + source).hexdigest()[:16]
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)  # dataclasses look it up as it runs
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _check_options(name: object, factory: Callable[..., Any], options: dict[str, Any]) -> None:
    try:
        parameters = inspect.signature(factory).parameters
    except ValueError:  # a compiled class may have no signature, and then checks for itself
        return
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    if unknown := [option for option in options if option not in parameters]:
        known = ", ".join(parameters) or "none"
        raise UnknownNameError(f"policy {name!r} has no option {unknown[0]!r}; it takes {known}")


@contextlib.contextmanager
def _blamed(name: object, verb: str) -> Iterator[None]:
    try:
        yield
    except TierStoreError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise PolicyError(f"policy {name!r} could not be {verb}: {reason}") from error

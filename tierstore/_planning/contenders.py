"""The policies of a replay, as the user named them."""

import contextlib
import dataclasses
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierstore._base.errors import (
    InvalidValueError,
    PolicyError,
    TierStoreError,
    UnknownNameError,
)
from tierstore._planning.scenario import Scenario
from tierstore._planning.settings import as_list, as_mapping
from tierstore.hardware import Profile
from tierstore.policies import Policy, make_policy
from tierstore.traces import Trace

PolicySource = str | Policy | Callable[..., Policy]
PolicySources = PolicySource | Sequence[PolicySource] | Mapping[str, PolicySource]
Options = Mapping[str, Mapping[str, Any]]

_LARGEST_WEIGHT = 255
_WEIGHT_TOLERANCE = 0.03


@dataclass(frozen=True)
class Contender:
    """A policy with its options, and the size of DRAM if that is not the scenario's."""

    name: str
    source: PolicySource
    options: Mapping[str, Any]
    dram_bytes: int | None = None

    def make(self) -> Policy:
        """Return the policy: a new one each time, unless the user gave an object."""
        return make_policy(self.source, **self.options)

    def fitted_to(self, profile: Profile) -> "Contender":
        """Give ``interleave`` the weights that suit the machine, so that it is a fair baseline."""
        if self.source != "interleave" or "weights" in self.options:
            return self
        return dataclasses.replace(self, options={**self.options, "weights": _weights(profile)})

    def resolved_options(self) -> dict[str, Any]:
        """Return the options that were given, and the plain defaults of the others."""
        defaults = {}
        if (policy := self.make()) is not self.source:
            with contextlib.suppress(ValueError):  # a compiled class may have no signature
                for name, parameter in inspect.signature(type(policy)).parameters.items():
                    if isinstance(parameter.default, int | float | str | None):
                        defaults[name] = parameter.default
        return {**defaults, **self.options}

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Name this policy, and the line, in whatever it raises: several may be running."""
        try:
            yield
        except PolicyError as error:
            raise PolicyError(f"policy {self.name!r}: {error}") from error
        except (TierStoreError, MemoryError):
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise PolicyError(
                f"the replay of policy {self.name!r} raised {type(error).__name__}: {error} "
                f"({frame.filename}, line {frame.lineno})"
            ) from error


def name_contenders(policies: PolicySources, options: Options | None) -> list[Contender]:
    """Return a contender for each policy, having built it once to check it."""
    if isinstance(policies, Mapping):
        named = as_list("policies", list(as_mapping("policies", policies).items()))
    else:
        if isinstance(policies, str):
            policies = [name.strip() for name in policies.split(",")]
        named = [(_name_of(source), source) for source in as_list("policies", policies)]
    names = [name for name, _ in named]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InvalidValueError(f"policy {repeated[0]!r} is named more than once")
    options = as_mapping("options", options)
    if strays := [name for name in options if name not in names]:
        raise UnknownNameError(
            f"options are set for {strays[0]!r}, which is not among the policies "
            f"({', '.join(names)})"
        )
    contenders = [
        Contender(name, source, as_mapping(f"the options of {name!r}", options.get(name)))
        for name, source in named
    ]
    made = [contender.make() for contender in contenders]
    if len(set(map(id, made))) < len(made):
        raise InvalidValueError("one policy object is given twice, and can serve only one store")
    return contenders


def shown_settings(
    trace: Trace, scenario: Scenario, contenders: Sequence[Contender]
) -> dict[str, Any]:
    """Return the ``settings`` of a result: all that it takes to get that result again."""
    return {
        "policies": [contender.name for contender in contenders],
        "options": {contender.name: contender.resolved_options() for contender in contenders},
        "trace": trace.description,
        "format": trace.format,
        **scenario.to_dict(),
    }


def _weights(profile: Profile) -> list[int]:
    """Return the smallest whole numbers in about the proportion of the tiers' bandwidths."""
    peaks = np.array([tier.peak_gb_per_s for tier in profile.tiers])
    for largest in range(1, _LARGEST_WEIGHT + 1):
        exact = peaks / peaks.max() * largest
        if np.allclose(np.rint(exact), exact, rtol=_WEIGHT_TOLERANCE, atol=0):
            break
    return [round(weight) for weight in exact.tolist()]


def _name_of(source: object) -> str:
    return source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)

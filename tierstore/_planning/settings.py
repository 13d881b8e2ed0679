"""What `replay`, `analyze` and `plan` are given: a trace, policies and settings."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tierstore._base.checks import check_float, check_int
from tierstore._base.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from tierstore._base.shapes import TableShape, table_shape
from tierstore._store.tier import Tier
from tierstore.hardware import Profile, load_profile
from tierstore.policies import Policy, make_policy
from tierstore.traces import Trace, TraceTable, open_trace

Size = int | str
TraceSource = Trace | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Progress = Callable[[int, int], object]
"""Called with the work done and its total."""

PolicySource = str | Policy | Callable[..., Policy]
PolicySources = PolicySource | Sequence[PolicySource] | Mapping[str, PolicySource]
PolicyOptions = Mapping[str, Mapping[str, Any]]

_MOST_REQUEST_SAMPLES = 1 << 24
_LEAST_LOAD, _GREATEST_LOAD = 1e-6, 1e15
_LARGEST_WEIGHT, _WEIGHT_TOLERANCE = 255, 0.03


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `replay` and `plan`, and their flags. `replay` says what each means.

    What needs the trace is resolved and checked in `Scenario.of`.
    """

    dram: Size | None = None
    tiers: Mapping[str, Size | None] | Sequence[Tier] | None = None
    page_rows: int | None = None
    samples_per_second: float | None = None
    request_samples: int | None = None
    batch: int | None = None
    warmup: float = 0.25
    dim: int = 128
    dtype: str = "fp32"
    hardware: Profile | str | os.PathLike[str] = "epyc9005-leo"
    cores: int | None = None
    cpu_cache: Size | None = None
    migration_budget: Size = "256MiB"
    seed: int = 0

    def __post_init__(self) -> None:
        check_int("seed", self.seed, 0)
        warmup = check_share("warmup", self.warmup, "the trace, like 0.25 or 25%")
        if not 0 <= warmup < 1:
            raise InvalidValueError(f"warmup must be at least 0 and below 1, not {self.warmup}")
        object.__setattr__(self, "warmup", warmup)
        if self.batch is not None:
            check_int("batch", self.batch, 1)
        if self.request_samples is not None:
            check_int("request_samples", self.request_samples, 1, _MOST_REQUEST_SAMPLES)
        check_positive("samples_per_second", self.samples_per_second, _LEAST_LOAD, _GREATEST_LOAD)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Return the settings among a function's keywords, none of which may be unknown."""
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in keywords if name not in names]:
            raise InvalidTypeError(
                f"there is no setting {unknown[0]!r}; there are {', '.join(names)}"
            )
        return cls(**keywords)

    def profile(self) -> Profile:
        """Return the profile that `hardware` names, unchanged."""
        return self.hardware if isinstance(self.hardware, Profile) else load_profile(self.hardware)

    def given_tiers(self) -> tuple[dict[str, Size | None], set[str]]:
        """Return the size of each of `tiers`, and which of them were said to be files."""
        tiers = self.tiers
        if isinstance(tiers, Sequence) and all(isinstance(tier, Tier) for tier in tiers):
            in_files = {tier.name for tier in tiers if tier.in_place or tier.path}
            return {tier.name: tier.capacity for tier in tiers}, in_files
        return as_mapping("tiers", tiers), set()

    def shapes(self, tables: Iterable[TraceTable]) -> dict[str, TableShape]:
        """Return the shapes of a trace's tables.

        A table's own `dim` and `dtype` are facts, and win. A recorded page size is only how that
        store was set, so `page_rows` wins over it.
        """
        dim, dtype, page_rows = self.dim, self.dtype, self.page_rows
        table_shape(1, dim, dtype, page_rows)  # a wrong option is refused even if no table uses it
        return {
            t.name: table_shape(t.rows, t.dim or dim, t.dtype or dtype, page_rows or t.page_rows)
            for t in tables
        }


@dataclass(frozen=True)
class Contender:
    """A policy as the user named it, with its options."""

    name: str
    source: PolicySource
    options: Mapping[str, Any]

    def make(self) -> Policy:
        """Return the policy: a new one each time, unless the user gave an object."""
        return make_policy(self.source, **self.options)

    def fitted_to(self, profile: Profile) -> Self:
        """Give ``interleave`` the weights that suit the machine, so that it is a fair baseline.

        They are the smallest whole numbers in about the proportion of the tiers' bandwidths.
        """
        if self.source != "interleave" or "weights" in self.options:
            return self
        peaks = np.array([tier.peak_gb_per_s for tier in profile.tiers])
        for largest in range(1, _LARGEST_WEIGHT + 1):
            exact = peaks / peaks.max() * largest
            if np.allclose(np.rint(exact), exact, rtol=_WEIGHT_TOLERANCE, atol=0):
                break
        weights = [round(weight) for weight in exact.tolist()]
        return dataclasses.replace(self, options={**self.options, "weights": weights})

    def resolved_options(self) -> dict[str, Any]:
        """Return the options that were given, and the plain defaults of the others."""
        defaults = {}
        if (policy := self.make()) is not self.source:
            with contextlib.suppress(ValueError):  # a compiled class may have no signature
                for name, parameter in inspect.signature(type(policy)).parameters.items():
                    if isinstance(parameter.default, int | float | str | None):
                        defaults[name] = parameter.default
        return {**defaults, **self.options}


def name_contenders(policies: PolicySources, options: PolicyOptions | None) -> list[Contender]:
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


def _name_of(source: object) -> str:
    return source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)


def as_trace(source: TraceSource, seed: int) -> Trace:
    """Return `source` as a trace that has something to replay."""
    trace = source if isinstance(source, Trace) else open_trace(source, seed=seed)
    if trace.lookups == 0:
        raise InvalidValueError(f"the trace has no lookups ({trace.description})")
    return trace


def as_list(name: str, value: Any) -> list[Any]:
    """Return one item, or several, as a list that is not empty."""
    several = isinstance(value, Sequence | np.ndarray) and not isinstance(value, str | bytes)
    if several and len(value) == 0:
        raise InvalidValueError(f"{name} must not be empty")
    return list(value) if several else [value]


def as_mapping(name: str, value: object) -> dict[str, Any]:
    """Return a mapping from names, or None, as a dict."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise InvalidTypeError(f"{name} must be a mapping from names, not {value!r}")
    return dict(value)


def check_share(name: str, value: float | str, of_what: str) -> float:
    """Return the number that ``0.25``, ``"0.25"`` or ``"25%"`` stands for."""
    if isinstance(value, str):
        try:
            value = float(value.strip().removesuffix("%")) / (100 if "%" in value else 1)
        except ValueError:
            raise InvalidValueError(f"{name} must be a share of {of_what}, not {value!r}") from None
    return check_float(name, value)


def check_positive(
    name: str, value: float | None, least: float = 1e-12, greatest: float = 1e300
) -> float | None:
    """Return None, or a number above 0."""
    if value is not None and check_float(name, value) <= 0:
        raise InvalidValueError(f"{name} must be above 0, not {value}")
    return None if value is None else check_float(name, value, least, greatest)


def check_progress(progress: Progress | None) -> Progress:
    """Return something to call, even if the caller asks for no progress."""
    if progress is not None and not callable(progress):
        raise InvalidTypeError(f"progress must be a function of (done, total), not {progress!r}")
    return progress or (lambda done, total: None)

"""The settings that `replay` and `plan` share, as the user gives them."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from tierstore._base.checks import check_float, check_int
from tierstore._base.errors import InvalidTypeError, InvalidValueError
from tierstore.hardware import Profile

Size = int | str
Function = TypeVar("Function", bound=Callable[..., Any])

MAX_REQUEST_SAMPLES = 1 << 24
_LEAST_LOAD, _GREATEST_LOAD = 1e-6, 1e15


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`replay` says what each means. What needs the trace is checked in `Scenario.of`."""

    dram: Size | None = None
    tiers: Mapping[str, Size | None] | None = None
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
        if check_float("warmup", self.warmup, 0) >= 1:
            raise InvalidValueError(
                f"warmup must be a share of the trace below 1, not {self.warmup}"
            )
        if self.batch is not None:
            check_int("batch", self.batch, 1)
        if self.request_samples is not None:
            check_int("request_samples", self.request_samples, 1, MAX_REQUEST_SAMPLES)
        if (load := self.samples_per_second) is not None:
            if check_float("samples_per_second", load) <= 0:
                raise InvalidValueError(f"samples_per_second must be above 0, not {load}")
            check_float("samples_per_second", load, _LEAST_LOAD, _GREATEST_LOAD)

    @classmethod
    def given(cls, keywords: Mapping[str, Any]) -> Self:
        """Return the settings among a function's keywords, none of which may be unknown."""
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in keywords if name not in names]:
            raise InvalidTypeError(
                f"there is no setting {unknown[0]!r}; there are {', '.join(names)}"
            )
        return cls(**keywords)


def parameters(annotations: Mapping[str, Any] | None = None) -> list[inspect.Parameter]:
    """Return settings as keywords with their defaults: all, or those named in `annotations`."""
    annotations = annotations or Settings.__annotations__
    return [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=getattr(Settings, name), annotation=kind
        )
        for name, kind in annotations.items()
    ]


def also_takes(
    keywords: Iterable[inspect.Parameter], *, but: str = ""
) -> Callable[[Function], Function]:
    """Show `keywords` in place of a function's ``**``, where ``help`` and Typer look for them."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        added = [p for p in keywords if p.name != but and p.name not in signature.parameters]
        function.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        return function

    return decorate

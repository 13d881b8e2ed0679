"""The keyword options of a store, checked."""

import threading
from dataclasses import dataclass, fields
from typing import Any, Self

from tierstore._base.checks import check_bool, check_choice, check_float, check_int
from tierstore._base.errors import InvalidTypeError, InvalidValueError
from tierstore._base.sizes import parse_size

MAX_THREADS = 4096
THREADINGS = ("auto", "batch", "table")
_LEAST_SAMPLE_RATE = 1e-9
_OF_READING = "threads", "threading", "pin", "out_of_range"


@dataclass(kw_only=True)
class Options:
    """See `Store` for their meaning."""

    interval_seconds: float | None = 1.0
    sample_rate: float | None = None
    migration_budget: int | str = "256MiB"
    threads: int | None = None
    threading: str = "auto"
    pin: bool = False
    out_of_range: str = "raise"
    seed: int = 0
    discard_changes: bool = False

    def __post_init__(self) -> None:
        if (seconds := self.interval_seconds) is not None:
            seconds = check_float("interval_seconds", seconds, high=threading.TIMEOUT_MAX)
            if seconds <= 0:
                raise InvalidValueError(
                    "interval_seconds must be above 0, or None for no background epochs, "
                    f"not {self.interval_seconds}"
                )
        if (rate := self.sample_rate) is not None:
            rate = check_float("sample_rate", rate, 0, 1)
            rate = rate and check_float("sample_rate", rate, _LEAST_SAMPLE_RATE)
        self.interval_seconds, self.sample_rate = seconds, rate
        self.budget_bytes(0)
        if self.threads is not None:
            self.threads = check_int("threads", self.threads, 1, MAX_THREADS)
        check_choice("threading", self.threading, THREADINGS)
        self.pin = check_bool("pin", self.pin)
        check_choice("out_of_range", self.out_of_range, ("raise", "skip"))
        self.seed = check_int("seed", self.seed, 0)
        self.discard_changes = check_bool("discard_changes", self.discard_changes)

    @classmethod
    def checked(cls, **options: Any) -> Self:
        """Return the options that a caller gave by any names."""
        if unknown := options.keys() - {field.name for field in fields(cls)}:
            raise InvalidTypeError(f"a store has no option {min(unknown)!r}")
        return cls(**options)

    @classmethod
    def for_reading(cls, **options: Any) -> Self:
        """Return the options of an attached process."""
        known = {"tiers", "policy", "share", *(field.name for field in fields(cls))}
        if wrong := options.keys() & known.difference(_OF_READING):
            raise InvalidTypeError(f"{min(wrong)} is the owner's to choose, and not attach's")
        return cls.checked(**options)

    def of_reading(self) -> dict[str, Any]:
        """Return the arguments that give another process these options for reading."""
        return {name: getattr(self, name) for name in _OF_READING}

    def budget_bytes(self, total_bytes: int) -> int:
        """Return what one epoch may move in a store of `total_bytes` of rows."""
        return parse_size("migration_budget", self.migration_budget, total_bytes=total_bytes)

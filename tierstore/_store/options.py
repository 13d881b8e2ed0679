"""The keyword options of a store, checked."""

import threading
from dataclasses import dataclass
from typing import Self

from tierstore._base.checks import check_bool, check_choice, check_float, check_int
from tierstore._base.errors import InvalidTypeError, InvalidValueError
from tierstore._base.sizes import parse_size
from tierstore._memory import linux

MAX_THREADS = 4096
THREADINGS = ("auto", "batch", "table")
_LEAST_SAMPLE_RATE = 1e-9
_OF_THE_OWNER = {
    "tiers",
    "policy",
    "interval_seconds",
    "sample_rate",
    "migration_budget",
    "share",
    "discard_changes",
}


@dataclass(frozen=True)
class Options:
    """See `Store` for their meaning."""

    interval_seconds: float | None
    sample_rate: float | None
    budget_bytes: int
    threads: int
    threading: str
    pin: bool
    out_of_range: str
    seed: int
    discard_changes: bool
    chose_threads: bool

    @classmethod
    def checked(
        cls,
        total_bytes: int,
        *,
        interval_seconds: object = 1.0,
        sample_rate: object = None,
        migration_budget: object = "256MiB",
        threads: object = None,
        threading: object = "auto",
        pin: object = False,
        out_of_range: object = "raise",
        seed: object = 0,
        discard_changes: object = False,
        **unknown: object,
    ) -> Self:
        """Return the options of a store of `total_bytes` of rows."""
        if unknown:
            raise InvalidTypeError(f"a store has no option {next(iter(unknown))!r}")
        chose_threads = threads is not None or pin is not False
        if threads is None:
            threads = linux.default_thread_count()
        return cls(
            interval_seconds=_interval(interval_seconds),
            sample_rate=_sample_rate(sample_rate),
            budget_bytes=parse_size("migration_budget", migration_budget, total_bytes=total_bytes),
            threads=check_int("threads", threads, 1, MAX_THREADS),
            threading=check_choice("threading", threading, THREADINGS),
            pin=check_bool("pin", pin),
            out_of_range=check_choice("out_of_range", out_of_range, ("raise", "skip")),
            seed=check_int("seed", seed, 0),
            discard_changes=check_bool("discard_changes", discard_changes),
            chose_threads=chose_threads,
        )

    @classmethod
    def for_reading(cls, **options: object) -> Self:
        """Return the options of an attached process."""
        checked = cls.checked(0, **{name: options[name] for name in options.keys() - _OF_THE_OWNER})
        if wrong := sorted(options.keys() & _OF_THE_OWNER):
            raise InvalidTypeError(f"{wrong[0]} is the owner's to choose, and not attach's")
        return checked

    def of_reading(self) -> dict[str, object]:
        """Return the arguments that give another process these options for reading."""
        threads = {"threads": self.threads, "pin": self.pin} if self.chose_threads else {}
        return threads | {"threading": self.threading, "out_of_range": self.out_of_range}


def _interval(value: object) -> float | None:
    if value is None:
        return None
    seconds = check_float("interval_seconds", value, high=threading.TIMEOUT_MAX)
    if seconds <= 0:
        raise InvalidValueError(
            f"interval_seconds must be above 0, or None for no background epochs, not {value}"
        )
    return seconds


def _sample_rate(value: object) -> float | None:
    if value is None:
        return None
    rate = check_float("sample_rate", value, 0, 1)
    return rate and check_float("sample_rate", rate, _LEAST_SAMPLE_RATE)

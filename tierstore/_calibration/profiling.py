"""Turns measurements of this machine's tiers into a hardware profile."""

import contextlib
import dataclasses
import itertools
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tierstore._base.checks import check_float, check_int
from tierstore._base.errors import CapacityError, InvalidValueError
from tierstore._base.sizes import GIB, format_size, round_up
from tierstore._calibration.curves import STEPS_PER_TIER, MeasuredCurve, measure_curve, tier_memory
from tierstore._calibration.drives import (
    LEAST_FILE_BYTES,
    STEPS_PER_DRIVE,
    MeasuredDrive,
    measure_core,
    measure_drive,
)
from tierstore._memory import linux, topology
from tierstore._memory.backing import Backing
from tierstore._store.tier import Tier, open_backing
from tierstore.hardware import Curve, Flash, Profile

# Random reads of this many times the CPU cache miss it seven times in eight, or more.
_CACHE_MULTIPLE = 8
# Memory at its limit answers at least this much slower than when idle.
_SATURATED_RATIO = 1.5


@dataclass(frozen=True)
class Calibration:
    """A profile, every point that was measured for it, and reasons to doubt it."""

    profile: Profile
    measured: dict[str, MeasuredCurve]
    drives: dict[str, MeasuredDrive]
    warnings: list[str]


def calibrate(
    tiers: Sequence[Tier],
    folders: Mapping[str, str],
    *,
    name: str,
    size_bytes: int | None,
    seconds: float,
    threads: int | None,
    on_progress: Callable[[int, int], None],
) -> Calibration:
    """Measure the tiers of memory, then the drive under each folder. All are checked first."""
    check_float("--seconds", seconds, 0.01, 600)
    cpus = linux.allowed_cpus()
    threads = linux.default_thread_count() if threads is None else threads
    cpus = cpus[: check_int("--threads", threads, 1, len(cpus))]
    cache_bytes = topology.cpu_cache_bytes(cpus) or 0
    file_bytes = max(size_bytes or GIB, LEAST_FILE_BYTES)
    _check_folders(tiers, folders, file_bytes)
    steps = itertools.count(1)

    def on_step() -> None:
        on_progress(next(steps), len(tiers) * STEPS_PER_TIER + len(folders) * STEPS_PER_DRIVE)

    measured, curves, warnings = {}, [], []
    with contextlib.ExitStack() as stack:
        backings = {t: stack.enter_context(contextlib.closing(open_backing(t))) for t in tiers}
        sizes = {t: _choose_size(t, backings[t], size_bytes, cache_bytes) for t in tiers}
        for tier in tiers:
            with tier_memory(backings[tier], sizes[tier]) as words:
                measured[tier.name] = curve = measure_curve(words, cpus, seconds, on_step)
            doubts = _doubts(tier.name, curve, sizes[tier], cache_bytes)
            method = f"Measured by tierstore calibrate on {format_size(sizes[tier])} of {tier!r}."
            points = [
                (round(p.bytes_per_second / 1e9, 4), round(p.latency_ns, 1)) for p in curve.points
            ]
            curves.append(Curve.from_points(tier.name, points, source=" ".join([method, *doubts])))
            warnings += doubts
    drives = {}
    for tier_name, folder in folders.items():
        drives[tier_name] = drive = measure_drive(folder, file_bytes, len(cpus), seconds, on_step)
        figures = dataclasses.asdict(drive)
        method = (
            f"Measured by tierstore calibrate on {format_size(file_bytes)} in {folder}, through "
            f"{figures.pop('engine')}."
        )
        curves.append(Flash(name=tier_name, source=method, **figures))
    if len(curves) == 1:
        warnings.append(
            "Only one tier was measured; a replay needs a curve for each of its tiers. "
            "--tier flash=FOLDER measures a drive."
        )
    call_ns, lookup_ns = measure_core(seconds)
    profile = Profile(
        name=name,
        tiers=curves,
        cores=topology.core_count(cpus),
        lines_in_flight=max(round(measured[tiers[0].name].lines_in_flight, 1), 1),
        cpu_cache_bytes=cache_bytes,
        call_ns=call_ns,
        lookup_ns=lookup_ns,
        source=f"Measured by tierstore calibrate, with {len(cpus)} reading threads.",
    )
    return Calibration(profile, measured, drives, warnings)


def _check_folders(tiers: Sequence[Tier], folders: Mapping[str, str], file_bytes: int) -> None:
    for name, folder in folders.items():
        if any(tier.name == name for tier in tiers):
            raise InvalidValueError(f"two tiers are named {name!r}")
        if (free_bytes := shutil.disk_usage(folder).free) < file_bytes:
            raise CapacityError(
                f"{folder} has {format_size(free_bytes)} free and the measurement writes "
                f"{format_size(file_bytes)}: lower --size"
            )


def _choose_size(tier: Tier, backing: Backing, asked_bytes: int | None, cache_bytes: int) -> int:
    available_bytes = backing.available_bytes()
    if asked_bytes == 0:
        raise InvalidValueError("--size must be more than 0")
    size_bytes = asked_bytes or max(GIB, _CACHE_MULTIPLE * cache_bytes)
    if asked_bytes is None and available_bytes:
        size_bytes = min(size_bytes, available_bytes // 2)
    size_bytes = round_up(size_bytes, backing.alignment_bytes)
    if available_bytes is not None and size_bytes > available_bytes:
        raise CapacityError(
            f"tier {tier.name!r} has {format_size(available_bytes)} available and the measurement "
            f"reads {format_size(size_bytes)}: lower --size"
        )
    return size_bytes


def _doubts(name: str, curve: MeasuredCurve, size_bytes: int, cache_bytes: int) -> list[str]:
    doubts = []
    if curve.points[-1].latency_ns < _SATURATED_RATIO * curve.points[0].latency_ns:
        doubts.append(
            f"The threads did not saturate {name}: its last point is their limit, "
            "and the memory may carry more."
        )
    if size_bytes < _CACHE_MULTIPLE * cache_bytes:
        doubts.append(
            f"The {format_size(size_bytes)} read of {name} is small beside the CPU cache of "
            f"{format_size(cache_bytes)}, so its bandwidth is overstated."
        )
    return doubts

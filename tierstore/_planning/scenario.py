"""Everything about a replay but its policies: tables, tiers, hardware, load and epochs."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tierstore._base.errors import InvalidValueError, UnknownNameError
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import format_size, parse_size, round_up
from tierstore._engine.layouts import build_layout
from tierstore._engine.protocol import Layout
from tierstore._planning.drives import Buffer
from tierstore._planning.inputs import as_mapping, shapes_of
from tierstore._planning.load import Load
from tierstore._planning.settings import Settings, Size
from tierstore.hardware import Curve, Flash, Profile, load_profile
from tierstore.traces import Trace

FLASH_NAMES = "flash", "ssd", "nvme"
DEFAULT_BATCH = 1024
DEFAULT_DRAM = "5%"

METADATA_BYTES_PER_PAGE = 13
"""Page table, placement and heat, which lie in DRAM whichever tier holds the page."""

# A real cache would swallow a sample's whole model, which it could not do to the real one.
_LARGEST_CACHE_SHARE = 0.01
SCALED_CACHE = "The modelled CPU cache is scaled down"


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """Checked and resolved. It holds no trace, and can be sent to another process."""

    shapes: Mapping[str, TableShape]
    profile: Profile
    """It has a curve for each tier of the replay, under that tier's name."""
    capacities_bytes: tuple[int | None, ...]
    budget_bytes: int
    samples: int
    batch: int | None
    """None for the epochs of a recording."""
    warmup_samples: int
    """Always the end of an epoch."""
    load: Load
    seed: int
    settings: Mapping[str, Any]
    """Every setting as it was resolved, for a result to show."""
    warnings: tuple[str, ...]

    @classmethod
    def of(cls, trace: Trace, settings: Settings) -> Self:
        """Resolve `settings` for a trace."""
        warnings = list(trace.warnings)
        shapes = shapes_of(trace, settings.dim, settings.dtype, settings.page_rows)
        total_bytes = sum(shape.total_bytes for shape in shapes.values())
        profile = _with_host(machine_of(settings), settings, total_bytes, warnings)
        profile, sizes = _with_tiers(profile, settings, warnings)
        capacities = {
            name: None
            if size is None
            else parse_size(f"the size of tier {name!r}", size, total_bytes=total_bytes)
            for name, size in sizes.items()
        }
        budget = parse_size("migration_budget", settings.migration_budget, total_bytes=total_bytes)
        batch = int(settings.batch or 0) or (None if trace.epochs else DEFAULT_BATCH)
        warmup_samples = _warmup_samples(trace, batch, settings.warmup, warnings)
        load = Load.of(trace, settings, warmup_samples)
        resolved = {
            "trace": trace.description,
            "format": trace.format,
            "tiers": capacities,
            "page_rows": settings.page_rows and int(settings.page_rows),
            "samples_per_second": load.samples_per_second,
            "request_samples": load.request_samples,
            "request_calls": load.request_calls,
            "batch": batch,
            "warmup": float(settings.warmup),
            "warmup_samples": warmup_samples,
            "dim": int(settings.dim),
            "dtype": settings.dtype,
            "hardware": profile.name,
            "cores": profile.cores,
            "cpu_cache_bytes": profile.cpu_cache_bytes,
            "migration_budget_bytes": budget,
            "seed": int(settings.seed),
            "size_bytes": total_bytes,
            "tables": {name: dataclasses.asdict(shape) for name, shape in shapes.items()},
        }
        return cls(
            shapes=shapes,
            profile=profile,
            capacities_bytes=tuple(capacities.values()),
            budget_bytes=budget,
            samples=trace.samples,
            batch=batch,
            warmup_samples=warmup_samples,
            load=load,
            seed=int(settings.seed),
            settings=resolved,
            warnings=tuple(warnings),
        )

    @property
    def tier_names(self) -> tuple[str, ...]:
        """The tiers, fastest first."""
        return tuple(tier.name for tier in self.profile.tiers)

    @property
    def total_bytes(self) -> int:
        """The size of all rows."""
        return sum(shape.total_bytes for shape in self.shapes.values())

    @property
    def has_flash(self) -> bool:
        """Whether a tier is on a drive."""
        return any(isinstance(tier, Flash) for tier in self.profile.tiers)

    def metadata_bytes(self, dram_bytes: int | None = None) -> int:
        """About what a store keeps in DRAM beside the rows: for its pages, and to read flash."""
        buffer_bytes = 0
        if self.has_flash:
            faster_bytes = int(self.layout(dram_bytes).capacity_bytes[:-1].sum())
            buffer_bytes = Buffer.of(self.shapes, faster_bytes).dram_bytes
        return METADATA_BYTES_PER_PAGE * self._page_count + buffer_bytes

    @property
    def replay_bytes(self) -> int:
        """About what a dry replay keeps for each policy."""
        return (METADATA_BYTES_PER_PAGE + 8 * self.has_flash) * self._page_count

    @property
    def _page_count(self) -> int:
        return sum(shape.pages for shape in self.shapes.values())

    def layout(self, dram_bytes: int | None = None) -> Layout:
        """Return the layout, with another size for the first tier if one is given."""
        first, *others = self.capacities_bytes
        capacities = [first if dram_bytes is None else dram_bytes, *others]
        return build_layout(self.shapes, capacities, seed=self.seed)


def machine_of(settings: Settings) -> Profile:
    """Return the profile that `settings` name, unchanged."""
    hardware = settings.hardware
    return hardware if isinstance(hardware, Profile) else load_profile(hardware)


def drive_of(profile: Profile) -> Curve:
    """Return the profile's first flash tier, or else the preset's."""
    drives = (tier for tier in profile.tiers if isinstance(tier, Flash))
    return next(drives, None) or load_profile("nvme").tiers[-1]


def _with_host(
    profile: Profile, settings: Settings, total_bytes: int, warnings: list[str]
) -> Profile:
    cores, cpu_cache = settings.cores, settings.cpu_cache
    cache_bytes = min(profile.cpu_cache_bytes, int(_LARGEST_CACHE_SHARE * total_bytes))
    if cpu_cache is not None:
        cache_bytes = parse_size("cpu_cache", cpu_cache, total_bytes=total_bytes)
    elif cache_bytes < profile.cpu_cache_bytes:
        warnings.append(
            f"{SCALED_CACHE} from {format_size(profile.cpu_cache_bytes)} "
            f"to {format_size(cache_bytes)}, {_LARGEST_CACHE_SHARE:.0%} of this small model "
            "(set it with --cpu-cache)."
        )
    return dataclasses.replace(
        profile, cores=profile.cores if cores is None else cores, cpu_cache_bytes=cache_bytes
    )


def _with_tiers(
    profile: Profile, settings: Settings, warnings: list[str]
) -> tuple[Profile, dict[str, Size | None]]:
    """Match the tiers that were given to the profile's: by name, or failing that by position."""
    dram, given = settings.dram, as_mapping("tiers", settings.tiers)
    known = [tier.name for tier in profile.tiers]
    drives = {tier.name for tier in profile.tiers if isinstance(tier, Flash)}
    if "dram" in given and "dram" not in known and len(given) == 1:
        given = {known[0]: given["dram"]}
    if dram is not None:
        if known[0] in given or "dram" in given:
            raise InvalidValueError("the size of DRAM is given twice, as dram and as a tier")
        given = {known[0]: dram, **given}
    if flash := [name for name in given if name in drives or name.lower() in FLASH_NAMES]:
        # The tiers given are then all there are: one left out would hold what flash is to hold.
        if (first := next(iter(given))) in flash or first in known[1:]:
            name = "dram" if "dram" in given else known[0]
            given = {name: DEFAULT_DRAM, **given}
    elif given.keys() <= set(known):
        sizes = {known[0]: DEFAULT_DRAM, **dict.fromkeys(known[1:]), **given}
        if len(known) == 1 and not given:
            raise InvalidValueError(
                f"the hardware profile {profile.name!r} has one tier, so nothing can be tiered: "
                "use a profile with a slower tier too"
            )
        return profile, sizes
    if len(given) == 1:
        raise UnknownNameError(
            f"the hardware profile {profile.name!r} has no tier {next(iter(given))!r}; "
            f"it has {', '.join(known)}, and a tier named flash, ssd or nvme is a drive"
        )
    curves, memories = [], [tier for tier in profile.tiers if tier.name not in drives]
    for index, name in enumerate(given):
        if not name.strip():
            raise InvalidValueError("a tier's name must not be empty")
        if name in known:
            curve = profile.tiers[known.index(name)]
        elif name in flash:
            curve = drive_of(profile)
        else:
            curve = memories[min(index, len(memories) - 1)]
            warnings.append(
                f"The hardware profile has no tier {name!r}, so it is modelled with the curve of "
                f"{curve.name!r}."
            )
        curves.append(dataclasses.replace(curve, name=name))
    return dataclasses.replace(profile, tiers=curves), given


def _warmup_samples(trace: Trace, batch: int | None, warmup: float, warnings: list[str]) -> int:
    """Round the warm-up up to whole epochs, but leave at least one to count."""
    wanted = math.ceil(round(warmup * trace.samples, 6))  # 0.07 * 100 is just above 7
    if batch is None:
        starts = sorted({0, *trace.epochs} - {trace.samples})
        samples = next((start for start in starts if start >= wanted), starts[-1])
    else:
        samples = min(round_up(wanted, batch), (trace.samples - 1) // batch * batch)
    if samples == 0 < wanted:
        warnings.append(
            f"The trace's {trace.samples:,} samples make one epoch, so there is no warm-up and no "
            "policy can learn (lower --batch)."
        )
    return samples

"""Everything about a replay but its policies: tables, tiers, hardware, load and epochs."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tierstore._base.errors import InvalidValueError, UnknownNameError
from tierstore._base.shapes import TableShape
from tierstore._base.sizes import MIB, format_size, parse_size
from tierstore._engine.protocol import Layout, build_layout
from tierstore._engine.tracking import TRACKED_BYTES, tracked_pages
from tierstore._flash.layout import FileLayout
from tierstore._memory.geometry import Geometry
from tierstore._planning.queueing import Load
from tierstore._planning.settings import Contender, Settings, Size
from tierstore.hardware import Curve, Flash, Profile, load_profile
from tierstore.traces import Trace, TraceTable

FLASH_NAMES = "flash", "ssd", "nvme"
DEFAULT_BATCH = 1024
DEFAULT_DRAM = "5%"

METADATA_BYTES_PER_PAGE = 13
"""Page table, placement and heat, which lie in DRAM whichever tier holds the page."""

_FRAME_BYTES = 4  # which page a frame holds
# Over a file: sampled ids, staged rows and an epoch's arrays. Measured by benches.plan_check.
_WORKING_BYTES = 18 * MIB

# A real cache would swallow a sample's whole model, which it could not do to the real one.
_LARGEST_CACHE_SHARE = 0.01
SCALED_CACHE = "The modelled CPU cache is scaled down"
# Likewise a flash tier's buffer.
_LEAST_BUFFERED_MODEL_BYTES = 64 * MIB


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """What `settings` come to on one trace. It can be sent to another process."""

    settings: Settings
    tables: tuple[TraceTable, ...]
    total_bytes: int
    """The size of all rows."""
    profile: Profile
    """It has a curve for each tier of the replay, under that tier's name."""
    capacities_bytes: tuple[int | None, ...]
    budget_bytes: int
    samples: int
    batch: int | None
    """None for the epochs of a recording."""
    warmup_samples: int
    """Always the end of an epoch."""
    counted_epochs: int
    load: Load
    warnings: tuple[str, ...]

    @classmethod
    def of(cls, trace: Trace, settings: Settings) -> Self:
        """Resolve `settings` for a trace."""
        warnings = list(trace.warnings)
        total_bytes = sum(shape.total_bytes for shape in settings.shapes(trace.tables).values())
        profile, sizes = _with_tiers(host_of(settings, total_bytes, warnings), settings, warnings)
        if early := [tier.name for tier in profile.tiers[:-1] if isinstance(tier, Flash)]:
            raise InvalidValueError(
                f"tier {early[0]!r} is on a drive, so it must be the last: choose with --tier"
            )
        in_bytes = functools.partial(parse_size, total_bytes=total_bytes)
        batch = settings.batch or (None if trace.epochs else DEFAULT_BATCH)
        if batch is None:
            starts: Sequence[int] = sorted({0, *trace.epochs} - {trace.samples})
        else:
            starts = range(0, trace.samples, batch)
        # The warm-up is rounded up to whole epochs, but leaves at least one to count.
        asked = math.ceil(round(settings.warmup * trace.samples, 6))  # 0.07 * 100 is just above 7
        warmup_epochs = min(bisect.bisect_left(starts, asked), len(starts) - 1)
        if warmup_epochs == 0 < asked:
            warnings.append(
                f"The trace's {trace.samples:,} samples make one epoch, so there is no warm-up and "
                "no policy can learn (lower --batch)."
            )
        return cls(
            settings=settings,
            tables=trace.tables,
            total_bytes=total_bytes,
            profile=profile,
            capacities_bytes=tuple(
                None if size is None else in_bytes(f"the size of tier {name!r}", size)
                for name, size in sizes.items()
            ),
            budget_bytes=in_bytes("migration_budget", settings.migration_budget),
            samples=trace.samples,
            batch=batch,
            warmup_samples=starts[warmup_epochs],
            counted_epochs=len(starts) - warmup_epochs,
            load=Load.of(trace, settings, starts[warmup_epochs]),
            warnings=tuple(warnings),
        )

    def shown_settings(self, trace: Trace, contenders: Sequence[Contender]) -> dict[str, Any]:
        """Return the ``settings`` of a result: all that it takes to get that result again."""
        sizes = "dram", "cpu_cache", "migration_budget"  # shown in bytes, under other keys
        return {
            "policies": [contender.name for contender in contenders],
            "options": {c.name: c.fitted_to(self.profile).resolved_options() for c in contenders},
            "trace": trace.description,
            "format": trace.format,
            **{name: value for name, value in vars(self.settings).items() if name not in sizes},
            "tiers": dict(zip(self.tier_names, self.capacities_bytes, strict=True)),
            "samples_per_second": self.load.samples_per_second,
            "request_samples": self.load.request_samples,
            "request_calls": self.load.request_calls,
            "batch": self.batch,
            "warmup_samples": self.warmup_samples,
            "hardware": self.profile.name,
            "cores": self.profile.cores,
            "cpu_cache_bytes": self.profile.cpu_cache_bytes,
            "migration_budget_bytes": self.budget_bytes,
            "size_bytes": self.total_bytes,
            "tables": {
                name: {key: getattr(shape, key) for key in ("rows", "dim", "dtype", "page_rows")}
                for name, shape in self.shapes.items()
            },
        }

    @functools.cached_property
    def shapes(self) -> Mapping[str, TableShape]:
        """The tables. Their default pages depend on the tiers."""
        shapes = self.settings.shapes(self.tables)
        return {name: shapes[name].over_file() for name in shapes} if self.has_flash else shapes

    @functools.cached_property
    def layout(self) -> Layout:
        """What a policy is started with. It raises if the tiers cannot hold the tables."""
        return self._layout_with(self.capacities_bytes[-1])

    @property
    def tier_names(self) -> tuple[str, ...]:
        """The tiers, fastest first."""
        return tuple(tier.name for tier in self.profile.tiers)

    @property
    def paged_bytes(self) -> int:
        """The size of all pages, of which each table's last may be partly empty."""
        return sum(shape.pages * shape.page_bytes for shape in self.shapes.values())

    @property
    def page_count(self) -> int:
        """The pages of all tables."""
        return sum(shape.pages for shape in self.shapes.values())

    @property
    def least_page_bytes(self) -> int:
        """The size of the smallest page."""
        return min(shape.page_bytes for shape in self.shapes.values() if shape.rows)

    @property
    def has_flash(self) -> bool:
        """Whether the last tier is on a drive, as no other may be."""
        return isinstance(self.profile.tiers[-1], Flash)

    @property
    def tracked_pages(self) -> int:
        """How many pages a policy is shown: over a file, about three times those in memory."""
        if not self.has_flash:
            return self.page_count
        # The file's capacity is left out: a plan also prices settings that it could not hold.
        return int(tracked_pages(self._layout_with(None)).sum())

    @property
    def buffer_bytes(self) -> int:
        """A flash tier's room for the pages that it read last. A small model has none."""
        if self.total_bytes < _LEAST_BUFFERED_MODEL_BYTES:
            return 0
        return FileLayout(shapes=self.shapes).log_bytes

    @property
    def metadata_bytes(self) -> int:
        """About what a store keeps in DRAM beside the rows of its first tier."""
        if not self.has_flash:
            return METADATA_BYTES_PER_PAGE * self.page_count
        capacities = self._layout_with(None).capacity_bytes[:-1].tolist()
        geometry = Geometry(list(self.shapes.values()), len(capacities), is_over_file=True)
        arena_bytes = geometry.arena_slabs(capacities[0]) * geometry.slab_bytes
        return (
            TRACKED_BYTES * self.tracked_pages
            + _FRAME_BYTES * (self.page_count * sum(capacities) // self.paged_bytes)
            + max(arena_bytes - capacities[0], 0)
            + FileLayout(shapes=self.shapes).region_bytes
            + _WORKING_BYTES
        )

    @property
    def replay_bytes(self) -> int:
        """About what a dry replay keeps for each policy."""
        return (TRACKED_BYTES if self.has_flash else METADATA_BYTES_PER_PAGE) * self.tracked_pages

    def at(self, page_rows: int | None, dram_bytes: int | None) -> Self:
        """Return the scenario with another page size, and another size of the first tier."""
        settings = dataclasses.replace(self.settings, page_rows=page_rows)
        capacities = dram_bytes, *self.capacities_bytes[1:]
        return dataclasses.replace(self, settings=settings, capacities_bytes=capacities)

    def with_slower(self, *slower: Curve) -> Self:
        """Return the scenario with these tiers after its first, each as large as is needed."""
        profile = dataclasses.replace(self.profile, tiers=[self.profile.tiers[0], *slower])
        capacities = (None,) * len(profile.tiers)
        return dataclasses.replace(self, profile=profile, capacities_bytes=capacities)

    def _layout_with(self, last_capacity_bytes: int | None) -> Layout:
        capacities = *self.capacities_bytes[:-1], last_capacity_bytes
        return build_layout(self.shapes, capacities, seed=self.settings.seed)


def drive_of(profile: Profile) -> Curve:
    """Return the profile's first flash tier, or else the preset's."""
    drives = (tier for tier in profile.tiers if isinstance(tier, Flash))
    return next(drives, None) or load_profile("nvme").tiers[-1]


def host_of(settings: Settings, total_bytes: int, warnings: list[str]) -> Profile:
    """Return the profile with the cores and the CPU cache that a model of this size is given."""
    profile, cores, cpu_cache = settings.profile(), settings.cores, settings.cpu_cache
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
    dram, (given, in_files) = settings.dram, settings.given_tiers()
    known = [tier.name for tier in profile.tiers]
    drives = {tier.name for tier in profile.tiers if isinstance(tier, Flash)}
    if "dram" in given and "dram" not in known and len(given) == 1:
        given = {known[0]: given["dram"]}
    if dram is not None:
        first = "dram" if "dram" in given else known[0]
        if given.pop(first, None) is not None:
            raise InvalidValueError("the size of DRAM is given twice, as dram and as a tier")
        given = {first: dram, **given}
    if flash := [
        name for name in given if name in drives | in_files or name.lower() in FLASH_NAMES
    ]:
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
        if name in flash and name not in drives:
            curve = drive_of(profile)
        elif name in known:
            curve = profile.tiers[known.index(name)]
        else:
            curve = memories[min(index, len(memories) - 1)]
            warnings.append(
                f"The hardware profile has no tier {name!r}, so it is modelled with the curve of "
                f"{curve.name!r}."
            )
        curves.append(dataclasses.replace(curve, name=name))
    return dataclasses.replace(profile, tiers=curves), given

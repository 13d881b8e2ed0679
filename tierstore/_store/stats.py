"""What ``Store.stats`` reports."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore._memory.slots import OWNER_SLOT
from tierstore._store.segment.segment import Segment


@dataclass(frozen=True)
class Usage:
    """One table in one tier. `lookups` is the table's count, split as its sampled ids were."""

    lookups: int
    resident_bytes: int
    pages_moved_in: int
    pages_moved_out: int


@dataclass(frozen=True)
class TableStats:
    """One table. `lookups` counts rows read: not padding, and not `skipped_ids`.

    Those are ids out of range, and unknown keys that were skipped.
    """

    lookups: int
    skipped_ids: int
    rows_updated: int
    tiers: dict[str, Usage]
    keys: int | None = None
    """How many a keyed table has now."""


@dataclass(frozen=True)
class TierStats:
    """One tier. `latency_ns` is the last epoch's probe or mean disk read, if there is one."""

    emulated: bool
    in_place: bool
    capacity_bytes: int
    resident_bytes: int
    spare_bytes: int
    """Committed beyond the resident pages: spare slabs, and free frames in the others."""
    lookups: int
    bytes_moved_in: int
    bytes_moved_out: int
    latency_ns: float | None
    huge_page_share: float | None = None
    """Of the tier's memory that this process has touched; None if there is none, or on a device."""
    direct: bool = False
    io_engine: str | None = None
    """``"io_uring"``, ``"aio"`` or ``"pread"``. This and the rest are None except on flash."""
    reads: int | None = None
    """Requests to the disk, for lookups, prefetches, promotions, updates and saves."""
    bytes_read: int | None = None
    bytes_written: int | None = None
    wait_ns: int | None = None
    """The time that all threads have spent on those requests."""
    reads_avoided: int | None = None
    """Pages that were taken from those read lately."""
    io_errors: int | None = None


@dataclass(frozen=True)
class Stats:
    """A store's counters since it was built, and where its bytes are now."""

    lookups: int
    skipped_ids: int
    epochs: int
    policy_errors: int
    pages_moved: int
    bytes_moved: int
    resident_bytes: int
    metadata_bytes: int
    """Page tables, placement, frame owners, key indexes, buffers, and the policy's state."""
    overhead_bytes: int
    """`metadata_bytes` and every tier's ``spare_bytes``."""
    tiers: dict[str, TierStats]
    tables: dict[str, TableStats]
    owner_pid: int | None = None
    """The process that moves pages and takes changes, or None if a shared store has no owner."""
    processes: int = 1
    """Those that use the store now. A process counts once for each time that it has attached."""
    generation: int = 0
    """How many atomic reloads this owner has made."""
    version: str | None = None
    """What `tierstore.torch.save` returned, if the store holds a whole model."""
    partly_reloaded: bool = False
    """Whether a streamed reload is running or was cut short, so that rows are of two models."""
    outdated_processes: int = 0
    """Those that still hold a model that a reload has replaced, and so its memory."""

    def to_dict(self) -> dict[str, Any]:
        """Return the stats as plain values, ready for JSON."""
        return dataclasses.asdict(self)


def collect_stats(segment: Segment) -> Stats:
    """Read the counters of all processes. This waits for neither a lookup nor a change."""
    counters, shapes, slots = segment.counters, list(segment.shapes.values()), segment.readers
    resident_pages = counters["resident_pages"].copy()
    row_bytes = resident_pages * np.array([shape.page_bytes for shape in shapes])[:, None]
    for table, shape in enumerate(shapes):
        if unused_bytes := shape.pages * shape.page_bytes - shape.total_bytes:
            tier = segment.page_tables.tiers_of(table, np.array([shape.pages - 1]))[0]
            row_bytes[table, tier] = max(row_bytes[table, tier] - unused_bytes, 0)
    sampled = counters["sampled_lookups"].copy()
    for part in segment.sampler.peek():
        np.add.at(
            sampled, segment.page_tables.locate(part.pages), part.counts / (part.sample_rate or 1)
        )
    totals, skipped = segment.totals()
    key_counts = [segment.keys.count(name) for name in segment.shapes]
    weights = np.where(sampled.any(axis=1, keepdims=True), sampled, resident_pages)
    segment.check_open()
    lookups = _report(segment, split_lookups(totals, weights))
    moved_in, moved_out = counters["pages_moved_in"], counters["pages_moved_out"]
    spare = np.maximum(counters["committed_bytes"] - row_bytes.sum(axis=0), 0)
    usages = np.stack([lookups, row_bytes, moved_in, moved_out], axis=2).tolist()
    metadata_bytes = segment.metadata_bytes()
    tiers, huge_page_shares = segment.manifest.tiers, segment.huge_page_shares()
    return Stats(
        lookups=int(totals.sum()),
        skipped_ids=int(skipped.sum()),
        epochs=int(counters["epochs"]),
        policy_errors=int(counters["policy_errors"] + counters["policy_hangs"]),
        pages_moved=int(moved_in.sum()),
        bytes_moved=int(counters["bytes_moved_in"].sum()),
        resident_bytes=int(row_bytes.sum()),
        metadata_bytes=metadata_bytes,
        overhead_bytes=metadata_bytes + int(spare.sum()),
        tiers={
            tier.name: TierStats(
                emulated=segment.manifest.emulated[index],
                in_place=tier.in_place,
                capacity_bytes=int(counters["capacity_bytes"][index]),
                resident_bytes=int(row_bytes[:, index].sum()),
                spare_bytes=int(spare[index]),
                lookups=int(lookups[:, index].sum()),
                bytes_moved_in=int(counters["bytes_moved_in"][index]),
                bytes_moved_out=int(counters["bytes_moved_out"][index]),
                latency_ns=float(counters["latency_ns"][index]) or None,
                huge_page_share=huge_page_shares[index],
                **(segment.disk_stats() if index == len(tiers) - 1 else {}),
            )
            for index, tier in enumerate(tiers)
        },
        tables={
            name: TableStats(
                lookups=int(totals[table]),
                skipped_ids=int(skipped[table]),
                keys=key_counts[table],
                rows_updated=int(counters["rows_updated"][table]),
                tiers={tier.name: Usage(*usages[table][index]) for index, tier in enumerate(tiers)},
            )
            for table, name in enumerate(segment.shapes)
        },
        owner_pid=segment.manifest.owner_pid if slots.is_held(OWNER_SLOT) else None,
        processes=sum(map(slots.is_held, slots.used())),
        generation=segment.manifest.generation,
        version=segment.manifest.version,
        partly_reloaded=bool(counters["partly_reloaded"]),
        outdated_processes=int(counters["outdated_processes"]),
    )


def _report(segment: Segment, estimate: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return lookups by table and tier, none of them below what any process was told before.

    A better estimate may give a tier less than the last did, which Prometheus would take for a
    reset. So only the new lookups are handed out, to the tiers that are behind the estimate.
    """
    reported = segment.counters["reported_lookups"]
    with segment.counters.lock, segment.readers.turn() as has_turn:
        if has_turn:
            new = np.maximum(estimate.sum(axis=1) - reported.sum(axis=1), 0)
            reported += split_lookups(new, np.maximum(estimate - reported, 0))
        return reported.copy()  # type: ignore[no-any-return]


def split_lookups(lookups: NDArray[np.int64], weights: NDArray[Any]) -> NDArray[np.int64]:
    """Split each table's lookups between the tiers in proportion to its `weights`."""
    running = weights.cumsum(axis=1)
    # Rounding the running sum makes the parts add up to the whole.
    shares = running / np.maximum(running[:, -1:], 1)
    return np.diff(np.rint(shares * lookups[:, None]), axis=1, prepend=0).astype(np.int64)

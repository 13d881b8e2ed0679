"""`generate`: seeded synthetic workloads, each of which says that it is generated."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tierstore._base.checks import check_choice, check_float, check_int
from tierstore._base.errors import InvalidValueError
from tierstore.traces._blocks import Block, block_samples
from tierstore.traces._ids import Numbering
from tierstore.traces._popularity import Popularity, Reuse, fit_tables, misfit
from tierstore.traces._tables import MAX_ROWS, Declaration
from tierstore.traces._trace import Trace

MAX_TABLES = 4096
MAX_BAG_SIZE = 1 << 16
MAX_LOOKUPS = 1 << 40
_MAX_MISFIT = 0.03
_GREATEST = {"skew": 10, "drift": 1e6, "bursts": 1, "together": 1}


@dataclass(frozen=True)
class _Workload:
    samples: int
    rows: tuple[int, ...]
    bag_sizes: tuple[int, ...]
    names: tuple[str, ...] = ()
    dim: int | None = None
    vary_bags: bool = False
    cap_rows: bool = False
    skew: float = 1.05
    drift: float = 0.0
    bursts: float = 0.0
    together: float = 0.0


# The tables of MLPerf's DLRM-v2 (MLCommons). Only the shape is MLPerf's: the ids are drawn here.
_MLPERF_ROWS = (
    *(40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956),
    *(405_282, 10, 2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000),
    *(590_152, 12_973, 108, 36),
)
_MLPERF_BAGS = 3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1

WORKLOADS = {
    "drift": _Workload(
        samples=131_072,
        rows=(100_000, 60_000, 30_000, 8_000, 2_000),
        bag_sizes=(1, 20, 8, 4, 2),
        names=("user", "item", "query", "seller", "category"),
        vary_bags=True,
        drift=0.5,
        bursts=0.02,
        together=0.2,
    ),
    "zipf": _Workload(samples=65_536, rows=(1_000_000,) * 4, bag_sizes=(20,) * 4),
    "mlperf": _Workload(
        samples=65_536,
        rows=_MLPERF_ROWS,
        bag_sizes=_MLPERF_BAGS,
        names=tuple(f"cat_{index}" for index in range(len(_MLPERF_ROWS))),
        dim=128,
        cap_rows=True,
    ),
    # Meta's batch has 65,536 samples, and about 16 ids to a bag.
    "meta": _Workload(samples=65_536, rows=(0,) * 8, bag_sizes=(2, 4, 6, 10, 14, 20, 30, 40)),
}


def generate(
    workload: str = "drift",
    *,
    samples: int | None = None,
    seed: int = 0,
    table_count: int | None = None,
    rows: int | None = None,
    bag_size: int | None = None,
    skew: float | None = None,
    drift: float | None = None,
    bursts: float | None = None,
    together: float | None = None,
) -> Trace:
    """Return a synthetic trace. The same arguments always give the same trace.

    Parameters
    ----------
    workload : {"drift", "zipf", "mlperf", "meta"}
        ``drift`` has five tables of mixed sizes whose popularity moves. ``zipf`` has four equal
        tables and steady popularity. ``mlperf`` has the 26 tables and bag sizes of MLPerf's
        DLRM-v2. ``meta`` has the reuse histogram that Meta published, which leaves no room for
        `rows`, `skew`, `drift`, `bursts` or `together`.
    samples, table_count : int, optional
    seed : int
    rows : int, optional
        The rows of the largest table. The others shrink or grow with it, except in ``mlperf``,
        where this caps each table.
    bag_size : int, optional
        The ids in a bag, for every table; in ``drift``, their mean.
    skew : float, optional
        The row of rank ``r`` is read in proportion to about ``r ** -skew``; 0 is uniform.
    drift : float, optional
        The share of the popular rows that are replaced between the first sample and the last.
        At 2, all are replaced twice.
    bursts : float, optional
        The share of lookups that go to 32 rows of each table, chosen anew every 4,096 samples.
    together : float, optional
        The chance that an id is followed in its bag by the next of its group of four rows.
    """
    preset = WORKLOADS[check_choice("workload", workload, WORKLOADS)]
    seed = check_int("seed", seed, 0)
    given = {"skew": skew, "drift": drift, "bursts": bursts, "together": together}
    shape = {n: check_float(n, v, 0, _GREATEST[n]) for n, v in given.items() if v is not None}
    if workload == "meta" and (fixed := [*shape, *(["rows"] if rows is not None else [])]):
        raise InvalidValueError(f"the meta workload follows a histogram, so it takes no {fixed[0]}")
    spec = _resize(preset, table_count, rows, bag_size)
    samples = preset.samples if samples is None else samples
    samples = check_int("samples", samples, 1, MAX_LOOKUPS // sum(spec.bag_sizes))
    spec = dataclasses.replace(spec, samples=samples, **shape)  # type: ignore[arg-type]

    hashes = (hashlib.sha256(f"{seed} {index}".encode()) for index in range(len(spec.rows)))
    keys = [int.from_bytes(hashed.digest()[:7]) for hashed in hashes]
    tables: Sequence[Popularity | Reuse]
    warnings: tuple[str, ...] = ()
    if workload == "meta":
        tables = fitted = fit_tables(keys, spec.bag_sizes, spec.samples)
        if (gap := misfit(fitted)) > _MAX_MISFIT:
            warnings = (
                f"This trace is too short for Meta's most-read rows: its reuse histogram is off "
                f"by up to {gap:.2f}. Ask for more samples.",
            )
    else:
        traffic = spec.skew, spec.drift / spec.samples, spec.bursts, spec.together
        tables = [
            Popularity(key, size, bag, spec.vary_bags, *traffic)
            for key, size, bag in zip(keys, spec.rows, spec.bag_sizes, strict=True)
        ]
    description = f"generated {workload} workload, seed {seed}"
    return _to_trace(spec, tables, description=description, warnings=warnings)


def _resize(
    preset: _Workload, table_count: int | None, rows: int | None, bag_size: int | None
) -> _Workload:
    count = len(preset.rows)
    if table_count is not None:
        count = check_int("table_count", table_count, 1, MAX_TABLES)
    sizes, bag_sizes = (
        tuple(itertools.islice(itertools.cycle(values), count))
        for values in (preset.rows, preset.bag_sizes)
    )
    if rows is not None:
        most, largest = check_int("rows", rows, 1, MAX_ROWS), max(sizes)
        sizes = tuple(
            min(n, most) if preset.cap_rows else max(1, n * most // largest) for n in sizes
        )
    if bag_size is not None:
        bag_sizes = (check_int("bag_size", bag_size, 1, MAX_BAG_SIZE),) * count
    names = (*preset.names, *(f"table_{index}" for index in range(len(preset.names), count)))
    return dataclasses.replace(preset, rows=sizes, bag_sizes=bag_sizes, names=names[:count])


def _to_trace(spec: _Workload, tables: Sequence[Popularity | Reuse], **fields: Any) -> Trace:
    step = block_samples(1, sum(spec.bag_sizes), len(tables))

    def blocks() -> Iterator[Block]:
        for start in range(0, spec.samples, step):
            yield [table.bags(start, min(start + step, spec.samples)) for table in tables]

    named = zip(spec.names, tables, strict=True)
    numbering = Numbering([Declaration(name, (name,), t.rows, spec.dim) for name, t in named])
    for block in blocks():
        numbering.add(block)
    return numbering.finish(
        feature_names=spec.names, format="generated", generated=True, _blocks=blocks, **fields
    )

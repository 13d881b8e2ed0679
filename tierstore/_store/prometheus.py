"""A store's stats as Prometheus metrics."""

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from tierstore._base.errors import InvalidTypeError, MissingExtraError, StoreClosedError
from tierstore._store.stats import Stats
from tierstore._store.store import Store

if TYPE_CHECKING:
    from prometheus_client.core import Metric

Labels = dict[str, str]


class _Family(NamedTuple):
    name: str
    """Counters end in ``_total``; the others are gauges."""
    scope: str
    field: str
    description: str
    scale: float = 1


_FAMILIES = (
    _Family("lookups_total", "usage", "lookups", "Rows read; split between tiers by sampling."),
    _Family("resident_bytes", "usage", "resident_bytes", "Row bytes held."),
    _Family("pages_moved_in_total", "usage", "pages_moved_in", "Pages that migration brought."),
    _Family("pages_moved_out_total", "usage", "pages_moved_out", "Pages that migration took."),
    _Family("skipped_ids_total", "table", "skipped_ids", "Ids skipped as out of range."),
    _Family("updated_rows_total", "table", "rows_updated", "Rows that update() replaced."),
    _Family("capacity_bytes", "tier", "capacity_bytes", "The most row bytes that a tier holds."),
    _Family("spare_bytes", "tier", "spare_bytes", "Memory committed beyond the resident rows."),
    _Family("moved_in_bytes_total", "tier", "bytes_moved_in", "Bytes that migration brought."),
    _Family("moved_out_bytes_total", "tier", "bytes_moved_out", "Bytes that migration took."),
    _Family("latency_seconds", "tier", "latency_ns", "Loaded latency, where probed.", 1e-9),
    _Family("disk_reads_total", "tier", "reads", "Requests to a flash tier's disk."),
    _Family("disk_read_bytes_total", "tier", "bytes_read", "Bytes that those requests read."),
    _Family("disk_written_bytes_total", "tier", "bytes_written", "Bytes that updates wrote."),
    _Family("disk_wait_seconds_total", "tier", "wait_ns", "Time spent on the disk.", 1e-9),
    _Family("disk_reads_avoided_total", "tier", "reads_avoided", "Pages read lately and reused."),
    _Family("disk_errors_total", "tier", "io_errors", "Reads and writes that met a fault."),
    _Family("epochs_total", "store", "epochs", "Epochs that the policy has run."),
    _Family("policy_errors_total", "store", "policy_errors", "Epochs in which the policy failed."),
    _Family("metadata_bytes", "store", "metadata_bytes", "Page tables, buffers and policy state."),
    _Family("partly_reloaded", "store", "partly_reloaded", "1 if rows are of two models."),
    _Family("outdated_processes", "store", "outdated_processes", "Those on a replaced model."),
)


class PrometheusCollector:
    """Exports `Store.stats` at each scrape. Needs the ``prometheus`` extra.

    It keeps no store alive, and exports nothing of one that is closed.

    Parameters
    ----------
    store
        A store, or a mapping of names to stores, whose metrics then have a ``store`` label.
    """

    def __init__(self, store: Store | Mapping[str, Store]) -> None:
        named = store.items() if isinstance(store, Mapping) else [(None, store)]
        self._stores: list[tuple[Labels, weakref.ref[Store]]] = []
        for name, each in named:
            if not isinstance(each, Store):
                raise InvalidTypeError(f"store must be a Store, not a {type(each).__name__}")
            self._stores.append(({} if name is None else {"store": _text(name)}, weakref.ref(each)))
        try:
            from prometheus_client.core import Metric
        except ImportError as error:
            raise MissingExtraError(
                "PrometheusCollector needs prometheus-client: pip install 'tierstore[prometheus]'"
            ) from error
        self._new_metric = Metric

    def describe(self) -> list["Metric"]:
        """Return the metrics with no samples, so that a registry can check their names."""
        return [
            self._new_metric(
                f"tierstore_{family.name.removesuffix('_total')}",
                family.description,
                "counter" if family.name.endswith("_total") else "gauge",
            )
            for family in _FAMILIES
        ]

    def collect(self) -> list["Metric"]:
        """Return the metrics as they are now."""
        metrics = self.describe()
        for store_labels, reference in self._stores:
            if (store := reference()) is None:
                continue
            try:
                scopes = _scopes(store.stats())
            except StoreClosedError:
                continue
            for family, metric in zip(_FAMILIES, metrics, strict=True):
                for labels, source in scopes[family.scope]:
                    if (value := getattr(source, family.field)) is not None:
                        name = f"tierstore_{family.name}"
                        metric.add_sample(name, store_labels | labels, value * family.scale)
        return metrics


def _scopes(stats: Stats) -> dict[str, list[tuple[Labels, object]]]:
    """Return, for each scope, the parts of `stats` with their labels."""
    tables = {name: {"table": _text(name)} for name in stats.tables}
    tiers = {
        name: {"tier": _text(name), "emulated": str(tier.emulated).lower()}
        for name, tier in stats.tiers.items()
    }
    return {
        "store": [({}, stats)],
        "tier": [(tiers[name], tier) for name, tier in stats.tiers.items()],
        "table": [(tables[name], table) for name, table in stats.tables.items()],
        "usage": [
            (tables[name] | tiers[tier], usage)
            for name, table in stats.tables.items()
            for tier, usage in table.tiers.items()
        ],
    }


def _text(name: object) -> str:
    """Return a name that UTF-8 can carry. The client escapes quotes and line breaks."""
    return str(name).encode(errors="backslashreplace").decode()

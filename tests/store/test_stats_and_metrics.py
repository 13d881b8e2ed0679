"""``stats`` against counts made by hand, and the same figures as Prometheus scrapes them."""

import dataclasses
import gc
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tierstore as ts
from tests.stamped import ROWS, SHAPES, make_store
from tests.support import need


def scrape(collector):
    """Return ``{(metric, labels): value}`` as a server would parse it."""
    client, parser = need("prometheus_client"), need("prometheus_client.parser")
    registry = client.CollectorRegistry()
    registry.register(collector)
    families = parser.text_string_to_metric_families(client.generate_latest(registry).decode())
    return {(s.name, frozenset(s.labels.items())): s.value for f in families for s in f.samples}


def value(samples, name, **labels):
    return samples[f"tierstore_{name}", frozenset(labels.items())]


@pytest.fixture
def used():
    """A store, with its lookups and its pages moved in, by table and tier."""
    rng, lookups, moved = np.random.default_rng(0), {}, {}
    with make_store(interval_seconds=None, out_of_range="skip") as store:
        for _ in range(3):
            before = {name: store.placement(name) for name in SHAPES}
            for name in SHAPES:
                ids = rng.integers(0, ROWS, 500)
                store.gather(name, np.append(ids, -1))
                lookups[name] = lookups.get(name, 0) + np.bincount(before[name][ids], minlength=3)
            store.rebalance()
            for name, (_, page_rows) in SHAPES.items():
                after = store.placement(name)
                arrived = np.bincount(after[after != before[name]], minlength=3) // page_rows
                moved[name] = moved.get(name, 0) + arrived
        store.update("wide", [1, 2], np.ones((2, 20)))
        yield store, lookups, moved


def test_stats_match_what_was_done(used):
    store, lookups, moved = used
    stats = store.stats()
    for name, (dim, _) in SHAPES.items():
        usages = stats.tables[name].tiers.values()
        resident_bytes = 4 * dim * np.bincount(store.placement(name), minlength=3)
        assert [usage.lookups for usage in usages] == lookups[name].tolist()
        assert [usage.pages_moved_in for usage in usages] == moved[name].tolist()
        assert [usage.resident_bytes for usage in usages] == resident_bytes.tolist()
    assert [tier.lookups for tier in stats.tiers.values()] == sum(lookups.values()).tolist()
    assert (stats.lookups, stats.skipped_ids, stats.epochs) == (4500, 9, 3)
    assert stats.bytes_moved == sum(4 * d * r * moved[n].sum() for n, (d, r) in SHAPES.items())
    assert all(tier.resident_bytes <= tier.capacity_bytes for tier in stats.tiers.values())
    assert stats.overhead_bytes > stats.metadata_bytes > 0
    assert json.loads(json.dumps(stats.to_dict()))["tables"]["wide"]["rows_updated"] == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.lookups = 0


def test_no_lookup_of_many_threads_goes_uncounted():
    ids = np.arange(50_000).reshape(-1, 50) % ROWS
    with make_store(interval_seconds=0.002) as store, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: store.lookup("narrow", ids), range(200)))
        stats = store.stats()
    assert stats.lookups == sum(tier.lookups for tier in stats.tiers.values()) == 200 * ids.size


def test_a_scrape_gives_the_stats_and_labels_emulated_memory(used):
    need("prometheus_client")
    store, lookups, moved = used
    samples = scrape(ts.PrometheusCollector(store))
    far = {"tier": "far", "emulated": "true"}
    assert value(samples, "lookups_total", table="wide", **far) == lookups["wide"][2]
    assert value(samples, "pages_moved_in_total", table="paged", **far) == moved["paged"][2]
    capacity_bytes = store.stats().tiers["dram"].capacity_bytes
    assert value(samples, "capacity_bytes", tier="dram", emulated="false") == capacity_bytes
    assert value(samples, "skipped_ids_total", table="narrow") == 3
    assert (value(samples, "epochs_total"), value(samples, "policy_errors_total")) == (3, 0)
    assert "tierstore_latency_seconds" not in {name for name, _ in samples}


def test_stores_share_a_collector_and_odd_names_stay_text():
    need("prometheus_client")
    odd = 'a"} 1\nup{x="\\'
    first, second = (ts.Store({odd: np.ones((2, 4)), "\udc80": np.ones((2, 4))}) for _ in range(2))
    collector = ts.PrometheusCollector({odd: first, "second": second})
    samples = scrape(collector)
    assert value(samples, "skipped_ids_total", store=odd, table=odd) == 0
    assert value(samples, "skipped_ids_total", store="second", table="\\udc80") == 0
    first.close()
    assert {dict(labels)["store"] for _, labels in scrape(collector)} == {"second"}
    del second
    gc.collect()
    assert scrape(collector) == {}


def test_a_missing_client_or_a_wrong_store_is_a_clear_error(monkeypatch):
    with pytest.raises(TypeError, match="must be a Store"):
        ts.PrometheusCollector("model.tierstore")
    monkeypatch.setitem(sys.modules, "prometheus_client.core", None)
    with make_store() as store, pytest.raises(ImportError, match=r"tierstore\[prometheus\]"):
        ts.PrometheusCollector(store)


def test_repr_gives_each_tiers_size_and_share_of_lookups():
    tiers = [ts.Tier("dram", "25%"), ts.Tier("cxl", emulated=True)]
    with ts.Store({"t": np.ones((64, 64), "f")}, tiers, "static", interval_seconds=None) as store:
        store.gather("t", np.arange(64))
        assert repr(store) == (
            "<Store of 1 table on 'dram' with 4.0 KiB for 25% of lookups, "
            "'cxl' (emulated) with 12.0 KiB for 75% of lookups>"
        )
    assert repr(store) == "<Store of 1 table on 'dram', 'cxl' (emulated), closed>"

import csv
import gzip
import itertools

import pytest

from tests.support import data
from tests.traces.trace_support import pattern, samples_of, totals
from tierstore.traces import open_trace

pytestmark = pytest.mark.slow


def test_movietweetings_is_put_in_time_order():
    path = data("movietweetings/ratings.dat")
    trace = open_trace(path, columns="1", time="3")
    assert totals(trace) == (1, 100_000, 100_000, 10_506)
    ratings = sorted(
        (line.split("::") for line in path.read_text().split()), key=lambda r: int(r[3])
    )
    assert pattern(samples_of(trace)) == pattern([[rating[1]]] for rating in ratings)


def test_online_retail_is_gathered_into_baskets():
    path = data("online-retail/baskets.csv.gz")
    trace = open_trace(path, columns="StockCode", bag="InvoiceNo")
    assert totals(trace) == (1, 25_900, 541_909, 4_070)
    baskets = {}
    with gzip.open(path, "rt") as file:
        for record in itertools.islice(csv.reader(file), 1, None):
            baskets.setdefault(record[0], []).append(record[1])
    (batch,) = trace.batches(trace.samples)
    assert batch.lengths(0).tolist() == list(map(len, baskets.values()))
    products = itertools.chain.from_iterable(baskets.values())
    assert len(set(zip(batch.indices.tolist(), products, strict=True))) == 4_070  # one to one


def test_the_names_of_products_are_no_lists():
    folder, names = data("online-retail/daily"), []
    for path in folder.iterdir():
        with path.open(encoding="utf-8") as file:
            names += filter(None, (row["Description"].strip() for row in csv.DictReader(file)))
    assert totals(open_trace(folder, columns="Description"))[2:] == (len(names), len(set(names)))


def test_a_folder_of_days_is_the_start_of_the_year(write):
    options = {"columns": "stockcode,customerid", "bag": "InvoiceNo", "time": "InvoiceDate"}
    days = samples_of(open_trace(data("online-retail/daily"), **options))
    with gzip.open(data("online-retail/baskets.csv.gz")) as file:
        weeks = write(b"".join(itertools.islice(file, 60_000)))
    assert len(days) == 418
    assert pattern(days) == pattern(samples_of(open_trace(weeks, **options))[:418])


@pytest.mark.parametrize(
    ("name", "lookups", "keys"), [("web07", 76_118, 20_484), ("orm-night", 5_000_000, 86_466)]
)
def test_cache2k_counts(name, lookups, keys):
    trace = open_trace(data(f"cache2k/{name}.trace.xz"), format="int32-be")
    assert totals(trace) == (1, lookups, lookups, keys)


@pytest.mark.parametrize("format", [None, "criteo"])
def test_five_criteo_layouts_read_alike(format):
    traces = [open_trace(path, format=format) for path in data("layouts").iterdir()]
    assert [totals(trace) for trace in traces] == [(26, 200, 4_582, 418)] * 5
    assert all(samples_of(trace) == samples_of(traces[0]) for trace in traces)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("clicks.ffm", {}, (4, 30, 94, 12)),
        ("clicks.libsvm", {}, (1, 30, 94, 12)),
        ("user-then-items.txt", {"format": "sequences"}, (1, 30, 117, 12)),
        ("tags.inter", {"columns": "tags"}, (1, 30, 58, 4)),
        ("cache.oracleGeneral.bin", {}, (1, 60, 60, 10)),
        ("day_0_sparse.npy", {}, (26, 40, 1040, 256)),
        ("day_0.npz", {}, (26, 40, 1040, 256)),
        ("day_0_sparse_multi_hot.npz", {}, (3, 40, 240, 27)),
        ("savetxt.txt", {"columns": "book"}, (1, 60, 60, 10)),
        ("sessions.jsonl", {"columns": "items"}, (1, 30, 117, 12)),
    ],
)
def test_the_layouts_that_people_publish(name, options, expected):
    assert totals(open_trace(data(f"inputs/{name}"), **options)) == expected


def test_the_reference_dlrm_batch():
    assert totals(open_trace(data("dlrm-reference/batch.npz")))[:3] == (7, 128, 8_960)

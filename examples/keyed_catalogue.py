"""Serve a shop's log by its raw product codes, adding products as they first appear.

    python examples/keyed_catalogue.py online_retail.csv.gz

The log is UCI Online Retail (Daqing Chen, CC BY 4.0) as CSV, in time order, with the columns
InvoiceNo, StockCode and InvoiceDate. The table starts empty. Each basket is pooled by the hashes of
its codes; its new products are then added; and each night, products that have not sold for a while
are deleted. The rows are random: a real server would get them from its trainer.
"""

import argparse
import collections
import hashlib
import itertools

import numpy as np
import pyarrow as pa
from pyarrow import csv

import tierstore as ts

DIM = 64
COLUMNS = {"InvoiceDate": pa.timestamp("s"), "InvoiceNo": pa.string(), "StockCode": pa.string()}


def key_of(code):
    """Hash a code such as ``85123A`` to 64 bits. Half of these are 2**63 or more."""
    return int.from_bytes(hashlib.blake2b(code.encode(), digest_size=8).digest())


def read_days(path):
    """Yield each date, and the keys of each of its baskets."""
    options = csv.ConvertOptions(column_types=COLUMNS, include_columns=list(COLUMNS))
    lines = zip(*csv.read_csv(path, convert_options=options).to_pydict().values(), strict=True)
    for date, sales in itertools.groupby(lines, lambda line: line[0].date()):
        baskets = itertools.groupby(sales, lambda line: line[1])
        yield date, [[key_of(code) for _, _, code in basket] for _, basket in baskets]


def serve(store, days, keep_days):
    """Serve the log, and return for each month what was looked up, added and deleted."""
    rng, last_sold = np.random.default_rng(0), {}
    months = collections.defaultdict(collections.Counter)
    for date, baskets in days:
        month = months[f"{date:%Y-%m}"]
        unknown_before = store.stats().skipped_ids
        for keys in baskets:
            store.lookup("product", [keys])  # the mean of the known products, for a model to score
            if new := list(dict.fromkeys(key for key in keys if key not in last_sold)):
                store.upsert("product", new, rng.standard_normal((len(new), DIM)))
            last_sold.update(dict.fromkeys(keys, date))
            month.update(ids=len(keys), added=len(new))
        stale = [key for key, sold in last_sold.items() if (date - sold).days > keep_days]
        store.delete("product", stale)
        for key in stale:
            del last_sold[key]
        store.rebalance()
        month.update(unknown=store.stats().skipped_ids - unknown_before, deleted=len(stale))
        month["products"] = len(last_sold)
    return months


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("log", help="Online Retail as .csv or .csv.gz")
    parser.add_argument("--max-rows", type=int, default=4000, help="the most products at once")
    parser.add_argument("--keep-days", type=int, default=60, help="how long an unsold one stays")
    options = parser.parse_args(arguments)

    table = ts.Table(np.empty((0, DIM)), keys=[], max_rows=options.max_rows, mode="mean")
    tiers = [ts.Tier("dram", "20%"), ts.Tier("slow", emulated=True)]
    with ts.Store({"product": table}, tiers, interval_seconds=None) as store:
        months = serve(store, read_days(options.log), options.keep_days)
        stats = store.stats()

    names = "ids", "unknown", "added", "deleted", "products"
    print("month  ", *(f"{name:>9}" for name in names))
    for month, counts in months.items():
        print(month, *(f"{counts[name]:9,}" for name in names))
    share = stats.tiers["dram"].lookups / max(stats.lookups, 1)
    print(f"{share:.0%} of {stats.lookups:,} lookups came from the 20% of the rows in DRAM")


if __name__ == "__main__":
    main()

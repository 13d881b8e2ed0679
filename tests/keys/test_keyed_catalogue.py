"""The example, on the real log."""

import csv
import gzip
import runpy

import pytest

from tests.support import ROOT, data

pytestmark = pytest.mark.slow


def test_the_example_adds_each_product_once_it_appears_and_reuses_the_rows_of_the_unsold(capsys):
    path = data("online-retail/baskets.csv.gz")
    with gzip.open(path, "rt") as file:
        codes = [line["StockCode"] for line in csv.DictReader(file)]
    runpy.run_path(str(ROOT / "examples" / "keyed_catalogue.py"))["main"]([str(path)])
    lines = capsys.readouterr().out.replace(",", "").splitlines()
    ids, unknown, added, deleted, products = zip(
        *(map(int, line.split()[1:]) for line in lines[1:-1]), strict=True
    )
    assert sum(ids) == len(codes) == sum(unknown) + int(lines[-1].split()[2])
    assert sum(unknown) >= sum(added) >= len(set(codes)) > 4000  # more than max_rows
    assert sum(added) - sum(deleted) == products[-1]

import numpy as np
import pytest

from tests.traces.trace_support import refusal, samples_of, sized, totals
from tierstore.traces import TraceTable, open_trace

LOG = "user,clicked,bought\n5,1|2,2\n9,,7\n"
SETTINGS = 'rows = 100\ndim = 16\ndtype = "int8"\ncolumns = ["clicked", "Bought"]\n'


@pytest.mark.parametrize(
    "heading", ["[tables.item]\n", "\ufeff[item]\r\n", '[[tables]]\nname = "item"\n']
)
def test_columns_share_a_declared_table(write, heading):
    trace = open_trace(write(LOG), tables=write(heading + SETTINGS, "tables.toml"))
    assert trace.tables == (TraceTable("item", 100, 16, "int8", None, True, 3),)
    assert (trace.features, trace.warnings) == ((0, 0), ())
    assert samples_of(trace) == [[[1, 2], [2]], [[], [7]]]


def test_an_undeclared_size_is_a_lower_bound(write):
    tables = {"item": {"columns": [1, 2], "dim": 8}}
    trace = open_trace(write(LOG), columns="user,clicked,bought", tables=tables)
    assert [(table.rows, table.declared) for table in trace.tables] == [(2, False), (3, False)]
    (_, clicked, bought), _ = samples_of(trace)
    assert clicked[1] == bought[0]
    assert "lower bounds" in trace.warnings[0]


def test_undeclared_ids_get_rows_in_a_seeded_random_order(write):
    path = write("".join(f"{id_}\n" for id_ in range(1000)))
    first, again, other = (np.ravel(samples_of(open_trace(path, seed=seed))) for seed in (1, 1, 2))
    assert sorted(first) == list(range(1000))
    assert abs(np.corrcoef(first, np.arange(1000))[0, 1]) < 0.1
    assert (first == again).all()
    assert (first != other).mean() > 0.9


@pytest.mark.parametrize("id_", ["10", "-1", "ten", str(2**64 + 1)])
def test_an_id_outside_its_table_is_named(write, id_):
    message = refusal(write(f"id\n9\n003\n{id_}\n"), tables=sized("id", rows=10))
    assert f"line 4: id '{id_}' is not a row of table 'id'" in message


def test_a_huge_declared_table_costs_no_memory(write):
    trace = open_trace(write(f"id\n{2**47}\n3\n3\n"), tables=sized("id", rows=2**48))
    assert totals(trace) == (1, 3, 3, 2)


def test_a_nameless_column_takes_the_only_table(write):
    trace = open_trace(write("1::5\n2::6\n"), columns="1", tables=sized("movie"))
    assert (trace.tables[0].name, samples_of(trace)) == ("movie", [[[5]], [[6]]])


def test_declarations_of_columns_left_out_are_reported(write):
    trace = open_trace(write(LOG), columns="user", tables=sized("user", "bought"))
    assert "'bought'" in trace.warnings[0]


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ("[user]\nrow = 5", "not 'row'"),
        ("[user]\nrows = -5", "rows of table 'user' must be at least 0"),
        ("[user]\nrows = 1e6", "must be an integer"),
        ("[user]\ndtype = 'fp7'", "dtype of table 'user'"),
        ("[user]\npage_rows = 3", "power of two"),
        ("[user]\nmodulo = true", "needs rows"),
        ("[user]\ncolumns = []", "must list"),
        ("[usr]\nrows = 5", "declares column 'usr'"),
        ("[user]\n[other]\ncolumns = ['user']", "declared for both"),
        ("[bought]\ncolumns = ['user']", "two tables are named"),
        ("rows = 5", "must be a section"),
        ("", "no table is declared"),
        ("[user", "tables.toml"),
        ("[user]\nrows =\xa05", r"in 'rows =\xa05'"),
    ],
)
def test_bad_declarations_are_explained(write, toml, cause):
    assert cause in refusal(write(LOG), columns="user,bought", tables=write(toml, "tables.toml"))

import datetime
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.traces.trace_support import refusal, samples_of, sized
from tierstore.traces import _ordering as ordering
from tierstore.traces import open_trace
from tierstore.traces._formats import source

MOMENTS = [
    datetime.datetime(2024, 2, 1, 9, 5),
    datetime.datetime(2023, 12, 31, 23, 59),
    datetime.datetime(2024, 1, 2, 14, 0),
    datetime.datetime(2024, 1, 2, 8, 30),
]
ORDER = [1, 3, 2, 0]


def order_of(write, times, time="at"):
    path = write("id;at\n" + "".join(f"{index};{at}\n" for index, at in enumerate(times)))
    return [bag[0] for (bag,) in samples_of(open_trace(path, time=time, tables=sized("id")))]


@pytest.mark.parametrize(
    "spelling",
    ["%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M", "%d/%m/%Y %H:%M", "%Y%m%d%H%M",
     "%m/%d/%y %I:%M %p", "%d.%m.%Y %H:%M", "%d %b %Y %H:%M", "%B %d, %Y %I:%M %p",
     "%d-%b-%y %H:%M",
     "%H:%M %d-%m-%Y", "[%d/%b/%Y:%H:%M:%S +0000]", "%a %b %d %H:%M:%S %Y", "%Y%m%dT%H%M%S"],
)  # fmt: skip
def test_dates_sort_as_dates_however_they_are_spelled(write, spelling):
    assert order_of(write, [moment.strftime(spelling) for moment in MOMENTS]) == ORDER


@pytest.mark.parametrize(
    "times",
    [
        ["1/1/24 1:00 PM", "1/1/24 12:59 AM", "1/1/24 12:00:00.5 pm", "1/1/24, 12:00:00.25 PM"],
        [
            f"Sun Oct 27 2024 {at}"
            for at in (
                "02:10:00 GMT+0100 (Central European Standard Time)",
                "02:50:00 GMT+0300",
                "00:55:00 GMT+0000",
                "02:50:00 GMT+0200 (CEST)",
            )
        ],
        [f"Sun Nov 03 {at} 2024" for at in ("01:20 PST", "01:10 PDT", "01:05 PST", "01:50 PDT")],
        ["100", "-5", "20", "9"],
        ["45323.4", "45291", "45293,6", "4.52933e4"],
        [1_700_000_000_000_000_000 + n for n in (4, 1, 3, 2)],
        [
            "2024-01-01T09:00-05:00",
            "2024-01-01T12:00+02:00",
            "2024-01-01T12:00Z",
            "2024-01-01 11:00",
        ],
    ],
)
def test_numbers_and_zones_sort_exactly(write, times):
    assert order_of(write, times) == ORDER


def test_dates_that_could_go_either_way_need_a_choice(write):
    times = ["02/01/2024", "01/02/2024"]
    with pytest.raises(ValueError, match=r"'02/01/2024' .*line 2.* ambiguous.*day-first"):
        order_of(write, times)
    assert order_of(write, times, "at=day-first") == order_of(write, times, "at=%d/%m/%Y") == [0, 1]
    assert order_of(write, times, "at=month-first") == [1, 0]
    assert order_of(write, ["01/03/2024", "01/02/2024"]) == [1, 0]


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        (["13/01/2024", "01/13/2024"], "written in two ways"),
        (["1", ""], "line 3: the time is missing"),
        (["1", "soon"], "line 3: cannot read"),
        (["1", "5.102,81"], "line 3: cannot read"),
        (["Jan 1 09:00 PST 2024", "Jan 1 10:00 EST 2024"], "several zones; write offsets"),
        (["24-01-02"], "line 2: cannot read"),
        (["1", "2024-01-01"], "line 3: cannot read .* as a number"),
    ],
)
def test_bad_times_are_named(write, times, cause):
    with pytest.raises(ValueError, match=cause):
        order_of(write, times)


def test_parquet_timestamps_order_samples(tmp_path):
    pq.write_table(pa.table({"id": range(4), "at": MOMENTS}), path := tmp_path / "log.parquet")
    assert samples_of(open_trace(path, time="at", tables=sized("id"))) == [[[n]] for n in ORDER]


def test_a_record_without_a_bag_is_named(write):
    assert "line 3: the bag column" in refusal(write("b,id\n1,5\n,6\n"), bag="b")


@pytest.mark.parametrize(("bag", "time"), [("b", None), (None, "t"), ("b", "t")])
@pytest.mark.parametrize("latest", [3, 10_000])
def test_sorting_on_disk_equals_sorting_in_memory(write, monkeypatch, bag, time, latest):
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", 5000)
    monkeypatch.setattr(ordering, "_RANGE_LOOKUPS", 500)
    monkeypatch.setattr(ordering, "_FENCE_RECORDS", 16)
    monkeypatch.setattr(ordering, "_MEMORY_BYTES", 1000)
    rng = random.Random(1)
    records = [(rng.randrange(400), rng.randrange(latest), id_) for id_ in range(3000)]
    path = write("b,t,id\n" + "".join("{},{},{}\n".format(*record) for record in records))

    groups = {}
    for record in records:
        groups.setdefault(record[0] if bag else record[2], []).append(record)
    ordered = sorted(groups.values(), key=lambda group: min(r[1] for r in group) if time else 0)
    trace = open_trace(path, bag=bag, time=time, tables=sized("id"))
    assert samples_of(trace) == [[[record[2] for record in group]] for group in ordered]

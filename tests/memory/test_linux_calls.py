import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import missing
from tierstore._base.errors import CapacityError
from tierstore._base.sizes import GIB, MIB
from tierstore._memory import linux, probes, topology

if not linux.IS_LINUX:
    missing("Linux")


@pytest.fixture
def memory():
    with contextlib.closing(linux.reserve(16 * MIB)) as reservation:
        yield reservation


def test_a_reservation_is_aligned_and_takes_no_memory():
    with contextlib.closing(linux.reserve(1024 * GIB, alignment_bytes=GIB)) as reservation:
        array = reservation.array(np.uint32)
        assert reservation.address % GIB == 0
        assert (array.ctypes.data, array.nbytes) == (reservation.address, 1024 * GIB)
        array[-1] = 7
        assert (array[0], array[-1]) == (0, 7)


def test_more_addresses_than_exist_is_a_capacity_error():
    with pytest.raises(CapacityError, match="cannot reserve"):
        linux.reserve(1 << 62)


def test_an_array_that_outlives_its_reservation_reads_zeros(memory):
    array = memory.array(np.uint8)
    array[:] = 1
    memory.close()
    memory.close()
    assert not array.any()


def test_advice_covers_every_page_that_a_range_touches(memory):
    array = memory.array(np.uint8)
    array[:] = 1
    assert linux.advise(memory.address + linux.PAGE_BYTES - 1, 2, "dontneed")
    assert np.count_nonzero(array == 0) == 2 * linux.PAGE_BYTES


def huge_page_bytes(memory):
    (mapping,) = (each for each in linux.mappings() if each.start <= memory.address < each.end)
    return mapping.huge_page_bytes


def test_huge_pages_are_counted_only_where_asked_for(memory):
    if topology.huge_page_mode() not in ("always", "madvise"):
        missing("transparent huge pages")
    assert huge_page_bytes(memory) == 0
    with contextlib.closing(linux.reserve(16 * MIB, huge_pages=False)) as small:
        memory.array(np.uint8)[:] = small.array(np.uint8)[:] = 1
        assert 0 < huge_page_bytes(memory) <= 16 * MIB
        assert huge_page_bytes(small) == 0


@pytest.mark.parametrize(("quota", "threads"), [(None, 8), (0.5, 1), (2.5, 2), (64, 8)])
def test_default_threads_respect_affinity_and_quota(monkeypatch, quota, threads):
    monkeypatch.setattr(linux, "allowed_cpus", lambda: list(range(8)))
    monkeypatch.setattr(topology, "cpu_quota", lambda: quota)
    assert linux.default_thread_count() == threads


def test_pinning_holds_only_the_calling_thread():
    cpus = linux.allowed_cpus()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(linux.pin_current_thread, cpus[-1]).result()
        assert thread.submit(linux.allowed_cpus).result() == cpus[-1:]
    assert linux.allowed_cpus() == cpus


def test_a_probe_misses_the_cache_and_changes_nothing(memory):
    array = memory.array(np.uint8)
    array[:] = 255
    # These 64 KiB were just written. A cache answers in under 20 ns, and no DRAM does; a busy
    # machine can only make the figure larger.
    addresses = memory.address + memory.size_bytes - 1 - 64 * np.arange(1024)
    assert probes.probe_latency_ns(addresses) > 25
    assert array.all()


def test_a_probe_of_too_few_distinct_lines_measures_nothing(memory):
    assert probes.probe_latency_ns(np.zeros(0, np.int64)) == 0
    assert probes.probe_latency_ns(memory.address + np.arange(1024)) == 0

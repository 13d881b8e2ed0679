"""The deep-queue reader, on every engine, against the file's own bytes."""

import contextlib
import errno
import itertools
import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.stores import run_python
from tierstore._base.errors import FileFormatError, TierStoreError
from tierstore._base.raw import address_of
from tierstore._flash import records
from tierstore._flash.checksums import block_checksums
from tierstore._flash.ledger import Ledger, Span
from tierstore._flash.reader import File, FileReader, make_wants
from tierstore._flash.stamps import stamp_of

SIZE = 3 << 20
DATA = np.random.default_rng(0).integers(0, 256, SIZE + 4096, np.uint8)


@contextlib.contextmanager
def reader_of(folder, offset=0, size=SIZE, block_bytes=0, *, direct=True, writable=False):
    span = Span(label="table 't'", file=0, offset=offset, size=size, block_bytes=block_bytes)
    DATA[: offset + (span.padded_size if block_bytes else size)].tofile(folder / "rows")
    os.utime(folder / "rows", (1, 1))  # file times may tick only every few milliseconds
    ledger = Ledger.private(1, [span])
    ledger.stamps[0] = stamp_of(os.stat(folder / "rows"))
    if block_bytes:
        ledger.checksums[0][:] = block_checksums(DATA[offset:][: span.padded_size], block_bytes)
    with open(folder / "rows", "r+b") as file:
        files = [File(str(folder / "rows"), file.fileno())]
        reader = FileReader(files, [span], ledger, direct=direct, writable=writable)
    with contextlib.closing(reader):
        yield reader


def random_ranges(rng, size, count):
    bounds = np.sort(rng.choice(size + 1, 2 * count, replace=False))
    return bounds[::2], np.minimum(bounds[1::2] - bounds[::2], rng.choice([9, 700, size], count))


def gathered(reader, starts, sizes, mode=records.READ):
    out = np.zeros(np.sum(sizes), np.uint8)
    reader.fetch(make_wants(0, starts, sizes, address_of(out) + np.cumsum(sizes) - sizes), mode)
    return out


def expected(starts, sizes, offset=0):
    return np.concatenate([DATA[offset + a :][:n] for a, n in zip(starts, sizes, strict=True)])


def counter(reader, name):
    return int(reader.ledger.counters[name][0])


def overwrite(folder, at):
    with open(folder / "rows", "r+b") as file:
        os.pwrite(file.fileno(), bytes([DATA[at] ^ 1]), at)


def test_checksums_are_zlibs_at_every_length_and_alignment():
    for start, size in itertools.product(range(16), [*range(260), 4095, 4096, 10_001]):
        data = DATA[start : start + size]
        wanted = [zlib.crc32(data[at : at + 4096]) for at in range(0, size, 4096)]
        assert block_checksums(data, 4096).tolist() == wanted


@pytest.mark.slow
def test_checksums_are_zlibs_on_a_cpu_without_carry_less_multiplication():
    script = """
        from tests.flash import test_file_reader
        test_file_reader.test_checksums_are_zlibs_at_every_length_and_alignment()
    """
    run_python(script, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")


@pytest.mark.parametrize(
    ("offset", "block_bytes", "direct"),
    [(131, 0, True), (131, 0, False), (4096, 4096, True), (0, 5000, True), (0, 1 << 20, True)],
)
def test_any_ranges_come_back_as_they_lie(folder, engine, offset, block_bytes, direct):
    rng, size = np.random.default_rng(0), SIZE - 777
    with reader_of(folder, offset, size, block_bytes, direct=direct) as reader:
        assert reader.engine == engine
        for count in (3, 1, 600, 40):
            for mode in (records.READ, records.BULK, records.VERIFY):
                starts, sizes = random_ranges(rng, size, count)
                found = gathered(reader, starts, sizes, mode)
                assert np.array_equal(found, expected(starts, sizes, offset))
        assert np.array_equal(reader.read(0, 0, size), DATA[offset:][:size])


def test_reads_are_of_the_devices_blocks_with_neighbours_merged(folder):
    with reader_of(folder) as reader:
        block = reader.alignment
        gathered(reader, np.array([0, 8, block + 5, 9 * block, 20 * block - 4]), np.full(5, 8))
        assert (counter(reader, "reads"), counter(reader, "read_bytes")) == (3, 5 * block)
        assert 0 < counter(reader, "latency_ns") <= 3 * counter(reader, "wait_ns")


def test_a_block_is_read_whole_only_until_it_has_been_checked(folder):
    with reader_of(folder, block_bytes=1 << 18) as reader:
        for _ in range(2):
            reader.read(0, 100, 108, records.READ)
        assert counter(reader, "read_bytes") == (1 << 18) + reader.alignment


@pytest.mark.slow
def test_more_threads_than_queues(folder, engine):
    def work(seed):
        starts, sizes = random_ranges(np.random.default_rng(seed), SIZE, 200)
        return np.array_equal(gathered(reader, starts, sizes), expected(starts, sizes))

    with reader_of(folder, block_bytes=4096) as reader, ThreadPoolExecutor(20) as pool:
        assert all(pool.map(work, range(40)))


@pytest.mark.slow
def test_a_forked_child_and_its_parent_read_at_once(folder, engine):
    with reader_of(folder) as reader:
        child, is_right = os.fork(), False
        try:
            starts, sizes = random_ranges(np.random.default_rng(bool(child)), SIZE, 300)
            wanted = expected(starts, sizes)
            is_right = all(
                np.array_equal(gathered(reader, starts, sizes), wanted) for _ in range(5)
            )
        finally:
            if not child:
                os._exit(not is_right)
        assert (is_right, os.waitpid(child, 0)[1]) == (True, 0)


def test_writes_change_only_their_own_bytes(folder, engine):
    starts, sizes = random_ranges(np.random.default_rng(0), SIZE, 300)
    new, wanted = ~expected(starts, sizes), DATA[:SIZE].copy()
    for start, size in zip(starts, sizes, strict=True):
        wanted[start : start + size] ^= 0xFF
    wants = make_wants(0, starts, sizes, address_of(new) + np.cumsum(sizes) - sizes)
    with reader_of(folder, writable=True) as reader:
        reader.fetch(wants, records.WRITE)
        written_bytes = counter(reader, "written_bytes")
        reader.fetch(wants, records.WRITE)
        assert counter(reader, "written_bytes") == written_bytes >= len(new)
    assert np.array_equal(np.fromfile(folder / "rows", np.uint8), wanted)


@pytest.mark.parametrize("length", [0, 1 << 20, (1 << 20) + 100])
def test_a_short_read_is_an_error(folder, engine, length):
    with reader_of(folder, block_bytes=4096) as reader:
        os.truncate(folder / "rows", length)
        with pytest.raises(FileFormatError, match="rows was truncated"):
            reader.read(0, 0, SIZE)
        assert np.array_equal(reader.read(0, 0, length & -4096), DATA[: length & -4096])
        assert counter(reader, "errors") == 1


def test_a_failed_read_is_an_error_and_the_next_can_succeed(folder, engine):
    with reader_of(folder) as reader, open("/proc/self/mem", "rb") as failing:
        good = os.dup(reader.descriptor(0))
        os.dup2(failing.fileno(), reader.descriptor(0))  # its first pages give a real EIO
        with pytest.raises(TierStoreError, match=r"cannot read table 't'.*rows: Input") as caught:
            gathered(reader, np.arange(300) * 8192, np.full(300, 8))
        assert caught.value.errno == errno.EIO
        os.dup2(good, reader.descriptor(0))
        os.close(good)
        assert np.array_equal(reader.read(0, 0, SIZE), DATA[:SIZE])


@pytest.mark.parametrize("sets_time_back", [False, True])
def test_a_block_overwritten_after_its_check_is_refused_and_others_are_not(folder, sets_time_back):
    with reader_of(folder, block_bytes=4096) as reader:
        reader.read(0, 0, SIZE)
        overwrite(folder, 9000)
        if sets_time_back:
            os.utime(folder / "rows", (1, 1))
        with pytest.raises(FileFormatError, match="rows is corrupted: the block at byte 8,192"):
            reader.read(0, 8200, 8201, records.READ)
        assert np.array_equal(reader.read(0, 12_288, SIZE), DATA[12_288:SIZE])


def test_a_file_without_checksums_is_refused_once_written_to_but_not_when_replaced(folder):
    with reader_of(folder) as reader:
        overwrite(folder, 9000)
        with pytest.raises(FileFormatError, match="rows was overwritten"):
            reader.read(0, 0, 8)
    with reader_of(folder) as reader:
        (folder / "new").write_bytes(b"new")
        os.replace(folder / "new", folder / "rows")
        assert np.array_equal(reader.read(0, 0, 8), DATA[:8])

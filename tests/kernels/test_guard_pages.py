"""No kernel touches a byte outside its arrays: each lies against a page that would kill it."""

import ctypes
import mmap
import signal

import numpy as np
import pytest

import tierstore as ts
from tests.faults import read_rows_at
from tests.reference import EVERY_DTYPE, MODES, assert_close, pool, random_rows
from tests.stores import DIMS, make_store, run_python, start_python
from tierstore._store.internal import gather_stored

_PROT_NONE = 0
_HERE = "from tests.kernels.test_guard_pages import *; "


def guarded(array, side):
    """Return a copy that starts, or ends, at an unreadable page."""
    page = mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    region = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        address = ctypes.c_void_p(region.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), _PROT_NONE) == 0
    start = page if side == "start" else page + inner - array.nbytes
    copy = region[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def pool_between_guards(dtype):
    rng, rows = np.random.default_rng(0), 5
    dims = {str(dim): dim for dim in (*DIMS, *range(1, 17))}
    for side, id_type in (("start", np.int64), ("end", np.int32), ("end", np.int64)):
        made = {name: random_rows(rng, rows, dim, dtype) for name, dim in dims.items()}
        sources = {name: guarded(packed, side) for name, (packed, _) in made.items()}
        tables = {
            name: ts.Table.from_packed(source, dim=dims[name], dtype=dtype, layout="torch")
            for name, source in sources.items()
        }
        with make_store(tables, sample_rate=1) as store:
            read_rows_at(store, [source.ctypes.data for source in sources.values()])
            for name, (_, values) in made.items():
                ids = guarded(np.resize([0, rows - 1], 3 + dims[name] % 71).astype(id_type), side)
                starts = guarded(np.array([0, 1, 2], id_type), side)
                weights = guarded(rng.random(len(ids), np.float32), side)
                out = guarded(np.zeros((3, dims[name]), np.float32), side)
                for mode in MODES:
                    store.lookup(name, ids, starts, mode=mode, out=out)
                    assert_close(out, pool(values, ids, starts, mode=mode))
                store.lookup(name, ids, starts, per_sample_weights=weights, out=out)
                assert_close(out, pool(values, ids, starts, weights=weights))
                np.testing.assert_array_equal(gather_stored(store, name, ids), sources[name][ids])
                # The guards prove nothing unless the kernel reads these very bytes.
                sources[name][:] = 0
                assert not store.gather(name, ids).any()


@pytest.mark.slow
def test_rows_ids_offsets_weights_and_results_are_not_overrun():
    run_python(_HERE + f"[pool_between_guards(dtype) for dtype in {tuple(EVERY_DTYPE)}]")


@pytest.mark.slow
def test_the_guard_kills_a_read_of_one_byte_too_many():
    process = start_python(
        "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
        + _HERE
        + "a = guarded(np.zeros(7, np.uint8), 'end'); ctypes.string_at(a.ctypes.data, 8)"
    )
    process.communicate()
    assert -process.returncode in (signal.SIGSEGV, signal.SIGBUS)

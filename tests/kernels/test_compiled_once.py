"""A store compiles when it is built and before its first epoch, and a second process not at all."""

import pytest

from tests.stores import run_python

_SERVE = """
    import numpy as np
    from numba.core import event
    import tierstore as ts
    from tests.stores import make_store

    rows = np.ones((5000, 20), np.float32)
    with event.install_recorder("numba:run_pass") as building:
        tables = {"a": rows, "b": ts.Table(rows, dtype="int8")}
        stores = [
            make_store(tables, policy="cxl-aware", threads=2, threading=threading)
            for threading in ("auto", "batch", "table")
        ]
        stores[0].rebalance()
    with event.install_recorder("numba:compiler_lock") as serving:
        for store in stores:
            for id_type in (np.int32, np.int64):
                ids = np.arange(80_000, dtype=id_type) % 900 + 4000
                offsets = np.arange(0, 80_001, 40, dtype=id_type)
                frozen = ids.copy()
                frozen.flags.writeable = False
                for some in (ids, frozen, np.repeat(ids, 2)[::2], ids.tolist()):
                    assert (store.lookup_batch(some, offsets) == 40).all()
                for mode in ("sum", "mean", "max"):
                    store.lookup("b", ids.reshape(-1, 4), mode=mode, padding_idx=1)
                out = np.empty((2000, 40), np.float32)[:, :20]
                store.lookup("a", ids, offsets[:-1], per_sample_weights=np.ones(80_000), out=out)
                store.gather("b", ids[:3])
                try:
                    store.gather("a", -ids)
                except IndexError:
                    pass
            # Epochs and updates hold the compiler's lock, and often the GIL, if they compile.
            store.rebalance()
            store.update("a", [1], rows[:1])
            store.stats()
            store.close()
    print(len(building.buffer), len(serving.buffer))
"""


@pytest.mark.slow
def test_nothing_compiles_after_the_first_epoch_nor_with_a_warm_cache(tmp_path):
    building, serving = map(int, run_python(_SERVE, NUMBA_CACHE_DIR=tmp_path).split())
    assert building > 0
    assert serving == 0
    assert run_python(_SERVE, NUMBA_CACHE_DIR=tmp_path) == "0 0"

"""What a container changes: which system calls are allowed, and which processes can be seen."""

import os
import signal
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tierstore as ts
from tests.flash.models import ROWS, WEIGHTS, open_store, serves
from tests.processes import finish, run_python, start_python
from tests.support import missing

pytestmark = pytest.mark.slow

_FORBIDDING = """
    import ctypes, platform, struct, sys
    import tierstore as ts

    def forbid(number):  # as Docker's default profile does, with EPERM
        steps = (0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        prctl, word = ctypes.CDLL(None).prctl, ctypes.c_long
        assert prctl(38, *map(word, (1, 0, 0, 0))) == 0
        assert prctl(22, word(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
"""
_WITHOUT_ENGINES = """
    for number in (425, 206 if platform.machine() == "x86_64" else 0):  # io_uring_setup, io_setup
        forbid(number)
        with ts.Store({"t": [[7.0]]}, [ts.Tier("flash", path=sys.argv[1])]) as store:
            print(store.stats().tiers["flash"].io_engine, store.gather("t", [0]).item())
"""
_WITHOUT_STATX = """
    with ts.Store({"t": sys.argv[1]}, [ts.Tier("flash", in_place=True)]) as store:
        forbid(332 if platform.machine() == "x86_64" else 291)
        try:
            store.gather("t", [0])
        except ts.TierStoreError as error:
            print(error)
"""


def test_where_an_engine_is_forbidden_the_next_is_used(folder):
    printed = run_python(_FORBIDDING + _WITHOUT_ENGINES, folder)
    assert printed.split() == ["aio", "7.0", "pread", "7.0"]


def test_a_file_whose_times_cannot_be_checked_is_not_served(folder):
    np.save(path := folder / "a.npy", WEIGHTS["a"])
    assert "a.npy: Operation not permitted" in run_python(_FORBIDDING + _WITHOUT_STATX, path)


def aio_contexts():
    """Return the address of each of this process's rings of AIO events."""
    return [line.split()[0] for line in Path("/proc/self/maps").open() if "[aio]" in line]


@pytest.mark.parametrize("engine", ["aio"], indirect=True)
def test_a_reload_opens_and_closes_no_aio_context(folder, engine):
    name = f"flash-{os.getpid()}"
    with open_store(folder, "own", share=name) as owner, ts.Store.attach(name) as attached:
        contexts = aio_contexts()
        owner.reload(WEIGHTS)
        assert serves(attached, np.arange(ROWS)) and aio_contexts() == contexts != []
        if not (child := os.fork()):  # which opens none until it reads
            os._exit(
                bool(set(aio_contexts()) - set(contexts)) or not serves(owner, np.arange(ROWS))
            )
        assert os.waitpid(child, 0)[1] == 0
    assert aio_contexts() == []


@pytest.mark.parametrize("engine", ["aio"], indirect=True)
def test_512_processes_fit_the_hosts_default_limit_on_aio(folder, engine):
    def taken():
        before = int(Path("/proc/sys/fs/aio-nr").read_text())
        with open_store(folder, "own"), open_store(folder, "own"):
            return int(Path("/proc/sys/fs/aio-nr").read_text()) - before

    assert any(0 < taken() <= 65_536 / 512 for _ in range(5))  # others on the host count too


_WORKER = """
    import sys
    import tierstore as ts
    from tests.flash.models import ROWS, serves

    print(serves(ts.Store.attach(sys.argv[1]), range(ROWS)))
"""


@pytest.mark.parametrize("kind", ["own", "save"])
def test_a_worker_in_another_pid_namespace_attaches(folder, kind):
    user = () if os.geteuid() == 0 else ("--map-current-user",)
    unshare, name = ("unshare", *user, "--pid", "--fork", "--mount-proc"), f"flash-{os.getpid()}"
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        missing("the right to make a PID namespace")
    with open_store(folder, kind, share=name):
        assert run_python(_WORKER, name, prefix=unshare) == "True"


def test_a_shared_tiers_file_is_private_and_goes_with_its_generation(folder):
    with open_store(folder, "own", share=f"flash-{os.getpid()}") as store:
        (first,) = folder.iterdir()
        assert stat.S_IMODE(first.stat().st_mode) == 0o600
        if not (child := os.fork()):
            store.close()
            os._exit(0)
        os.waitpid(child, 0)
        store.save(folder / "save")
        assert first.exists()
        store.reload(WEIGHTS)
        assert not first.exists() and len(os.listdir(folder)) == 2
    assert os.listdir(folder) == ["save"]


_OWNER = """
    import sys, time
    from pathlib import Path
    from tests.flash.models import open_store

    store = open_store(Path(sys.argv[1]), "own", share=sys.argv[2])
    print(flush=True)
    time.sleep(float(sys.argv[3]))
"""


def test_an_owner_that_exits_without_closing_leaves_no_file(folder):
    run_python(_OWNER, folder, f"flash-{os.getpid()}", 0)
    assert os.listdir(folder) == []


@pytest.mark.parametrize("has_worker", [True, False])
def test_a_killed_owners_file_goes_with_a_worker_or_the_next_store(folder, has_worker):
    name = f"flash-{os.getpid()}"
    owner = start_python(_OWNER, folder, name, 300)
    owner.stdout.readline()
    worker = ts.Store.attach(name) if has_worker else None
    owner.send_signal(signal.SIGKILL)
    finish(owner)
    assert len(os.listdir(folder)) == 1
    with worker or open_store(folder, "own") as store:
        assert serves(store, np.arange(ROWS))
    assert os.listdir(folder) == []
    ts.Store(WEIGHTS, share=name).close()  # which clears the name

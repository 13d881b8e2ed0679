"""Whatever happens to a save, the path holds the whole old file or the whole new one."""

import os
import shutil
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tierstore as ts
from tests import faults
from tests.processes import finish, run_python, start
from tests.stores import Scripted, make_store
from tests.support import missing


def store_of(value, rows=100):
    """Its policy keeps no heat, so a save is a header, the rows and their checksums."""
    return make_store({"item": np.full((rows, 16), value, np.float32)}, policy=Scripted())


def save(path, value, rows=100):
    with store_of(value, rows) as store:
        store.save(path)


def value_in(path):
    with ts.Store.open(path, [ts.Tier("dram")], "static") as store:
        (value,) = np.unique(store.gather("item", np.arange(store.tables["item"].rows)))
    return value


# Only a system call can change what is on the disk, so these kills meet every state of it.
KILL_AT_EVERY_CALL = """
    import io, itertools, os, signal, sys, threading
    from tests.store.saving.test_save_atomicity import save, store_of, value_in

    def save_and_die_at(number, path):
        calls = None
        def watch(frame, event, function):
            if calls is None or event not in ("c_call", "c_return"):
                return
            is_on_a_file = isinstance(function.__self__, io.IOBase)
            if is_on_a_file or function.__module__ in ("posix", "fcntl", "io", "_io"):
                if function is not os.fspath and next(calls) == number:
                    os.kill(os.getpid(), signal.SIGKILL)
        threading.setprofile(watch)
        store = store_of(2, rows=20_000)
        sys.setprofile(watch)
        calls = itertools.count()
        store.save(path)
        calls = None
        os._exit(0)

    folder, path = sys.argv[1], sys.argv[1] + "/save"
    for number in itertools.count():
        save(path, 1)
        assert os.listdir(folder) == ["save"], "a stale draft was left"
        if (child := os.fork()) == 0:
            save_and_die_at(number, path)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(int(value_in(path)), len(os.listdir(folder)) - 1)
        if status != -signal.SIGKILL:
            sys.exit(status)
"""


@pytest.mark.slow
def test_a_kill_at_any_system_call_of_a_save_leaves_a_whole_file(tmp_path):
    report = run_python(KILL_AT_EVERY_CALL, tmp_path, quiet=True)
    values, drafts = np.array([line.split() for line in report.splitlines()], int).T
    assert (values[0], values[-1]) == (1, 2)
    assert (np.diff(values) >= 0).all()
    assert drafts.sum() > 15, "few kills fell while the draft was being written"


FILL_THE_DISK = """
    import errno, os, sys
    from tests.processes import run
    from tests.store.saving.test_save_atomicity import save, value_in
    from tierstore import TierStoreError

    folder, path = sys.argv[1], sys.argv[1] + "/save"
    run("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder)
    save(path, 1)
    room_rows = os.statvfs(folder).f_bavail * os.statvfs(folder).f_frsize // 64
    # The disk fills up in the rows, and then in the very last bytes, the checksums.
    for rows in (2 * room_rows, room_rows - 64):
        try:
            save(path, 2, rows)
        except TierStoreError as error:
            assert isinstance(error, OSError) and path in str(error)
            print(errno.errorcode[error.errno], value_in(path), *os.listdir(folder))
"""


@pytest.mark.slow
def test_a_full_disk_leaves_the_previous_save_and_no_draft(tmp_path):
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or finish(start(*own_mounts, "true")).returncode:
        missing("a mount namespace, for a small disk")
    report = run_python(FILL_THE_DISK, tmp_path, prefix=own_mounts, quiet=True)
    assert report.splitlines() == ["ENOSPC 1.0 save"] * 2


def test_ctrl_c_leaves_the_previous_save_and_no_draft(tmp_path, monkeypatch):
    was_interrupted = threading.Event()

    def interrupt():
        if not was_interrupted.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            was_interrupted.wait(60)

    save(tmp_path / "save", 1)
    faults.before_each_saved_chunk(monkeypatch, interrupt)
    with store_of(2, rows=50_000) as store:
        with pytest.raises(KeyboardInterrupt):
            store.save(tmp_path / "save")
        was_interrupted.set()
    assert (value_in(tmp_path / "save"), os.listdir(tmp_path)) == (1, ["save"])


def test_the_file_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    path, syncs = tmp_path / "save", []
    monkeypatch.setattr(os, "fsync", lambda fd: syncs.append((os.fstat(fd), path.exists())))
    save(path, 1)
    found = [(status.st_ino, status.st_size, renamed) for status, renamed in syncs]
    file, folder = path.stat(), tmp_path.stat()
    assert found == [(file.st_ino, file.st_size, False), (folder.st_ino, folder.st_size, True)]


def test_a_save_spares_the_draft_of_a_running_one_and_the_files_of_others(tmp_path, monkeypatch):
    def save_meanwhile():
        monkeypatch.undo()
        save(tmp_path / "save", 1)
        assert value_in(tmp_path / "save") == 1

    (tmp_path / ".tierstore-notes.draft").touch()
    faults.before_each_saved_chunk(monkeypatch, save_meanwhile)
    save(tmp_path / "save", 2)
    assert value_in(tmp_path / "save") == 2
    assert sorted(os.listdir(tmp_path)) == [".tierstore-notes.draft", "save"]


def test_racing_saves_and_reads_only_ever_see_whole_files(tmp_path):
    def save_and_read(value):
        save(tmp_path / "save", value)
        return value_in(tmp_path / "save")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_read, range(100))) <= set(range(100))
    assert os.listdir(tmp_path) == ["save"]


def test_a_link_the_permissions_and_a_long_name_are_kept(tmp_path):
    real, link = tmp_path / ("n" * 255), tmp_path / "latest"
    save(real, 1)
    real.chmod(0o600)
    link.symlink_to(real)
    save(link, 2)
    assert link.is_symlink()
    assert (value_in(real), stat.S_IMODE(real.stat().st_mode)) == (2, 0o600)


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", f"{tmp_path}/new/"):
        with pytest.raises(ValueError, match="cannot write one file") as caught:
            save(path, 1)
        assert isinstance(caught.value, ts.TierStoreError)
    assert os.listdir(tmp_path) == ["pipe"]

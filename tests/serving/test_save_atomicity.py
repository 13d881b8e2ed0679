"""Whatever happens to a save, the path holds the whole old file or the whole new one."""

import os
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.processes import run_python
from tests.support import missing
from tierstore._base.errors import InvalidValueError
from tierstore._store.saving import read_store, write_store
from tierstore._store.table import Table


def tables_of(value, rows=100):
    return {"item": Table(np.full((rows, 16), value, np.float32))}


def value_in(path):
    with read_store(path) as saved:
        table = saved.tables["item"]
        (value,) = np.unique(table.packed_rows(0, table.shape.rows).view(np.float32))
    return value


def tables_calling(function):
    """Return tables that call `function` in the middle of being saved."""
    table = tables_of(2)["item"]

    def read(start, stop):
        function()
        return table.packed_rows(start, stop)

    return {"item": Table._from_reader(table.shape, read, mode="sum", padding_idx=None)}


KILL_AT_EVERY_LINE = """
    import itertools, os, signal, sys
    from tests.serving.test_save_atomicity import tables_of, value_in, write_store

    def save_and_die_at(line, path):
        lines = itertools.count()
        def trace(frame, event, argument):
            if not frame.f_code.co_filename.endswith(("_base/files.py", "saving/writer.py")):
                return None
            if next(lines) == line:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace
        sys.settrace(trace)
        write_store(path, tables_of(2, rows=5000), None)
        os._exit(0)

    folder, path = sys.argv[1], sys.argv[1] + "/save"
    for line in itertools.count():
        write_store(path, tables_of(1), None)
        assert os.listdir(folder) == ["save"], "a stale draft was left"
        if (child := os.fork()) == 0:
            save_and_die_at(line, path)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(int(value_in(path)), len(os.listdir(folder)) - 1)
        if status != -signal.SIGKILL:
            sys.exit(status)
"""


@pytest.mark.slow
def test_a_kill_at_any_line_of_a_save_leaves_a_whole_file(tmp_path):
    report = run_python(KILL_AT_EVERY_LINE, tmp_path, quiet=True)
    values, drafts = np.array([line.split() for line in report.splitlines()], int).T
    assert (values[0], values[-1]) == (1, 2)
    assert (np.diff(values) >= 0).all()
    assert drafts.sum() > 50, "few kills fell while the draft was being written"


FILL_THE_DISK = """
    import errno, os, subprocess, sys
    from tests.serving.test_save_atomicity import tables_of, value_in, write_store
    from tierstore._base.errors import TierStoreError

    folder, path = sys.argv[1], sys.argv[1] + "/save"
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder], check=True)
    write_store(path, tables_of(1), None)
    room_rows = os.statvfs(folder).f_bavail * os.statvfs(folder).f_frsize // 64
    # The disk fills up in the rows, and then in the very last bytes, the checksums.
    for rows in (2 * room_rows, room_rows - 64):
        try:
            write_store(path, tables_of(2, rows), None)
        except TierStoreError as error:
            assert isinstance(error, OSError) and path in str(error)
            print(errno.errorcode[error.errno], value_in(path), *os.listdir(folder))
"""


@pytest.mark.slow
def test_a_full_disk_leaves_the_previous_save_and_no_draft(tmp_path):
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*own_mounts, "true"]).returncode:
        missing("a mount namespace, for a small disk")
    report = run_python(FILL_THE_DISK, tmp_path, prefix=own_mounts, quiet=True)
    assert report.splitlines() == ["ENOSPC 1.0 save"] * 2


def test_ctrl_c_leaves_the_previous_save_and_no_draft(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    write_store(tmp_path / "save", tables_of(1), None)
    with pytest.raises(KeyboardInterrupt):
        write_store(tmp_path / "save", tables_calling(interrupt), None)
    assert (value_in(tmp_path / "save"), os.listdir(tmp_path)) == (1, ["save"])


def test_the_file_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    path, syncs = tmp_path / "save", []
    monkeypatch.setattr(os, "fsync", lambda fd: syncs.append((os.fstat(fd), path.exists())))
    write_store(path, tables_of(1), None)
    found = [(status.st_ino, status.st_size, renamed) for status, renamed in syncs]
    file, folder = path.stat(), tmp_path.stat()
    assert found == [(file.st_ino, file.st_size, False), (folder.st_ino, folder.st_size, True)]


def test_a_save_spares_the_draft_of_a_running_one_and_the_files_of_others(tmp_path):
    (tmp_path / ".tierstore-notes.draft").touch()
    inner = tables_calling(lambda: write_store(tmp_path / "save", tables_of(1), None))
    write_store(tmp_path / "save", inner, None)
    assert value_in(tmp_path / "save") == 2
    assert sorted(os.listdir(tmp_path)) == [".tierstore-notes.draft", "save"]


def test_racing_saves_and_reads_only_ever_see_whole_files(tmp_path):
    def save_and_read(value):
        write_store(tmp_path / "save", tables_of(value), None)
        return value_in(tmp_path / "save")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_read, range(100))) <= set(range(100))
    assert os.listdir(tmp_path) == ["save"]


def test_a_link_the_permissions_and_a_long_name_are_kept(tmp_path):
    real, link = tmp_path / ("n" * 255), tmp_path / "latest"
    write_store(real, tables_of(1), None)
    real.chmod(0o600)
    link.symlink_to(real)
    write_store(link, tables_of(2), None)
    assert link.is_symlink()
    assert (value_in(real), stat.S_IMODE(real.stat().st_mode)) == (2, 0o600)


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", f"{tmp_path}/new/"):
        with pytest.raises(InvalidValueError, match="cannot write one file"):
            write_store(path, tables_of(1), None)
    assert os.listdir(tmp_path) == ["pipe"]

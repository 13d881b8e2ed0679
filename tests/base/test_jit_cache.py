"""The disk cache of compiled code, on a module small enough to compile many times."""

import importlib.metadata
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.processes import output_of, start_python
from tests.support import ROOT

pytestmark = pytest.mark.slow

_MODULE = """
from helper import bonus
from tierstore._base.jit import c_function, jit

@jit
def double(x):
    return 2 * x + bonus()

def multiplier(factor):
    def multiply(x):
        return factor * x
    multiply.__qualname__ = f"multiply_by_{factor}"
    return c_function(multiply)
"""
_HELPER = "from tierstore._base.jit import inline\n@inline\ndef bonus():\n    return {}\n"
_USE = """
    import sys
    from numba.core import event
    sys.path.insert(0, sys.argv[1])
    import small
    with event.install_recorder("numba:run_pass") as passes:
        results = small.double(21), small.multiplier(int(sys.argv[2])).ctypes(10)
    print(*results, "compiled" if passes.buffer else "loaded")
"""

# Permissions do not stop root, so the process itself refuses what such a filesystem would.
_READ_ONLY = """import errno, os, sys
    def refuse_writes(event, arguments):
        if event == "os.mkdir" or event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system")
    sys.addaudithook(refuse_writes)"""


@pytest.fixture
def install(tmp_path):
    folder = tmp_path / "install"
    folder.mkdir()
    (folder / "small.py").write_text(_MODULE)
    (folder / "helper.py").write_text(_HELPER.format(0))
    return folder


def start(install, factor=3, prelude="", chosen=""):
    home = install.parent / "home"
    script = f"\n    {prelude}{_USE}"
    environment = {"HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": chosen}
    return start_python(script, install, factor, PYTHONDONTWRITEBYTECODE=1, **environment)


def use(install, **options):
    return output_of(start(install, **options))


def test_a_change_to_called_code_in_another_file_is_noticed(install):
    assert use(install) == "42 30 compiled"
    (install / "helper.py").write_text(_HELPER.format(1))
    assert use(install) == "43 30 compiled"


def test_processes_that_start_together_each_keep_their_own_variant(install):
    factors = (3, 4, 4)
    for expected in (None, "loaded"):
        processes = [start(install, factor) for factor in factors]
        for factor, process in zip(factors, processes, strict=True):
            doubled, multiplied, how = output_of(process).split()
            assert (doubled, multiplied) == ("42", str(10 * factor))
            assert expected in (None, how)
    assert not list(install.rglob("*.tmp"))


def test_damaged_files_are_compiled_again_and_replaced(install):
    use(install)
    truncated, flipped = sorted(install.rglob("*.nbc"))
    truncated.write_bytes(truncated.read_bytes()[:100])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    assert use(install) == "42 30 compiled"
    assert flipped.read_bytes() != content
    assert use(install) == "42 30 loaded"


def test_a_read_only_install_caches_in_the_home_folder(install):
    (install / "__pycache__").touch()  # a file in the folder's place stops root too
    assert use(install) == "42 30 compiled"
    assert list((install.parent / "home").rglob("*.nbc"))
    assert use(install) == "42 30 loaded"


@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_warm_cache_on_a_read_only_filesystem_is_read(install, is_chosen):
    chosen = install.parent / "cache" if is_chosen else ""
    assert use(install, chosen=chosen) == "42 30 compiled"
    assert use(install, chosen=chosen, prelude=_READ_ONLY) == "42 30 loaded"


def test_code_runs_with_nowhere_to_cache_it_and_one_warning(install):
    printed, logged = start(install, prelude=_READ_ONLY).communicate()
    assert printed.strip() == "42 30 compiled"
    assert logged.count("set NUMBA_CACHE_DIR") == 1


def test_numba_is_capped_since_the_cache_uses_its_private_names():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (numba,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "numba")
    assert Version(importlib.metadata.version("numba")) in numba.specifier
    assert "0.999" not in numba.specifier


def test_a_write_that_fails_leaves_nothing_behind(install):
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"
    assert use(install, prelude=full_disk) == "42 30 compiled"
    assert not list((install / "__pycache__").iterdir())

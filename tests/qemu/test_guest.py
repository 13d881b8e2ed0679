import shlex
import sys

import pytest

from tests.processes import run_python
from tests.qemu import guest
from tests.support import ROOT, missing


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_real_nodes_and_devices_in_a_guest(tmp_path):
    if absent := guest.missing_parts():
        missing(f"{', '.join(absent)} (run .ci/install-qemu)")
    # Compiling is twenty times as slow in the guest. For a CPU that both have, the host can do it.
    settings = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "PYTHONPATH": str(ROOT),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    cache = tmp_path / "compiled"
    compile_all = "from tests.qemu.in_guest import compile_all; compile_all()"
    run_python(compile_all, NUMBA_CACHE_DIR=cache, **settings)
    with (tmp_path / "large").open("wb") as large:
        large.truncate(400 << 20)
    settings["LARGE_FILE"] = large.name
    checks = "-m pytest -v --tb=short --color=no --noconftest -c /dev/null -p no:cacheprovider"
    script = f"""
        cp -r {shlex.quote(str(cache))} {guest.SCRATCH}/compiled
        export NUMBA_CACHE_DIR={guest.SCRATCH}/compiled
        export {shlex.join(f"{name}={value}" for name, value in settings.items())}
        cd {shlex.quote(str(ROOT))}
        {shlex.quote(sys.executable)} {checks} --rootdir . --durations 5 tests/qemu/in_guest.py
    """
    succeeded, console = guest.run_in_guest(script, tmp_path, timeout_seconds=900)
    print(console)
    assert succeeded, "the guest's console is in the captured output"
    assert "Out of memory" not in console

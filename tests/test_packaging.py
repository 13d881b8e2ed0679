"""The project installs and runs away from its checkout, although two packages are symlinks."""

import fnmatch
import json
import os
import shutil
import site
import sys
import zipfile

import pytest

from tests.processes import run
from tests.support import ROOT, missing, need
from tests.test_docs import examples_of

pytestmark = pytest.mark.slow

# What a build reads. A copy keeps build litter out of the checkout, and tests uncommitted work.
SOURCES = ["pyproject.toml", "README.md", "LICENSE", "tierstore", "policies", "traces"]


@pytest.fixture
def source(tmp_path):
    need("setuptools")
    folder = tmp_path / "source"
    folder.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            litter = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=litter)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def install_and_run(requirement, tmp_path, *flags):
    """Install into an empty folder, remove the source, and use it with only that on the path."""
    target = tmp_path / "site"
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", target, requirement)
    shutil.rmtree(tmp_path / "source")
    assert {path.name.split("-")[0] for path in target.iterdir()} == {"bin", "tierstore"}
    # -S skips .pth files, through which an editable install would supply whatever is missing.
    path = os.pathsep.join([str(target), *site.getsitepackages()])
    outside = {"cwd": tmp_path, "PYTHONPATH": path}
    # Compiled code is found by the digest of its source, so the checkout's spares a minute here.
    for folder, _, names in os.walk(ROOT / "tierstore", followlinks=True):
        for name in fnmatch.filter(names, "*.nbc"):
            (copy := target / os.path.relpath(folder, ROOT)).mkdir(parents=True, exist_ok=True)
            shutil.copy(os.path.join(folder, name), copy)
    run(sys.executable, "-S", "-c", examples_of(ROOT / "README.md"), **outside)
    command = sys.executable, "-S", target / "bin" / "tierstore", "replay", "--json", *flags
    return json.loads(run(*command, **outside))


def test_a_wheel_built_from_the_sdist_is_whole_and_runs_the_kernel(source, tmp_path):
    need("build")
    # With neither --sdist nor --wheel, this builds the sdist and then the wheel from it.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    expected = {
        os.path.relpath(os.path.join(folder, name), source)
        for folder, _, names in os.walk(source / "tierstore", followlinks=True)
        for name in names
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    printed = install_and_run(wheel, tmp_path, "--policy", "frequency")
    assert printed["trace"]["generated"]
    assert printed["results"][0]["measured"]["ns_per_lookup"] > 0


def test_an_install_from_a_git_url_runs_and_writes_a_report(source, tmp_path):
    if shutil.which("git") is None:
        missing("git")
    # A hook that runs the tests exports GIT_DIR, which would send these to the real repository.
    env = {name: None for name in os.environ if name.startswith("GIT_")}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Add the source"]):
        run("git", *arguments, cwd=source, **env)
    flags = "--dry", "--policy", "static", "--report", "page.html"
    assert install_and_run(f"git+{source.as_uri()}", tmp_path, *flags)["results"]
    assert "<style>\nbody" in (tmp_path / "page.html").read_text(encoding="utf-8")

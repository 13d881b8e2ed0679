import subprocess
import sys
import textwrap

import pytest

from tests.support import need
from tierstore._base.errors import TierStoreError
from tierstore.policies import Frequency, Policy, Static, make_policy, policy_names

SOURCE = """
    from __future__ import annotations
    import dataclasses
    from tierstore.policies import Static

    @dataclasses.dataclass
    class Mine(Static):
        size: int = 1
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a distribution out as an installer does."""

    def install(package, entry, source=SOURCE):
        (tmp_path / f"{package}.py").write_text(textwrap.dedent(source))
        (info := tmp_path / f"{package}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[tierstore.policies]\n{entry} = {package}:Mine\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.fixture(autouse=True)
def forget_modules(tmp_path):
    yield
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


def test_each_built_in_name_gives_a_new_policy():
    names = "cxl-aware", "frequency", "interleave", "learned", "lru", "oracle", "static"
    assert policy_names() == names
    for name in names:
        assert isinstance(make_policy(name), Policy)
        assert make_policy(name) is not make_policy(name)


def test_objects_and_classes_are_taken_too():
    assert make_policy(policy := Static()) is policy
    assert isinstance(make_policy(Frequency, margin=2), Frequency)


def test_a_package_installed_by_pip_is_found_by_name_and_by_module(tmp_path, monkeypatch):
    need("setuptools")
    (project := tmp_path / "project").mkdir()
    (project / "acme_tiering.py").write_text(textwrap.dedent(SOURCE))
    (project / "pyproject.toml").write_text(
        '[project]\nname = "acme-tiering"\nversion = "1.0"\n'
        '[project.entry-points."tierstore.policies"]\nacme = "acme_tiering:Mine"\n'
    )
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"
    pip = sys.executable, "-m", "pip", "install", *offline
    subprocess.run([*pip, "--target", tmp_path, project], check=True)
    assert "acme" not in policy_names()
    monkeypatch.syspath_prepend(tmp_path)
    assert "acme" in policy_names()
    assert make_policy("acme", size=3).size == 3
    assert make_policy("acme_tiering:Mine").size == 1


def test_a_package_cannot_replace_a_built_in(install):
    install("acme_tiering", "frequency")
    assert type(make_policy("frequency")) is Frequency


def test_a_broken_package_harms_only_its_own_name(install):
    install("acme_broken", "broken", "import a_module_that_is_absent")
    install("acme_tiering", "acme")
    assert make_policy("acme").size == 1
    with pytest.raises(TierStoreError, match=r"'broken' could not be loaded.*is_absent"):
        make_policy("broken")


def test_a_name_that_two_packages_claim_is_refused(install):
    install("acme_one", "acme")
    install("acme_two", "acme")
    with pytest.raises(TierStoreError, match=r"acme_one:Mine.*acme_two:Mine"):
        make_policy("acme")


def test_a_file_runs_once_and_again_after_an_edit(tmp_path):
    path = tmp_path / "with:colon and space" / "json.py"
    path.parent.mkdir()
    path.write_text("\ufeff" + textwrap.dedent(SOURCE), newline="\r\n")
    assert type(make_policy(f"{path}:Mine")) is type(make_policy(f"{path}:Mine"))
    path.write_text(textwrap.dedent(SOURCE).replace("= 1", "= 2"))
    assert make_policy(f"{path}:Mine").size == 2
    assert hasattr(sys.modules["json"], "dumps")


def test_a_file_that_does_not_compile_says_where(tmp_path):
    (tmp_path / "bad.py").write_text("\nclass Mine(:\n")
    with pytest.raises(TierStoreError, match=r"SyntaxError.*bad\.py, line 2"):
        make_policy(f"{tmp_path}/bad.py:Mine")


@pytest.mark.parametrize(
    ("policy", "options", "kind", "message"),
    [
        ("lfu", {}, KeyError, "choose from cxl-aware, frequency"),
        ("frequency", {"margn": 1}, ValueError, "no option 'margn'; it takes half_life, margin"),
        ("static", {"margin": 1}, ValueError, "it takes none"),
        ("absent.py:Mine", {}, FileNotFoundError, "no policy file absent.py"),
        ("mine.py", {}, ValueError, "as in mine.py:Class"),
        ("absent_module:Mine", {}, ValueError, "No module named"),
        ("json:Absent", {}, KeyError, "json has no policy class 'Absent'"),
        ("json:JSONDecoder", {}, TypeError, r"start\(\) and step\(\)"),
        (":", {}, ValueError, "could not be loaded"),
        (None, {}, TypeError, "not a name"),
        (Static(), {"margin": 1}, ValueError, "not with an object"),
    ],
)
def test_mistakes_get_a_clear_error(policy, options, kind, message):
    with pytest.raises(kind, match=message) as caught:
        make_policy(policy, **options)
    assert isinstance(caught.value, TierStoreError)

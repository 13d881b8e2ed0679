"""The public API is what docs/api.md says that it is: a change to either must be deliberate."""

import ast
import functools
import importlib
import inspect
import pkgutil
import re
from collections import Counter

import pytest

import tierstore
from tests.processes import run_python
from tests.support import ROOT, need

PAGE = (ROOT / "docs" / "api.md").read_text()
MODULES = ("hardware", "policies", "ray", "testing", "torch", "traces")
SIGNATURES = re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1].splitlines()


@pytest.mark.parametrize("module", ["tierstore", *(f"tierstore.{name}" for name in MODULES)])
def test_a_module_exports_the_documented_names(module):
    if module in ("tierstore.torch", "tierstore.ray"):
        need(module.removeprefix("tierstore."))
    cells = re.findall(rf"^\| `{re.escape(module)}` \| (.*?) \|", PAGE, re.MULTILINE)
    documented = re.findall(r"`(\w+)`", " ".join(cells))
    imported = importlib.import_module(module)
    assert sorted(imported.__all__) == sorted(documented)
    assert all(hasattr(imported, name) for name in documented)


def test_every_other_module_is_named_as_private():
    def public(package):
        return sorted(m.name for m in pkgutil.iter_modules([package]) if m.name[0] != "_")

    assert public(str(ROOT / "tierstore")) == list(MODULES)
    assert [name for m in MODULES for name in public(str(ROOT / "tierstore" / m))] == []


@pytest.mark.parametrize("documented", SIGNATURES, ids=lambda line: line.partition("(")[0])
def test_a_signature_is_as_documented(documented):
    name = documented.partition("(")[0]
    signature = inspect.signature(functools.reduce(getattr, name.split("."), tierstore))
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    assert f"{name}{inspect.Signature(bare)}".replace("'", '"') == documented


def test_no_two_classes_share_a_name():
    folders = ROOT / "tierstore", ROOT / "policies", ROOT / "traces"
    files = {path.resolve() for folder in folders for path in folder.rglob("*.py")}
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_bytes())))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_a_store_has_no_undocumented_method():
    documented = set(re.findall(r"Store\.(\w+)", PAGE))
    assert {name for name in dir(tierstore.Store) if name[0] != "_"} == documented


@pytest.mark.slow
def test_serving_loads_no_heavy_dependency():
    code = (
        "import sys, numpy, tierstore\n"
        "tierstore.Store({'t': numpy.ones((4, 3), 'f')}).lookup('t', [[1]])\n"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    heavy = "pyarrow safetensors typer rich matplotlib torch ray prometheus_client hypothesis"
    assert set(run_python(code).split()) & set(heavy.split()) == set()

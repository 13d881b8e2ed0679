"""The examples in the README and the docs run, and their links lead somewhere."""

import re
import sys

import pytest

from tests.processes import run
from tests.support import ROOT, need

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"^(?:<!-- (not run|needs): (.*?) -->\n+)?```python\n((?:.*\n)*?)```$", re.MULTILINE
)


def runnable_blocks(page):
    return [block for block in BLOCK.findall(page.read_text()) if block[0] != "not run"]


def examples_of(page):
    """Return a page's examples as one script, having checked for the modules that they need."""
    blocks = runnable_blocks(page)
    for _, modules, _ in blocks:
        for module in modules.replace(",", " ").split():
            need(module)
    return "\n".join(code for _, _, code in blocks)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(runnable_blocks, PAGES)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    script = tmp_path / "examples_of_the_page.py"
    script.write_text(examples_of(page))
    run(sys.executable, script, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []

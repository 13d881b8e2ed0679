"""docs/guide-sizing.md can be followed from top to bottom."""

import re
import shlex

import pytest

from tests.processes import run_here
from tests.support import ROOT

BLOCKS = re.findall(
    r"^```(\w+)\n(.*?)^```$", (ROOT / "docs/guide-sizing.md").read_text(), re.DOTALL | re.MULTILINE
)
# Nothing that the guide quotes depends on these.
QUICKER = {"calibrate": ["--size", "16MiB", "--seconds", "0.02"]}


@pytest.mark.slow
def test_each_step_works_on_the_files_of_those_before_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for language, text in BLOCKS:
        if language == "python":
            exec(text, {})
        elif language == "toml":
            (tmp_path / "tables.toml").write_text(text)
        elif language == "sh":
            for line in text.replace("\\\n", "").splitlines():
                _, command, *arguments = shlex.split(line)
                assert run_here(command, *arguments, *QUICKER.get(command, [])) == 0, line
                printed = capsys.readouterr().out
        else:
            assert printed.startswith(" ".join(text.split()))
    assert "Modelled machine: server" in printed and "tierstore share" in printed
    assert (tmp_path / "plan.html").exists()

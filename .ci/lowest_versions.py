"""Prints pip constraints that pin what users install to the lowest versions that we declare."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for_users = [needs for name, needs in extras.items() if name not in ("test", "lint")]
for needs in (project["dependencies"], *for_users):
    for requirement in needs:
        name, lowest = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
        print(f"{name}=={lowest}")

"""Writes a `Document` as one HTML page that needs no other file, no script and no network."""

import base64
from pathlib import Path

import jinja2

from tierstore._base.files import explained, replacing
from tierstore._planning.reports.document import Document, Grid, printable
from tierstore._planning.reports.plots import Painter


def write_page(document: Document, path: Path) -> None:
    """Write the page. If that fails, an earlier file at `path` is left whole."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters["line"] = printable
    templates.filters["lines"] = lambda text: "\n".join(map(printable, text.split("\n")))
    painter = Painter()
    page = templates.get_template("page.html").render(
        document=document,
        settings=Grid(("setting", "value"), document.settings, text_columns=2),
        draw=lambda chart: base64.b64encode(painter.draw(chart)).decode(),
    )
    with explained(f"cannot write {path}"), replacing(str(path)) as file:
        file.write(page.encode())

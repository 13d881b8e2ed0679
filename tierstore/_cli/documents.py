"""Shows a result: as JSON or as text, and on a page if one was asked for."""

import textwrap
from pathlib import Path

from tierstore._cli import output
from tierstore._planning.reports.document import Document
from tierstore._planning.results import Printable


def show(result: Printable, document: Document, as_json: bool, report: Path | None) -> None:
    """Print the result first, so that a page that cannot be written does not lose it."""
    output.print_warnings(document.warnings)
    if as_json:
        output.print_json(result)
    else:
        _print(document)
    if report is not None:
        from tierstore._planning.reports.page import write_page  # Matplotlib takes a while to load

        write_page(document, report)
        output.print_message(f"Wrote {report}")


def _print(document: Document) -> None:
    _print_prose(document.conclusion, "bold")
    output.print_text()
    for line in document.context:
        _print_prose(line)
    for section in document.sections:
        if section.code is None and section.grid is None:
            continue
        output.print_text()
        _print_prose(section.heading, "bold")
        if section.code is not None:
            output.print_text(section.code)
        if (grid := section.grid) is not None:
            output.print_table(grid.headers, grid.rows, text_columns=grid.text_columns)
        for note in section.notes:
            _print_prose(note, "dim")


def _print_prose(text: str, style: str | None = None) -> None:
    text = output.plain(text)
    if output.out.is_terminal:  # piped text keeps each sentence on one line, for grep
        text = textwrap.fill(text, min(output.out.width, 100), break_on_hyphens=False)
    output.print_text(text, style=style)

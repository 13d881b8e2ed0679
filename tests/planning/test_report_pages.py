import base64
import html.parser
import json
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

from tests.planning.helpers import write_bags
from tierstore._cli.app import run

pytestmark = pytest.mark.slow

NAMES = ["<script>", "[red]", '"><img src=x>', "$\\frac{$", "_under", ":smile:", "表", "[/]"]
CONTROLLING = "a\x1b[31m\x07b"
TAGS = {"html", "head", "meta", "title", "style", "body", "h1", "h2", "p", "pre", "div", "img"}
TAGS |= {"table", "tr", "th", "td", "details", "summary"}


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.plots = set(), [], {}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        assert "href" not in attributes and ("src" in attributes) == (tag == "img")
        if tag == "img":
            image = base64.b64decode(attributes["src"].removeprefix("data:image/svg+xml;base64,"))
            self.plots[attributes["alt"]] = " ".join(ElementTree.fromstring(image).itertext())

    def handle_data(self, text):
        if text.strip():
            self.text.append(text)


@pytest.fixture
def trace(tmp_path):
    random = np.random.default_rng(0)
    # The first names get the most lookups, and so a line in the plot of the busiest tables.
    bags = {
        name: (random.zipf(1.3, (400, 10 - rank)) % 200).tolist()
        for rank, name in enumerate([*NAMES, CONTROLLING])
    }
    return write_bags(tmp_path / "trace.parquet", **bags)


def report(tmp_path, *arguments, status=0):
    path = tmp_path / "page.html"
    assert run([*map(str, arguments), "--report", str(path)]) == status
    return Page(path)


@pytest.mark.parametrize(
    "command", [["analyze"], ["plan", "--batch", 100], ["replay", "--dry", "--batch", 100]]
)
def test_table_names_stay_text(tmp_path, trace, capsys, command):
    page = report(tmp_path, *command, trace)
    printed = "".join(capsys.readouterr())
    assert page.tags <= TAGS
    assert "\x1b" not in printed + "".join(page.text)
    for name in NAMES:
        assert name in "\n".join(page.text)
        if command[0] != "replay":
            assert name in printed or json.dumps(name) in printed


def test_names_stay_text_inside_plots(tmp_path, trace):
    (legend,) = (
        text for alt, text in report(tmp_path, "analyze", trace).plots.items() if "7" in alt
    )
    assert all(name in legend for name in NAMES[:7])


def test_tier_names_stay_text(tmp_path, trace, capsys):
    tiers = "--tier", "<b>=5%", "--tier", "[red]=100%"
    page = report(tmp_path, "replay", trace, "--dry", "--policy", "static", *tiers)
    assert page.tags <= TAGS
    assert "<b>/[red]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "status", "opening"),
    [
        (["replay", "--dry"], 0, "With 5.0% of the model"),
        (["plan", "--price", "dram=8", "--price", "cxl=3"], 0, "This trace is too short"),
        (
            ["plan", "--target", "10%", "--batch", 12, "--policy", "frequency", "--page-rows", 1],
            0,
            "Use 2",
        ),
        (["plan", "--target", "500%", "--page-rows", 1], 1, "No setting"),
    ],
)
def test_the_conclusion_comes_first_and_the_three_plots_follow(
    tmp_path, trace, command, status, opening
):
    page = report(tmp_path, command[0], trace, "--batch", 200, *command[1:], status=status)
    _title, _style, _heading, conclusion, *_ = page.text
    assert conclusion.startswith(opening) and "modelled" in conclusion
    assert sorted(title.split()[0] for title in page.plots) == ["Migrations", "Share", "Throughput"]


def test_a_failed_write_leaves_the_earlier_page(tmp_path, trace, monkeypatch, capsys):
    def full_disk(*_):
        raise OSError("no space")

    path = tmp_path / "page.html"
    path.write_text("earlier")
    monkeypatch.setattr("os.replace", full_disk)
    assert run(["analyze", str(trace), "--report", str(path)]) == 2
    assert "no space" in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir() if file != trace] == ["earlier"]

"""The report, and that users' text stays text there and in a terminal."""

import json
from html.parser import HTMLParser
from pathlib import Path

import attrs
import numpy as np
import pytest

from rudatune import LocalTuner, Tunable, TunableSet, Unsupported
from rudatune.decision import printable
from rudatune.store.files import FileStore
from rudatune.testing import FakeDevice
from tests.cli.running import FIXTURES

MARKUP = [
    '<script>alert(1)</script><img src=x onerror="alert(1)">',
    '"><a href=x>&amp;',
    "[bold red]loud[/bold red][/] :smile: {0}",
    "\x1b[2J\x1b]0;title\x07\x9b31m\u202e\udc80",
]
OWN_TAGS = {
    *("html", "meta", "title", "style", "body", "h1", "h2", "h3", "p", "strong", "nav", "a"),
    *("section", "div", "span", "table", "tr", "th", "td", "details", "summary"),
}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)

    def between(self, first, last):
        start = self.texts.index(first)
        return self.texts[start + 1 : self.texts.index(last, start)]


def test_the_report_shows_winners_gains_losers_failures_and_trials(cli):
    cli("report", FIXTURES / "export_v1.json", "--tuner", "mixed")
    page = Page("rudatune-report.html")
    assert "4.0 times as fast" in page.texts
    wins = page.between("Which candidate wins where", "Candidates that never win")
    assert wins[-4:-1] == ["tiled[size=32]", "1 ms", "4.0x"]
    losers = page.between("Candidates that never win", "Candidates that fail")
    assert {"plain", "tiled[size=16]", "picky", "needs an even length"} <= set(losers)
    assert "tiled[size=32]" not in losers
    failing = page.between("Candidates that fail", "Each decision's trials")
    assert {"broken", "sloppy"} <= set(failing) and "picky" not in failing
    bars = [value for name, value in page.attributes if name == "style"]
    assert bars[-3:] == ["width:100.0%", "width:50.0%", "width:25.0%"]


def test_the_report_needs_nothing_else_and_its_links_lead_somewhere(cli):
    cli("import", FIXTURES / "export_v1.json")
    assert cli("report", "out/page.html").out == "Wrote 4 decisions to out/page.html.\n"
    page = Page("out/page.html")
    links = {value for name, value in page.attributes if name in ("href", "src")}
    assert links and links <= {f"#{value}" for name, value in page.attributes if name == "id"}
    assert "url(" not in "".join(page.texts) and page.tags <= OWN_TAGS


def test_an_empty_store_gives_a_page_that_says_so(cli):
    cli("report", "-o", "page.html")
    assert "No decisions." in Page("page.html").texts


def test_times_of_zero_and_a_decision_with_no_winner_are_shown(cli):
    document = json.loads((FIXTURES / "export_v1.json").read_text())
    document["decisions"][0]["ranking"] = []
    for trial in document["decisions"][1]["trials"]:
        trial["seconds"] = 0
    Path("odd.json").write_text(json.dumps(document))
    assert cli("report", "odd.json", "page.html").status == 0
    assert "none" in Page("page.html").texts
    assert "winner:    none" in cli("show", "odd.json", "--explain").out


@pytest.fixture(params=MARKUP, ids=["script", "attribute", "rich", "escapes"])
def text(request, cache_dir):
    """Stores a decision with this text in every place that an author can put it."""
    text = request.param

    def refuse(x):
        raise Unsupported(text)

    tunables = TunableSet(lambda x: (text,), name=text)
    tunables = tunables.with_(Tunable(text, np.copy)).with_(Tunable("other", refuse))
    LocalTuner(text, text).tune(FakeDevice(text), tunables, (np.ones(3),))
    store = FileStore(cache_dir)  # release 0.1 stored such a key in clear
    store.save(attrs.evolve(next(store.records()), key_text=repr((text,))))
    return text


def test_markup_is_plain_text_in_the_report(cli, text):
    cli("report", "page.html")
    page = Page("page.html")
    assert page.tags <= OWN_TAGS
    assert not [name for name, _ in page.attributes if name.startswith(("on", "src"))]
    assert f"{printable(text)} / {printable(text)}" in page.texts
    assert printable(repr((text,))) in page.texts


@pytest.mark.parametrize("line", ["show", "show --explain", "diff none.json"])
def test_markup_is_plain_text_in_a_terminal(cli, text, line):
    Path("none.json").write_text('{"format": 1, "decisions": []}')
    out = cli(*line.split()).out
    assert out.count(printable(text)) >= 5
    assert out.replace("\n", "").isprintable()

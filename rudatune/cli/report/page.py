"""The report as one page, with no script and nothing to fetch."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from importlib.resources import files

from rudatune.cli.key_columns import in_key_order, key_columns
from rudatune.cli.report.markup import Content, Markup, tag
from rudatune.cli.terminal import counted
from rudatune.decision import explain, format_seconds
from rudatune.results.prediction.accuracy import accuracy_of
from rudatune.results.query import (
    by_group,
    gain_of,
    id_of,
    passes_of,
    seconds_of,
    state_of,
    title_of,
)
from rudatune.results.standings import Standing, standings
from rudatune.store.record import Address, Record

_COLOURS = 8
_HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>rudatune report</title>
"""

Colours = dict[str | None, str]  # the class of each winner


def page(records: Sequence[Record]) -> str:
    groups = by_group(records)
    tuners = counted(len({group.tuner for group in groups}), "tuner")
    summary = f"{counted(len(records), 'decision')} of {tuners}" if records else "No decisions."
    links = [tag("a", title_of(group), href=f"#set-{n}") for n, group in enumerate(groups)]
    body = tag(
        "body",
        tag("h1", "rudatune report"),
        tag("p", summary, class_="faint"),
        tag("nav", links) if len(groups) > 1 else "",
        (
            tag("section", _section(group, in_key_order(members)), id=f"set-{n}")
            for n, (group, members) in enumerate(groups.items())
        ),
    )
    style = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    return f"{_HEAD}<style>\n{style}</style>\n{body}\n</html>\n"


def _section(group: Address, records: list[Record]) -> Iterator[Content]:
    ranked = standings(records)
    winners = [standing for standing in ranked if standing.wins]
    colours: Colours = {standing.name: f"c{n}" for n, standing in enumerate(winners[:_COLOURS])}
    yield tag("h2", " / ".join(filter(None, [group.tuner, group.set_name])))
    version = f"Version {group.version}, on " if group.version else "On "
    yield tag("p", version, group.hardware, class_="faint")
    if "emulated" in group.hardware.lower():
        yield tag("p", "The emulator's times are not a GPU's.", class_="bad")
    if gains := list(filter(None, map(gain_of, records))):
        mean = tag("strong", f"{statistics.geometric_mean(gains):.1f} times as fast")
        yield tag("p", "The winners are ", mean, " as the reference (geometric mean).")
    if accuracy := accuracy_of(records):
        yield tag("p", str(accuracy))
    yield _shares(winners, colours)
    headings, keys = key_columns(records)
    yield tag("h3", "Which candidate wins where")
    yield _winners(records, headings, keys, colours)
    yield tag("h3", "Candidates that never win")
    yield _losers([standing for standing in ranked if not standing.wins])
    yield tag("h3", "Candidates that fail")
    yield _failures([standing for standing in ranked if standing.failures])
    yield tag("h3", "Each decision's trials")
    for record, key in zip(records, keys, strict=True):
        pairs = zip(headings, key, strict=True)
        label = key[0] if headings == ["key"] else ", ".join(f"{h}={v}" for h, v in pairs)
        yield _trials(record, label, colours)


def _shares(winners: list[Standing], colours: Colours) -> Content:
    bars = [
        tag("div", class_=f"bar {colours.get(s.name, '')}", style=f"flex:{s.wins}", title=s.name)
        for s in winners
    ]
    entries = [tag("span", _named(s.name, colours), f": {s.wins}", class_="entry") for s in winners]
    return tag("div", bars, class_="shares"), tag("p", entries, class_="legend")


def _winners(
    records: list[Record], headings: list[str], keys: list[list[str]], colours: Colours
) -> Markup:
    largest = max(gain_of(record) or 0 for record in records)
    rows = []
    for record, key in zip(records, keys, strict=True):
        gain, seconds, state = gain_of(record), seconds_of(record, record.winner), state_of(record)
        link = tag("a", "trials", href=f"#d{record.address.digest}", class_="faint")
        rows.append(
            [
                *(tag("td", cell, class_="short" * (len(cell) < 40)) for cell in key),
                tag("td", _named(record.winner, colours), f" ({state})" if state else ""),
                _number("" if seconds is None else format_seconds(seconds)),
                _number(f"{gain:.1f}x" if gain else ""),
                _bar(gain / largest if gain else None, colours.get(record.winner, "")),
                tag("td", link, class_="short"),
            ]
        )
    return _table([*headings, "winner", ">time", ">gain", "over the reference", ""], rows)


def _losers(losers: list[Standing]) -> Markup:
    rows = [
        [
            tag("td", standing.name),
            _number(str(standing.statuses["ok"])),
            _number(f"{min(standing.ratios):.2f}x" if standing.ratios else ""),
            _number(f"{standing.typical_ratio:.2f}x" if standing.ratios else ""),
            _number(str(standing.statuses["unsupported"])),
            tag("td", (reason for reason, _ in standing.refusals.most_common(1)), class_="faint"),
        ]
        for standing in losers
    ]
    headings = ["candidate", ">ran", ">closest to the winner", ">median", ">refused", "why"]
    return _table(headings, rows)


def _failures(failing: list[Standing]) -> Markup:
    rows = [
        [
            tag("td", standing.name),
            _number(str(standing.statuses["failed"])),
            _number(str(standing.statuses["wrong"])),
            tag("td", (reason for reason, _ in standing.reasons.most_common(1)), class_="bad"),
        ]
        for standing in failing
    ]
    return _table(["candidate", ">failed", ">wrong", "the commonest reason"], rows)


def _trials(record: Record, label: str, colours: Colours) -> Markup:
    """A bar is a speed, so that a slow reference does not flatten the close race."""
    trials = sorted(
        record.trials, key=lambda t: (t.name != record.winner, t.seconds is None, t.seconds)
    )
    fastest = min((trial.seconds for trial in trials if trial.seconds), default=0)
    rows = []
    for trial, (name, status, time, why) in zip(
        trials, explain(record.winner, tuple(trials)), strict=True
    ):
        colour = colours.get(trial.name, "") if trial.name == record.winner else ""
        tone = "bad" if status in ("failed", "wrong") else "faint"
        speed = _bar(fastest / trial.seconds if trial.seconds else None, colour)
        verdict = why if status == "ok" else f"{status}: {why}"
        rows.append([tag("td", name), speed, _number(time), tag("td", verdict, class_=tone)])
    body = tag(
        "div",
        tag("p", f"{id_of(record.address)}: {record.key_text}", class_="faint"),
        _table(["candidate", "speed", ">time", "why"], rows),
        tag("p", f"The winner has passed on: {'; '.join(passes_of(record))}.", class_="faint"),
        class_="trials",
        id=f"d{record.address.digest}",
    )
    return tag("details", tag("summary", label), body, open="open")


def _named(name: str | None, colours: Colours) -> Content:
    return tag("span", class_=f"dot {colours.get(name, '')}"), name or "none"


def _number(text: str) -> Markup:
    return tag("td", text, class_="number")


def _bar(share: float | None, colour: str) -> Markup:
    bar = "" if share is None else tag("div", class_=f"bar {colour}", style=f"width:{share:.1%}")
    return tag("td", bar, class_="chart")


def _table(headings: list[str], rows: list[list[Markup]]) -> Markup:
    """A heading that starts with ">" stands over numbers."""
    if not rows:
        return tag("p", "None.", class_="faint")
    head = (tag("th", h.removeprefix(">"), class_="number" * h.startswith(">")) for h in headings)
    return tag("div", tag("table", tag("tr", head), (tag("tr", r) for r in rows)), class_="scroll")

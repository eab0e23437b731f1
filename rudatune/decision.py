"""What a tuning found."""

from __future__ import annotations

from typing import Any, Literal

import attrs

Status = Literal["ok", "unsupported", "failed", "wrong"]
Source = Literal["tuned", "stored", "shipped", "pinned", "predicted"]


@attrs.frozen
class Trial:
    """How one candidate fared in a tuning.

    Attributes:
        name: The candidate's name.
        status: `"ok"`, `"unsupported"` (it refused), `"failed"` (it raised) or `"wrong"`.
        seconds: The time of one call, and `None` unless it is `"ok"`.
        reason: Why it is not `"ok"`, for people to read.
    """

    name: str
    status: Status
    seconds: float | None = None
    reason: str = ""


@attrs.frozen
class Decision:
    """The winner for one key, with the trials behind it. It prints as a table.

    Attributes:
        key: What the set's key function returned.
        winner: The name of the candidate that answers.
        trials: One for each candidate that was tried.
        finished: False if a budget cut the tuning short. `tune` then carries on.
        source: `"tuned"` in this process, `"stored"`, `"shipped"` or `"pinned"`. Or
            `"predicted"` from other keys: then it has no trials, and is not finished.
    """

    key: Any
    winner: str
    trials: tuple[Trial, ...]
    finished: bool
    source: Source

    def __str__(self) -> str:
        if self.source == "predicted":
            return printable(f"{self.key!r}: {self.winner} (predicted)")
        state = self.source if self.finished else f"{self.source}, unfinished"
        lines = [printable(f"{self.key!r}: {self.winner} ({state})")]
        rows = [("candidate", "status", "time", "why"), *explain(self.winner, self.trials)]
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        for name, status, time, why in rows:
            line = f"  {name:{widths[0]}}  {status:{widths[1]}}  {time:>{widths[2]}}  {why}"
            lines.append(line.rstrip())
        return "\n".join(lines)


def explain(winner: str | None, trials: tuple[Trial, ...]) -> list[tuple[str, str, str, str]]:
    """Per trial, best first: its name, status, time, and why it won or lost, as printable text."""
    best = next((trial.seconds for trial in trials if trial.name == winner), None)
    rows = []
    for trial in sorted(trials, key=lambda t: (t.name != winner, t.seconds is None, t.seconds)):
        verdict = ""
        if trial.name == winner:
            verdict = "winner"
        elif trial.seconds is not None and best:
            ratio = trial.seconds / best
            verdict = f"{ratio:.2f}x the winner's time" if ratio >= 1.005 else "no clear gain"
        time = "" if trial.seconds is None else format_seconds(trial.seconds)
        why = "; ".join(filter(None, [verdict, trial.reason]))
        rows.append((printable(trial.name), str(trial.status), time, printable(why)))
    return rows


def format_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= scale * 0.9995:
            return f"{seconds / scale:.3g} {unit}" if seconds < 999 else f"{seconds:.0f} s"
    return f"{seconds * 1e9:.3g} ns"


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal shows and never obeys them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)

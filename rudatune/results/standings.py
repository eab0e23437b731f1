"""How each candidate fared over the decisions of one set."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

import attrs

from rudatune.results.query import seconds_of
from rudatune.store.record import Record


@attrs.define
class Standing:
    """One candidate's wins, times and failures, summed over many records."""

    name: str
    wins: int = 0
    statuses: Counter[str] = attrs.field(factory=Counter)
    ratios: list[float] = attrs.field(factory=list)  # its time over the winner's, where both ran
    reasons: Counter[str] = attrs.field(factory=Counter)  # of its failures
    refusals: Counter[str] = attrs.field(factory=Counter)

    @property
    def failures(self) -> int:
        return self.statuses["failed"] + self.statuses["wrong"]

    @property
    def typical_ratio(self) -> float | None:
        return statistics.median(self.ratios) if self.ratios else None


def standings(records: Sequence[Record]) -> list[Standing]:
    """The most wins first, and then the closest to winning."""
    found: defaultdict[str, Standing] = defaultdict(lambda: Standing(""))
    for record in records:
        if record.winner is not None:
            found[record.winner].wins += 1
        best = seconds_of(record, record.winner)
        for trial in record.trials:
            standing = found[trial.name]
            standing.statuses[trial.status] += 1
            if trial.seconds is not None and best:
                standing.ratios.append(trial.seconds / best)
            elif trial.status == "unsupported":
                standing.refusals[trial.reason] += 1
            elif trial.status != "ok":
                standing.reasons[trial.reason] += 1
    named = [attrs.evolve(standing, name=name) for name, standing in found.items()]
    return sorted(named, key=lambda s: (-s.wins, not s.ratios, s.typical_ratio or 0, s.name))

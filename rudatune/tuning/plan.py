"""Which candidates one tuning tries, and in what order."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from rudatune.tunable import AnyTunable, Family
from rudatune.tuning.catalog import family_of, guesses, seniority
from rudatune.tuning.history import History
from rudatune.tuning.request import Request
from rudatune.tuning.sources import HEURISTIC


class Plan:
    """The candidates that have no standing trial. The reference comes first, if it is one.

    `widen` asks for more of a space that an earlier tuning finished with, up to `max_trials`.
    """

    def __init__(self, request: Request, history: History, *, widen: bool = False) -> None:
        self._spec = spec = request.spec
        families = [member for member in spec.members.values() if isinstance(member, Family)]
        changed = [
            f for f in families if history.has_changed(f.name) or history.has_changed(HEURISTIC)
        ]
        open_families = changed if history.is_finished and not widen else families
        allowance = request.settings.max_trials
        if allowance is not None and not (history.is_finished and changed):
            allowance -= sum(name not in spec.members for name in history.trials)

        self.listed: list[AnyTunable] = []
        seen = set(history.trials)
        for tunable in itertools.chain([spec.reference], guesses(spec, request.key)):
            if tunable.name in seen:
                continue
            seen.add(tunable.name)
            if family := family_of(spec, tunable):
                if family not in open_families or (allowance is not None and allowance <= 0):
                    continue
                allowance = allowance and allowance - 1
            self.listed.append(tunable)

    def __bool__(self) -> bool:
        return bool(self.listed)

    def __iter__(self) -> Iterator[AnyTunable]:
        return iter(self.listed)

    def references(self, standing: list[AnyTunable]) -> list[AnyTunable]:
        """The reference, then those that may take its place, in the order of registration."""
        others = sorted([*standing, *self.listed], key=lambda each: seniority(self._spec, each))
        return [self._spec.reference, *others]

"""Which candidates one tuning tries, and in what order."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from rudatune.results.history import History
from rudatune.results.request import Request
from rudatune.results.sources import HEURISTIC
from rudatune.space import Positions
from rudatune.tunable import AnyTunable, Family
from rudatune.tuning.select.catalog import family_of, guesses, registration_order
from rudatune.tuning.select.space_search import SpaceSearch, index_in

GUESSES_FIRST = 10  # of a heuristic's, before a search takes over
# Compiles overlap only within a batch, and a search learns only between batches. The width does
# not depend on the number of workers, so that a seed gives the same trials on every machine.
WIDEST_BATCH = 8
FEWEST_BATCHES = 12
RESERVES = 2  # for each place on a shortlist, to take it if a candidate refuses or fails

# A configuration is kept as its space and position, since there may be many. None is all of them.
_Entry = AnyTunable | tuple[Family, int | None]


class Selection:
    """The candidates that `history` has no verdict on. The reference comes first, if it is one.

    Some are `listed`. If the spaces hold more than `max_trials`, a search chooses the rest.
    `widen` asks for more of a space that an earlier tuning finished with. `keep_only`, `omit`,
    `postpone` and `put_first` change the choice, before the tuning starts.
    """

    def __init__(self, request: Request, history: History, *, widen: bool = False) -> None:
        self._spec = spec = request.spec
        self._request, self._history = request, history
        families = [member for member in spec.members.values() if isinstance(member, Family)]
        changed = [
            f for f in families if history.has_changed(f.name) or history.has_changed(HEURISTIC)
        ]
        open_families = changed if history.is_finished and not widen else families
        allowance = request.settings.max_trials or sys.maxsize
        if not (history.is_finished and changed):
            allowance -= sum(name not in spec.members for name in history.trials)

        self._order = self._candidates(open_families if allowance > 0 else [])
        self._pools = self._find_pools()
        earlier = (spec.find(name) for name in history.trials if name not in spec.members)
        self._earlier = [tunable for tunable in earlier if tunable and self._is_pooled(tunable)]
        untried = sum(map(len, self._pools.values())) - len(self._earlier)
        self.is_searched = 0 < allowance < untried
        self.listed = self._list(allowance)
        configurations = sum(family_of(spec, tunable) is not None for tunable in self.listed)
        self._searched = self._left = allowance - configurations if self.is_searched else 0
        self._search: SpaceSearch | None = None
        self._reserves: Iterator[AnyTunable] = iter(())
        self._last_resort: list[AnyTunable] = []  # tried only if nothing on a shortlist works
        self.first_run_counts_from: dict[str, float] = {}  # a longer one serves as a sample too
        self.is_partial = False  # some were postponed
        self.is_shortlisted = bool(history.record and history.record.shortlisted) and not widen
        if self.is_shortlisted and history.is_finished:  # an edit is no reason to race the rest
            self.listed = [each for each in self.listed if self._has_changed(each)]

    def __len__(self) -> int:
        return len(self.listed) + self._searched

    def keep_only(self, names: Iterable[str], size: int) -> None:
        """Try only the reference and the first `size` of `names`, with no search."""
        history, reference = self._history, self._spec.reference.name
        if history.is_finished:
            return
        size = max(0, size - sum(each.name != reference for each in history.passed))
        untried = self._untried(names)
        chosen = list(itertools.islice(untried, size))
        kept = {reference, *(each.name for each in chosen)}
        self._last_resort = [each for each in self.listed if each.name not in kept]
        if self._last_resort or self.is_searched:
            self.listed = [*(each for each in self.listed if each.name == reference), *chosen]
            self._reserves = itertools.islice(untried, RESERVES * size)
            self.is_shortlisted, self.is_searched = True, False
            self._searched = self._left = 0

    def omit(self, names: Collection[str]) -> None:
        """The reference stays, since the others are checked against it."""
        reference = self._spec.reference.name
        self.listed = [t for t in self.listed if t.name == reference or t.name not in names]

    def postpone(self, names: Collection[str]) -> None:
        """Leave these to a later tuning."""
        count = len(self.listed)
        self.omit(names)
        self.is_partial = len(self.listed) < count

    def put_first(self, names: Iterable[str]) -> None:
        """Try these right after the reference. In a search they take the place of later trials."""
        listed = {each.name: each for each in self.listed}
        first = [each for each in self.listed[:1] if each.name == self._spec.reference.name]
        for tunable in self._untried(names):
            if tunable.name in listed:
                first.append(tunable)
            elif self._left and family_of(self._spec, tunable):
                first.append(tunable)
                self._searched = self._left = self._left - 1
        self.listed = list(({each.name: each for each in first} | listed).values())

    def next_batch(self, times: Iterable[tuple[AnyTunable, float | None]]) -> list[AnyTunable]:
        """What to try after `listed`, given the last batch's times. `None` is a failure."""
        if self.is_shortlisted and not self.is_searched:
            return self._replacements(list(times))
        if not self._left:
            return []
        if self._search is None:
            self._search = SpaceSearch(self._pools, self._request.settings.seed)
            times = [*((t, self._history.trials[t.name].seconds) for t in self._earlier), *times]
        for tunable, seconds in times:
            self._search.observe(tunable, seconds)
        width = 1
        if any(family.prepare for family in self._pools):
            width = max(2, min(WIDEST_BATCH, self._searched // FEWEST_BATCHES))
        batch = self._search.suggest(min(width, self._left))
        self._left -= len(batch)
        return batch

    def references(self) -> list[AnyTunable]:
        """The reference, then those that may take its place, in the order of registration."""
        spec, others = self._spec, [*self._history.passed, *self.listed]
        return [spec.reference, *sorted(others, key=lambda each: registration_order(spec, each))]

    def _untried(self, names: Iterable[str]) -> Iterator[AnyTunable]:
        """Those of `names` that this key's tuning could try, and has not."""
        plain = {entry.name for entry in self._order if not isinstance(entry, tuple)}
        for tunable in filter(None, map(self._spec.find, names)):
            is_offered = tunable.name in plain or self._is_pooled(tunable)
            if is_offered and tunable.name not in self._history.trials:
                yield tunable

    def _has_changed(self, tunable: AnyTunable) -> bool:
        history, member = self._history, family_of(self._spec, tunable) or tunable
        return history.has_changed(member.name) or history.has_changed(HEURISTIC)

    def _replacements(self, times: list[tuple[AnyTunable, float | None]]) -> list[AnyTunable]:
        if self._history.passed or any(seconds is not None for _, seconds in times):
            self._last_resort = []
        reference = self._spec.reference.name
        vacant = sum(seconds is None and each.name != reference for each, seconds in times)
        batch = list(itertools.islice(self._reserves, vacant))
        if not batch:
            batch, self._last_resort = self._last_resort, []
        return batch

    def _candidates(self, wanted: list[Family]) -> list[_Entry]:
        """Those worth trying, in order, with configurations only of the `wanted` spaces."""
        spec = self._spec
        found: list[_Entry] = []
        if spec.heuristic is None:
            for member in spec.members.values():
                if not isinstance(member, Family):
                    found.append(member)
                elif member in wanted:
                    found.append((member, None))
            return found
        for tunable in itertools.chain([spec.reference], guesses(spec, self._request.key)):
            if (family := family_of(spec, tunable)) is None:
                found.append(tunable)
            elif family in wanted:
                found.append((family, registration_order(spec, tunable)[1]))
        return found

    def _find_pools(self) -> dict[Family, Positions]:
        chosen: dict[Family, list[int | None]] = {}
        for entry in self._order:
            if isinstance(entry, tuple):
                chosen.setdefault(entry[0], []).append(entry[1])
        return {
            family: family.space._position_array() if None in picks else np.unique(np.array(picks))
            for family, picks in chosen.items()
        }

    def _is_pooled(self, tunable: AnyTunable) -> bool:
        family = family_of(self._spec, tunable)
        return family in self._pools and index_in(self._pools[family], tunable) is not None

    def _list(self, allowance: int) -> list[AnyTunable]:
        """Before a search: the first guesses, one of each space, and all of a small space."""
        small = allowance // (2 * len(self._pools)) if self.is_searched else sys.maxsize
        listed: dict[str, AnyTunable] = {}
        met: set[Family] = set()
        guesses_left = GUESSES_FIRST
        for entry in self._order:
            if not isinstance(entry, tuple):
                if entry.name not in self._history.trials:
                    listed[entry.name] = entry
                continue
            family, position = entry
            pool = self._pools[family]
            if position is None:
                positions = (pool if len(pool) <= small else pool[:1]).tolist()
            else:
                is_wanted = guesses_left > 0 or family not in met or len(pool) <= small
                positions = [position] * is_wanted
                guesses_left -= 1
            met.add(family)
            for tunable in map(family.at, positions):
                is_new = tunable.name not in self._history.trials and tunable.name not in listed
                if is_new and allowance > 0:
                    listed[tunable.name] = tunable
                    allowance -= 1
        return list(listed.values())

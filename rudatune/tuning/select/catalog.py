"""A set's candidates as its heuristic sees them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, overload

from rudatune.errors import Unsupported
from rudatune.results.request import Request
from rudatune.store.record import Record
from rudatune.tunable import AnyTunable, Configured, Family, Tunable
from rudatune.tunable_set import SetSpec

MAX_UNTUNED_CHOICES = 100


class Catalog(Sequence[AnyTunable]):
    """Every candidate, in order. A space's are built only as they are asked for."""

    def __init__(self, spec: SetSpec) -> None:
        self._spec = spec

    def __iter__(self) -> Iterator[AnyTunable]:
        return iter(self._spec)

    def __len__(self) -> int:
        members = self._spec.members.values()
        return sum(len(member.space) if isinstance(member, Family) else 1 for member in members)

    @overload
    def __getitem__(self, index: int) -> AnyTunable: ...
    @overload
    def __getitem__(self, index: slice) -> list[AnyTunable]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            bounds = [index.start or 0, -1 if index.stop is None else index.stop, index.step or 1]
            if min(bounds) >= 0:  # needs no length, so no walk through a whole space
                return list(itertools.islice(self, *bounds))
            return [self[each] for each in range(*index.indices(len(self)))]
        remaining = index + len(self) if index < 0 else index
        for member in self._spec.members.values() if remaining >= 0 else ():
            if remaining == 0:
                return next(iter(member)) if isinstance(member, Family) else member
            if isinstance(member, Family) and remaining < len(member.space):
                return member.at(member.space._positions[remaining])
            remaining -= len(member.space) if isinstance(member, Family) else 1
        raise IndexError(f"the set has no candidate at {index}")


def guesses(spec: SetSpec, key: Any) -> Iterator[AnyTunable]:
    """Those worth trying, best first and each once. With no heuristic: all, in order."""
    if spec.heuristic is None:
        yield from spec
        return
    chosen = spec.heuristic(key, Catalog(spec))
    if chosen is None or isinstance(chosen, Tunable | str):
        raise TypeError(f"a heuristic returns a list of tunables, not {type(chosen).__name__}")
    seen = set()
    for guess in chosen:
        if not isinstance(guess, Tunable):
            raise TypeError(f"a heuristic returns tunables, not {type(guess).__name__}")
        own = guess if family_of(spec, guess) else spec.find(guess.name)
        if own is None:
            raise ValueError(f"the heuristic chose {guess.name!r}, which is not in the set")
        if own.name not in seen:
            seen.add(own.name)
            yield own


def untuned_choices(request: Request, record: Record | None) -> tuple[str, ...]:
    """The heuristic's choices, then the reference. Those that `record` shows broken are omitted."""
    broken = {t.name for t in (record.trials if record else ()) if t.status in ("failed", "wrong")}
    chosen = itertools.islice(guesses(request.spec, request.key), MAX_UNTUNED_CHOICES)
    names = [tunable.name for tunable in chosen if tunable.name not in broken]
    return tuple(dict.fromkeys([*names, request.spec.reference.name]))


def run_untuned(request: Request) -> Any:
    """The result of the first untuned choice that does not refuse."""
    *others, last = filter(None, map(request.spec.find, untuned_choices(request, None)))
    for tunable in others:
        with contextlib.suppress(Unsupported):
            return tunable.fn(*request.inputs)
    return last.fn(*request.inputs)


def family_of(spec: SetSpec, tunable: AnyTunable) -> Family | None:
    fn = tunable.fn
    if isinstance(fn, Configured) and spec.members.get(fn.family.name) is fn.family:
        return None if tunable.name in spec.members else fn.family
    return None


def registration_order(spec: SetSpec, tunable: AnyTunable) -> tuple[int, int]:
    """A sort key: the order in which candidates were added to the set."""
    names, fn = list(spec.members), tunable.fn
    if isinstance(fn, Configured) and family_of(spec, tunable):
        return names.index(fn.family.name), fn.position
    return names.index(tunable.name), 0

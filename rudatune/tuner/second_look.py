"""Racing a stored decision again, since its tuning may have come at a bad moment."""

from __future__ import annotations

import functools
import math

import attrs

from rudatune.locking.tuning_lock import TuningLock
from rudatune.log import log
from rudatune.results.cache import Result, ranked
from rudatune.results.lookup import Results
from rudatune.results.request import Request
from rudatune.store.record import Record
from rudatune.tunable import AnyTunable
from rudatune.tuner.schedule import KeySchedule
from rudatune.tuning.effects.real_run import RealRun
from rudatune.tuning.second_race import SecondRace, race_again
from rudatune.tuning.timing.duel import ROUNDS

CLOSE_ENOUGH = 10.0  # a rival's time over the winner's, which a bad moment could explain
WELL_APART_SECONDS = 10.0  # or in another process
PAUSE_GROWTH = 4


def is_unsettled(request: Request, result: Result) -> bool:
    record = result.record
    is_own = result.source != "shipped" and record.address == request.address
    return is_own and not (record.pinned or record.settled) and bool(_rivals(request, record))


def look_again(
    request: Request,
    results: Results,
    result: Result,
    schedule: KeySchedule,
    credit: float,
    real_run: RealRun,
) -> Record | None:
    """The record after as much of a second race as `credit` pays for, or `None` if that is none."""
    cache = results.cache(request.settings)
    lock = TuningLock(request, cache.store)
    if not (costs := _costs(request, result, schedule, credit)):
        return None

    def race() -> Record | None:
        if not lock.acquire():
            return None
        latest = cache.reload(request.address, request.fallbacks)
        if latest is not result:  # another process has just changed it
            return None
        outcome = race_again(request, result.record, costs, credit, real_run, lock)
        now = request.device._backend.now()
        is_apart = result.raced_at is None or now - result.raced_at >= WELL_APART_SECONDS
        before, schedule.raced = result.record.winner, schedule.raced | outcome.seconds.keys()
        schedule.raced |= outcome.beaten
        record = cache.amend(request, functools.partial(_after, request, outcome, is_apart))
        if record.winner != before:
            log.info("raced %s again: %s replaces %s", str(request), record.winner, before)
            result.raced_at, schedule.race_pause = now, 0.0
        return record

    return lock.releasing_after(race)


def _rivals(request: Request, record: Record) -> list[str]:
    """Those that no later race has yet found slower, the fastest first."""
    seconds = {t.name: t.seconds for t in record.trials if t.seconds is not None}
    winner, *others = [*ranked(request, record)] or [""]
    limit = CLOSE_ENOUGH * seconds.get(winner, 0)
    return [
        name
        for name in others
        if name in seconds
        and name not in record.confirmed
        and name not in request.spec.last_resorts
        if seconds[name] < limit or (record.disturbed and winner in seconds)
    ]


def _costs(
    request: Request, result: Result, schedule: KeySchedule, credit: float
) -> dict[AnyTunable, float]:
    """The winner, and each rival with the credit that its duel needs. Empty if none can be paid."""
    record, spec = result.record, request.spec
    seconds = {t.name: t.seconds for t in record.trials if t.seconds is not None}
    rivals, winner = _rivals(request, record), spec.find(result.winner_in(request) or "")
    age = math.inf if result.raced_at is None else request.device._backend.now() - result.raced_at
    if schedule.raced.issuperset(rivals):  # and it came too soon to settle anything
        schedule.raced, schedule.race_pause = set(), min(PAUSE_GROWTH * age, WELL_APART_SECONDS)
    if winner is None or age < schedule.race_pause:
        return {}
    # A disturbed race goes first, so it needs no credit in reserve for the rounds of a long duel.
    reserve = 0.0 if record.disturbed else 2 * ROUNDS * seconds[winner.name]
    costs = {winner: 0.0}
    for rival in filter(None, map(spec.find, rivals)):
        must_compile = result.source != "tuned" and rival.prepare is None
        cost = 2 * seconds[rival.name] + must_compile * record.compile_seconds.get(rival.name, 0)
        cost = min(cost, 2 * CLOSE_ENOUGH * seconds[winner.name]) if record.disturbed else cost
        if rival.name not in schedule.raced and 4 * seconds[winner.name] + cost + reserve <= credit:
            costs[rival] = cost + reserve
    return costs if len(costs) > 1 else {}


def _after(request: Request, race: SecondRace, is_apart: bool, record: Record) -> Record:
    if race.winner not in record.ranking or record.pinned:
        return record
    if race.was_disturbed and not record.disturbed:  # it is weaker evidence than the first
        return record
    if race.winner != next(ranked(request, record)):
        trials = [
            attrs.evolve(t, seconds=float(f"{race.seconds[t.name]:.6g}"))
            if t.name in race.seconds and t.seconds is not None
            else t
            for t in record.trials
        ]
        seconds = {trial.name: trial.seconds or 0 for trial in trials}
        ranking = sorted(
            record.ranking, key=lambda name: (name != race.winner, seconds.get(name, 0))
        )
        return attrs.evolve(record, trials=tuple(trials), ranking=tuple(ranking), confirmed=())
    if race.was_disturbed or not is_apart:
        return record
    record = attrs.evolve(record, confirmed=(*record.confirmed, *sorted(race.beaten)))
    if _rivals(request, record):
        return record
    return attrs.evolve(record, confirmed=(), settled=True, disturbed=False)

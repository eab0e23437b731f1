"""Racing a stored winner again, against one rival at a time, for as long as a budget lasts."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from rudatune.results.evidence import Evidence
from rudatune.results.request import Request
from rudatune.store.record import Cause, Record
from rudatune.tunable import AnyTunable
from rudatune.tuning.budget import Budget
from rudatune.tuning.effects.no_trace import leaving_no_trace
from rudatune.tuning.effects.real_run import RealRun, set_up
from rudatune.tuning.progress import Monitor
from rudatune.tuning.timing.duel import duel
from rudatune.tuning.trial.checked_run import CheckedRuns
from rudatune.tuning.trial.failures import ContextLost, Disqualified
from rudatune.tuning.trial.rotation import timed_copies
from rudatune.tuning.trial.runner import Runner
from rudatune.tuning.trial.trials import trial_inputs


class SecondRace(NamedTuple):
    winner: str
    seconds: dict[str, float]  # of those that were timed
    beaten: set[str]  # clearly no faster than the winner, or unable to run
    was_disturbed: bool


def race_again(
    request: Request,
    record: Record,
    costs: Mapping[AnyTunable, float],
    seconds: float,
    real_run: RealRun,
    monitor: Monitor,
) -> SecondRace:
    """`costs` has the winner and then each rival, with the budget that its duel needs.

    No result is compared: all have passed for this key, and a new winner is checked like any other.

    Raises:
        NotTunable, MemoryError, ContextLost: As in a tuning.
    """
    backend, (winner, *rivals) = request.device._backend, costs
    budget = Budget(backend.now, seconds)
    copies, _ = set_up(request, trial_inputs(request, monitor), real_run)
    stopwatch = backend.stopwatch(request.stream, request.inputs, request.settings.cold_cache)
    times, beaten = dict[str, float](), set[str]()
    with leaving_no_trace(request.address, real_run.generators) as generators, stopwatch as clock:
        runner, evidence = (
            Runner(clock, monitor, request, generators),
            Evidence(request, record),
        )
        runner.copy_orders = {each.name: evidence.copy_orders(each.name) for each in costs}
        runs = CheckedRuns(request, runner, copies, only_to_time=True)
        sample = functools.partial(runner.sample, copies=timed_copies(request, copies))
        for tunable in [winner, *rivals]:
            if len(times) > 1 and budget.elapsed + costs[tunable] > seconds:
                break
            try:
                first_run = runs.run(tunable).seconds
                if tunable is winner:
                    times[winner.name] = statistics.median(sample(winner) for _ in range(3))
                    continue
                pair = (functools.partial(sample, each) for each in (tunable, winner))
                outcome = duel(next(pair), next(pair), times[winner.name], first_run)
            except Disqualified as failure:
                if failure.cause is Cause.CONTEXT_LOST:
                    raise ContextLost(tunable.name, failure) from None
                if tunable is winner:
                    break
                beaten.add(tunable.name)
                continue
            times[tunable.name] = outcome.rival_seconds
            if outcome.is_conclusive:
                beaten.add((winner if outcome.rival_wins else tunable).name)
            winner = tunable if outcome.rival_wins else winner
        copies.put_back()
        runner.finish()
    return SecondRace(winner.name, times, beaten, runner.was_disturbed)

"""Whether one rival is clearly faster than a stored winner: the policy alone, on given samples."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import NamedTuple

LEAST_GAIN = 1.03
ROUNDS, LOSSES_ALLOWED = 12, 1  # so an equal rival wins one duel in 300 at most, however noisy
LARGE_GAIN, ROUNDS_FOR_A_LARGE_GAIN = 1.5, 4
HOPELESS_RATIO = 1.3


class Duel(NamedTuple):
    rival_wins: bool
    is_conclusive: bool  # else the rival seemed faster, but not clearly
    rival_seconds: float


def duel(
    sample_rival: Callable[[], float],
    sample_winner: Callable[[], float],
    winner_seconds: float,
    first_run: float,
) -> Duel:
    """`winner_seconds` was measured before the rival's `first_run`.

    It caps the winner's later samples, which threads that the rival leaves spinning may slow.
    """
    samples: list[float] = []
    gains: list[float] = []
    while len(gains) < ROUNDS:
        samples.append(max(sample_rival(), 1e-12))
        if not gains and min(first_run, *samples) > HOPELESS_RATIO * winner_seconds:
            return Duel(False, True, min(first_run, *samples))
        is_behind = samples[-1] * LEAST_GAIN > winner_seconds
        gains.append(0 if is_behind else min(sample_winner(), winner_seconds) / samples[-1])
        if sum(gain <= LEAST_GAIN for gain in gains) > LOSSES_ALLOWED:
            return Duel(False, statistics.median(gains) <= LEAST_GAIN, statistics.median(samples))
        if len(gains) >= ROUNDS_FOR_A_LARGE_GAIN and min(gains) > LARGE_GAIN:
            break
    return Duel(True, True, statistics.median(samples))

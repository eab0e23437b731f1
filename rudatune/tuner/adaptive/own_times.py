"""Correcting a key's guess by what its own checks and calls have shown."""

from __future__ import annotations

import math

from rudatune.tuner.adaptive.budget import KeyUse

SLOWER_IN_A_CHECK = 1.1  # both ran on the same call there
CLEARLY_SLOWER = 2.0  # the calls of one key differ too, so a smaller ratio shows nothing


def by_own_times(names: tuple[str, ...], reference: str, use: KeyUse) -> tuple[str, ...]:
    """`names` as other keys rank them, in the order in which they are to answer this one."""
    if use.checked:
        names = _by_checks(names, reference, use.checked)
    timed = [name for name in names if name in use.times]
    first = next((name for name in names if name not in use.refused), None)
    if first in timed:
        fastest = min(timed, key=use.times.__getitem__)
        if use.times[first] > CLEARLY_SLOWER * use.times[fastest]:
            return tuple(dict.fromkeys([fastest, *names]))
    return names


def _by_checks(names: tuple[str, ...], reference: str, ratios: dict[str, float]) -> tuple[str, ...]:
    """A check shows on which side of the reference a guess belongs.

    After one that was slower, other keys evidently say little about this one. Their further guesses
    are left to a tuning.
    """
    is_misled = any(SLOWER_IN_A_CHECK < ratio < math.inf for ratio in ratios.values())
    at = names.index(reference) if reference in names and not is_misled else 0
    faster = sorted((name for name in ratios if ratios[name] < 1), key=ratios.__getitem__)
    merged = dict.fromkeys([*names[:at], *faster, reference, *names[at:]])
    return tuple(sorted(merged, key=lambda name: ratios.get(name, 0) > SLOWER_IN_A_CHECK))

"""What one tuning is to do."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import attrs

from rudatune.results.history import History
from rudatune.results.request import Request
from rudatune.tuning.select.selection import Selection
from rudatune.tuning.timing.race import Policy


@attrs.frozen(eq=False, kw_only=True)
class TuningPlan:
    """`request` has the settings for the tuning, such as its budget."""

    request: Request
    is_enough: Callable[[Request], bool]  # the key has a result now, so there is nothing to do
    narrow: Callable[[Selection, History], object]  # chooses among the candidates
    patience: float  # how many seconds to wait for a holder of the lock that shows no progress
    policy: Policy | None = None  # of the race, if not the preset's
    force: bool = False  # discard what is known
    widen: bool = False  # try more of a space that an earlier tuning finished with
    is_made_up: bool = (
        False  # the inputs come from a description, so passing on them proves nothing
    )
    has_strict_budget: bool = False
    prepared: Mapping[str, float] = attrs.field(factory=dict)  # already, with the time each took

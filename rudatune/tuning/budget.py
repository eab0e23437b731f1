"""The time that one tuning may take."""

from __future__ import annotations

from collections.abc import Callable


class Budget:
    """Counts from its creation, on the device's clock. `seconds=None` is no limit.

    A tuning that carries on from an earlier one always times one more candidate, so that it gets
    somewhere. Under a strict budget it may stop after that candidate's first run.
    """

    def __init__(
        self, clock: Callable[[], float], seconds: float | None, *, is_strict: bool = False
    ) -> None:
        self._clock, self._started = clock, clock()
        self.seconds, self.is_strict = seconds, is_strict

    @property
    def elapsed(self) -> float:
        return self._clock() - self._started

    @property
    def is_spent(self) -> bool:
        return self.seconds is not None and self.elapsed >= self.seconds

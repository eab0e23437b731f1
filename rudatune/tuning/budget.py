"""The time that one tuning may take."""

from __future__ import annotations

from collections.abc import Callable


class Budget:
    """Counts from its creation, on the device's clock. `seconds=None` is no limit."""

    def __init__(self, clock: Callable[[], float], seconds: float | None) -> None:
        self._clock, self._started = clock, clock()
        self.seconds = seconds

    @property
    def elapsed(self) -> float:
        return self._clock() - self._started

    @property
    def is_spent(self) -> bool:
        return self.seconds is not None and self.elapsed >= self.seconds

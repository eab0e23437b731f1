"""A device whose clock the candidates themselves advance."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from rudatune.devices.device import CallTimer, Device, HostCallTimer, Stopwatch


class FakeDevice(Device):
    """A host device with a scripted clock. Samples and budgets read this clock alone.

    A candidate calls `device.spend(seconds)`, and a sample is one call.

    Args:
        name: Devices of one name are one model, and share results.
        toolchain: Another value acts as a new driver would.

    Example:
        >>> device = FakeDevice()
        >>> device.spend(1.5)
        >>> device.now
        1.5
    """

    def __init__(self, name: str = "fake", *, toolchain: str = "") -> None:
        self._clock = _ScriptedClock()
        super().__init__(
            kind="cpu",
            index=0,
            name=name,
            arch="fake",
            properties={},
            backend=_FakeBackend(name, toolchain, self._clock),
        )

    @property
    def now(self) -> float:
        """The total of all that was spent."""
        return self._clock.total

    def spend(self, seconds: float) -> None:
        """Advance the clock.

        Args:
            seconds: By how much.

        Raises:
            ValueError: It is negative or not finite.
        """
        if not 0 <= seconds < math.inf:
            raise ValueError(f"a device spends a finite time of 0 or more, not {seconds!r}")
        self._clock.total += float(seconds)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"FakeDevice({self.name!r})"


class _ScriptedClock(Stopwatch):
    def __init__(self) -> None:
        self.total = 0.0

    def now(self) -> float:
        return self.total

    def run(self, call: Callable[[], Any]) -> tuple[Any, float]:
        start = self.total
        return call(), float(f"{self.total - start:.10g}")  # without the rounding of the total

    def time(self, call: Callable[[], Any]) -> float:
        return self.run(call)[1]

    def calls_per_sample(self, seconds: float) -> int:
        return 1


class _FakeBackend:
    def __init__(self, name: str, toolchain: str, clock: _ScriptedClock) -> None:
        self.unit = f"fake:{name}"
        self.toolchain = toolchain
        self._name = name
        self._clock = clock

    def hardware(self, threads: int) -> str:
        return self._name

    def is_capturing(self, stream: object, inputs: Sequence[Any]) -> bool:
        return False

    def now(self) -> float:
        return self._clock.total

    def timer(self) -> CallTimer:
        return HostCallTimer(self._clock.now)

    def stopwatch(
        self, stream: object, inputs: Sequence[Any], cold_cache: bool | None
    ) -> contextlib.AbstractContextManager[Stopwatch]:
        return contextlib.nullcontext(self._clock)

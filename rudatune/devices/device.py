"""A device, and what the tuner needs from one: an identity and a stopwatch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, Protocol

GPU_KINDS = ("cuda", "xpu", "mps")  # as PyTorch names them. Its "cuda" is ROCm too.


class Stopwatch(Protocol):
    """Runs and times the calls of one tuning."""

    def now(self) -> float:
        """Seconds on the clock that budgets read."""

    def run(self, call: Callable[[], Any]) -> tuple[Any, float]:
        """A first run, to its end on the device: the result, and a time that may hold a compile."""

    def time(self, call: Callable[[], Any]) -> float:
        """The device's time for one call, in seconds."""

    def calls_per_sample(self, seconds: float) -> int:
        """How many calls of about this length make one steady sample."""

    def has_busy_threads(self) -> bool:
        """Whether an earlier call left threads spinning, which would slow the next."""
        return False

    def wait_for_idle_threads(self) -> None:
        """Wait, for a bounded time, until there are none."""
        return

    def seconds_waited(self) -> float:
        """A total that rises while this thread is ready to run, and has no core."""
        return 0.0

    def why_lost(self) -> str | None:
        """After an error: why the device can no longer be used, or `None` if it still can."""
        return None


class CallTimer(Protocol):
    """Times the caller's own calls of one key, and never makes the caller wait for that."""

    def run(
        self, fn: Callable[..., Any], inputs: Sequence[Any], stream: object
    ) -> tuple[Any, float | None]:
        """The result, and the time of this call or a recent one. `None` if none is known yet."""


class HostCallTimer:
    """For a device whose work is done when a call returns."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock

    def run(
        self, fn: Callable[..., Any], inputs: Sequence[Any], stream: object
    ) -> tuple[Any, float | None]:
        started = self._clock()
        return fn(*inputs), self._clock() - started


class Backend(Protocol):
    """The part of a device that only the tuner sees."""

    @property
    def unit(self) -> str:
        """Names the physical device within this machine. One tuning runs on it at a time."""

    @property
    def toolchain(self) -> str:
        """Driver and compiler versions. A change makes stored results stale."""

    def hardware(self, threads: int) -> str:
        """The model that results belong to. Devices with equal models share them."""

    def is_capturing(self, stream: object, inputs: Sequence[Any]) -> bool:
        """Whether work on the caller's stream is being recorded into a graph, and not run."""

    def now(self) -> float:
        """Seconds on the clock that budgets read."""

    def timer(self) -> CallTimer: ...

    def stopwatch(
        self, stream: object, inputs: Sequence[Any], cold_cache: bool | None
    ) -> AbstractContextManager[Stopwatch]:
        """A stopwatch on the caller's stream; `None` is the current one of the inputs' library."""


def gpu_model(name: str, arch: str, multiprocessors: int) -> str:
    """A partition of a GPU, or a cut-down one, can have the name of the whole."""
    return f"{name}, {arch}, {multiprocessors} multiprocessors"


class Device:
    """A CPU or a GPU. Get one from `get_device`. Not for constructing or subclassing."""

    def __init__(
        self,
        *,
        kind: str,
        index: int,
        name: str,
        arch: str,
        properties: Mapping[str, Any],
        backend: Backend,
        is_timed: bool = True,
    ) -> None:
        self._kind, self._index, self._name, self._arch = kind, index, name, arch
        self._properties = dict(properties)
        self._backend, self._is_timed = backend, is_timed

    @property
    def kind(self) -> str:
        """`"cpu"`, `"cuda"`, or PyTorch's name for another device, such as `"xpu"`."""
        return self._kind

    @property
    def index(self) -> int:
        """The GPU's ordinal, and 0 for the CPU."""
        return self._index

    @property
    def name(self) -> str:
        """The maker's name for the model."""
        return self._name

    @property
    def arch(self) -> str:
        """The instruction set, such as `"sm_90"` or `"x86_64-avx2"`."""
        return self._arch

    @property
    def properties(self) -> Mapping[str, Any]:
        """Sizes and limits, for heuristics to read."""
        return MappingProxyType(self._properties)

    def __str__(self) -> str:
        return "cpu" if self._kind == "cpu" else f"{self._kind}:{self._index}"

    def __repr__(self) -> str:
        return f"<Device {self}: {self._name}, {self._arch}>"

"""Any GPU that PyTorch has, through PyTorch alone: CUDA without the extra, ROCm, XPU and MPS."""

from __future__ import annotations

import contextlib
import math
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from rudatune.devices.arrays import stream_handle
from rudatune.devices.arrays.torch_arrays import TORCH_GPU, using_stream
from rudatune.devices.device import CallTimer, Device, HostCallTimer, Stopwatch, gpu_model
from rudatune.devices.gpu_stopwatch import TICK_SECONDS, GpuStopwatch, may_wait_for_every_stream
from rudatune.devices.toolchain import installed_versions

SMALLEST_FLUSH_BYTES = 64 << 20  # a fill must take the GPU longer than its launch takes the host
WAKE_UP_SECONDS = 100e-6  # for the host to see that the device is idle, and record an event

_PROPERTIES = {  # PyTorch's names for CUDA and ROCm, then for XPU
    "multiprocessors": ("multi_processor_count", "gpu_subslice_count"),
    "warp_size": ("warp_size",),
    "max_threads_per_block": ("max_threads_per_block", "max_work_group_size"),
    "max_threads_per_multiprocessor": ("max_threads_per_multi_processor",),
    "registers_per_multiprocessor": ("regs_per_multiprocessor",),
    "shared_bytes_per_block": ("shared_memory_per_block_optin", "local_mem_size"),
    "shared_bytes_per_multiprocessor": ("shared_memory_per_multiprocessor",),
    "last_level_cache_bytes": ("L2_cache_size", "last_level_cache_size"),
    "memory_bytes": ("total_memory",),
}


def open_torch_gpu(kind: str, index: int) -> Device | None:
    """`None` if PyTorch has no GPU of that kind."""
    module = getattr(torch, kind)
    if not module.is_available():
        return None
    if index >= (count := module.device_count()):
        raise ValueError(f"there is no {kind}:{index}: this machine has {count} such device(s)")
    if kind == "mps":
        name, arch, unit = torch.backends.mps.get_name(), "metal", kind
        properties = {"multiprocessors": torch.backends.mps.get_core_count()}
        runtime = f"macOS {platform.mac_ver()[0]}"
    else:
        found = module.get_device_properties(index)
        name, unit = found.name, f"{kind}-{str(found.uuid).replace('-', '')}"
        properties = {
            key: getattr(found, theirs)
            for key, names in _PROPERTIES.items()
            for theirs in names
            if hasattr(found, theirs)
        }
        if kind == "xpu":
            arch, runtime = f"xpu-{found.device_id:x}", f"driver {found.driver_version}"
        elif torch.version.hip:  # such as gfx942:sramecc+:xnack-
            arch, runtime = found.gcnArchName.partition(":")[0], f"hip {torch.version.hip}"
        else:
            arch, runtime = f"sm_{found.major}{found.minor}", f"cuda {torch.version.cuda}"
            properties["compute_capability"] = found.major, found.minor
    backend = TorchBackend(
        torch.device(kind, index),
        unit=unit,
        model=gpu_model(name, arch, properties["multiprocessors"]),
        toolchain=f"{runtime}, {installed_versions('torch', 'triton')}",
        flush_bytes=max(2 * properties.get("last_level_cache_bytes", 0), SMALLEST_FLUSH_BYTES),
    )
    return Device(
        kind=kind, index=index, name=name, arch=arch, properties=properties, backend=backend
    )


class TorchBackend:
    """MPS's events are stamped on the host, and can hang, so MPS is timed by the host's clock."""

    def __init__(self, place: Any, unit: str, model: str, toolchain: str, flush_bytes: int) -> None:
        self.place, self.unit, self.toolchain = place, unit, toolchain
        self.module, self.has_events = getattr(torch, place.type), place.type != "mps"
        self._model, self._flush_bytes = model, flush_bytes

    def hardware(self, threads: int) -> str:
        return self._model

    def is_capturing(self, stream: object, inputs: Sequence[Any]) -> bool:
        if not hasattr(self.module, "is_current_stream_capturing"):
            return False
        with self.module.device(self.place), using_stream(self.place, stream_handle(stream)):
            return bool(self.module.is_current_stream_capturing())

    def now(self) -> float:
        return time.perf_counter()

    def timer(self) -> CallTimer:
        return _EventCallTimer(self) if self.has_events else HostCallTimer(time.perf_counter)

    @contextlib.contextmanager
    def stopwatch(
        self, stream: object, inputs: Sequence[Any], cold_cache: bool | None
    ) -> Iterator[Stopwatch]:
        flush_bytes = 0 if cold_cache is False else self._flush_bytes
        yield _TorchStopwatch(self, stream_handle(stream), flush_bytes)

    def record(self, stream: object) -> Any:
        """A new event, on that stream or else the device's current one."""
        event = self.module.Event(enable_timing=True)
        with using_stream(self.place, stream_handle(stream)):
            event.record(self.module.current_stream(self.place))
        return event


class _TorchStopwatch(GpuStopwatch):
    """PyTorch has no public kernel that only waits, so fills of the flush buffer are the delay.

    Without events or that buffer, or once a candidate has put nothing on the call's stream, calls
    are timed by the host's clock, up to the end of all work on the device.
    """

    def __init__(self, backend: TorchBackend, stream: int | None, flush_bytes: int) -> None:
        super().__init__()
        self._backend, self._stream = backend, stream
        self._wait()  # a fault in the caller's earlier work must not be blamed on a candidate
        self._buffer = TORCH_GPU.allocate(torch.empty(0, device=backend.place), flush_bytes, stream)
        self._uses_events = backend.has_events and flush_bytes > 0
        if self._uses_events:
            self._fill(4)  # the events below wait behind these, and so do not count the host
            before, start = backend.record(stream), backend.record(stream)
            self._fill(1)
            (end := backend.record(stream)).synchronize()
            self._empty_seconds = _between(before, start)
            self._fill_seconds = max(_between(start, end), 20 * TICK_SECONDS)

    def time(self, call: Callable[[], Any]) -> float:
        if self._uses_events:
            return super().time(call)
        self._fill(1)
        return self.run(call)[1]

    def why_lost(self) -> str | None:
        """Only the error of a lost device is raised twice in a row."""
        with contextlib.suppress(RuntimeError):
            self._wait()
        try:
            self._wait()
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        return None

    def _wait(self) -> None:
        if not self._backend.has_events:
            self._backend.module.synchronize()
        elif may_wait_for_every_stream():
            self._backend.module.synchronize(self._backend.place)
        else:
            self._backend.record(self._stream).synchronize()

    def _delay(self, seconds: float) -> None:
        self._fill(math.ceil(seconds / self._fill_seconds))

    def _flush_cache(self) -> None:
        """The delay does it. Another stream's work can start from here."""
        self._before_delay = self._backend.record(self._stream)

    def _record_start(self) -> None:
        self._start = self._backend.record(self._stream)

    def _record_end(self) -> None:
        self._end = self._backend.record(self._stream)

    def _elapsed(self) -> float:
        """Work on another stream may overlap the delay, so where there is any, that counts too."""
        self._wait()
        (idle := self._backend.record(self._stream)).synchronize()
        own = _between(self._start, self._end)
        self._uses_events = own > self._empty_seconds + TICK_SECONDS
        if self._uses_events and _between(self._end, idle) < WAKE_UP_SECONDS:
            return own
        return _between(self._before_delay, idle)

    def _fill(self, count: int) -> None:
        with using_stream(self._backend.place, self._stream):
            for _ in range(count):
                self._buffer.zero_()


class _EventCallTimer:
    """Puts a pair of events around a call, and reads them at a later call, once they are done."""

    def __init__(self, backend: TorchBackend) -> None:
        self._backend = backend
        self._pending: tuple[Any, Any] | None = None
        self._seconds: float | None = None

    def run(
        self, fn: Callable[..., Any], inputs: Sequence[Any], stream: object
    ) -> tuple[Any, float | None]:
        if self._backend.is_capturing(stream, inputs):
            return fn(*inputs), None
        if pending := self._pending:
            if not pending[1].query():
                return fn(*inputs), self._seconds
            self._pending, self._seconds = None, _between(*pending)
        start, result = self._backend.record(stream), fn(*inputs)
        self._pending = start, self._backend.record(stream)
        return result, self._seconds


def _between(first: Any, second: Any) -> float:
    return float(first.elapsed_time(second)) * 1e-3

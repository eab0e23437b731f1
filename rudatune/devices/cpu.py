"""The host's processor: its identity and its limits."""

from __future__ import annotations

import contextlib
import importlib
import platform
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rudatune.cores import usable_cores
from rudatune.devices.cpu_stopwatch import CpuStopwatch
from rudatune.devices.device import CallTimer, Device, HostCallTimer, Stopwatch
from rudatune.devices.toolchain import installed_versions

ASSUMED_CACHE_BYTES = 32 << 20


class CpuBackend:
    unit = "cpu"

    def __init__(self, model: str) -> None:
        self._model = model

    @property
    def toolchain(self) -> str:
        return installed_versions("numba", "llvmlite", "numpy")

    def hardware(self, threads: int) -> str:
        return f"{self._model}, {threads} thread{'s' * (threads > 1)}"

    def is_capturing(self, stream: object, inputs: Sequence[Any]) -> bool:
        return False

    def now(self) -> float:
        return time.perf_counter()

    def timer(self) -> CallTimer:
        return HostCallTimer(time.perf_counter)

    def stopwatch(
        self, stream: object, inputs: Sequence[Any], cold_cache: bool | None
    ) -> contextlib.AbstractContextManager[Stopwatch]:
        return contextlib.nullcontext(CpuStopwatch())


def open_cpu() -> Device:
    name = _model_name()
    machine = platform.machine().lower()
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    extension, vector_bytes = _vector_extension(machine)
    arch = f"{machine}-{extension}" if extension else machine
    return Device(
        kind="cpu",
        index=0,
        name=name,
        arch=arch,
        properties={
            "cores": usable_cores(),
            "vector_bytes": vector_bytes,
            "last_level_cache_bytes": _last_level_cache_bytes(),
        },
        backend=CpuBackend(f"{name}, {arch}"),
    )


def _model_name() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True, timeout=5).strip()
        first_core = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
        pairs = (line.partition(":") for line in first_core.splitlines())
        fields = {name.strip(): " ".join(value.split()) for name, _, value in pairs}
        if "model name" in fields and "cpu family" in fields:
            # Cloud hosts give several generations one name, so the numbers are part of it.
            return f"{fields['model name']} ({fields['cpu family']}/{fields.get('model', '?')})"
        if "CPU part" in fields:
            return f"Arm {fields.get('CPU implementer', '?')}/{fields['CPU part']}"
    return platform.processor() or platform.machine()


def _vector_extension(machine: str) -> tuple[str, int]:
    if machine == "aarch64":
        return "neon", 16
    if machine != "x86_64":
        return "", 16
    numpy_core = importlib.import_module("numpy._core._multiarray_umath")
    features = getattr(numpy_core, "__cpu_features__", {})
    if features.get("AVX512F"):
        return "avx512", 64
    return ("avx2", 32) if features.get("AVX2") else ("sse", 16)


def _last_level_cache_bytes() -> int:
    sizes = []
    for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(path.read_text().strip().removesuffix("K")) << 10)
    return max(sizes, default=ASSUMED_CACHE_BYTES)

"""The host's processor: its identity and its limits."""

from __future__ import annotations

import contextlib
import os
import platform
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rudatune.cores import usable_cores
from rudatune.devices.cpu_stopwatch import CpuStopwatch
from rudatune.devices.device import CallTimer, Device, HostCallTimer, Stopwatch
from rudatune.devices.toolchain import installed_versions

ASSUMED_CACHE_BYTES = 32 << 20
WITHOUT_JIT = ", no JIT"  # in the hardware's name, under NUMBA_DISABLE_JIT

_VECTOR_BYTES = {"avx512": 64, "avx2": 32}
_AVX2_LIMITS = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")


class CpuBackend:
    unit = "cpu"

    def __init__(self, model: str, unrestricted: CpuBackend | None = None) -> None:
        self._model = model
        self.unrestricted = unrestricted or self  # as it is where no variable limits the process

    @property
    def toolchain(self) -> str:
        return installed_versions("numba", "llvmlite", "numpy")

    def hardware(self, threads: int) -> str:
        # A candidate may launch emulated kernels, whose times say nothing about this machine.
        is_emulated = "_RUDATUNE_EMULATOR" in os.environ and self is not self.unrestricted
        return f"{'Emulated ' * is_emulated}{self._model}, {threads} thread{'s' * (threads > 1)}"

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
    widest = _vector_extension(machine)
    usable = _usable_extension(widest)
    host_arch, arch = (f"{machine}-{each}" if each else machine for each in (widest, usable))
    is_jit_off = os.environ.get("NUMBA_DISABLE_JIT", "").strip().lstrip("0").isdecimal()
    model = f"{name}, {arch}{WITHOUT_JIT * is_jit_off}"
    return Device(
        kind="cpu",
        index=0,
        name=name,
        arch=arch,
        properties={
            "cores": usable_cores(),
            "vector_bytes": _VECTOR_BYTES.get(usable, 16),
            "last_level_cache_bytes": _last_level_cache_bytes(),
        },
        backend=CpuBackend(model, CpuBackend(f"{name}, {host_arch}")),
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


def _vector_extension(machine: str) -> str:
    if machine != "x86_64":
        return "neon" if machine == "aarch64" else ""
    simd = np.show_config(mode="dicts").get("SIMD Extensions", {})
    features = {*simd.get("baseline", ()), *simd.get("found", ())}
    if features & {"AVX512F", "X86_V4"}:  # the second name is that of NumPy 2.4 and later
        return "avx512"
    return "avx2" if features & {"AVX2", "X86_V3"} else "sse"


def _usable_extension(widest: str) -> str:
    """`widest`, unless the environment limits Numba or PyTorch. Numba is slow to import and ask."""
    if widest not in _VECTOR_BYTES:
        return widest
    is_generic = os.environ.get("NUMBA_CPU_NAME", "").lower() == "generic"
    default = "" if is_generic or os.environ.get("NUMBA_ENABLE_AVX") == "0" else "+avx512f"
    features = set(os.environ.get("NUMBA_CPU_FEATURES", default).split(","))
    if not features & {"+avx", "+avx2", "+avx512f"}:
        return "sse"
    is_limited = any(os.environ.get(name, "").lower().startswith("avx2") for name in _AVX2_LIMITS)
    return "avx2" if is_limited or "+avx512f" not in features else widest


def _last_level_cache_bytes() -> int:
    sizes = []
    for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(path.read_text().strip().removesuffix("K")) << 10)
    return max(sizes, default=ASSUMED_CACHE_BYTES)

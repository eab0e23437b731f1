"""How many cores this process may use, by its affinity, its container and its environment."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from pathlib import Path

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def default_thread_count() -> int:
    """The usable cores, or `OMP_NUM_THREADS` if that is fewer, as it is under torchrun."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) >= 1:
        return min(int(asked), usable_cores())
    return usable_cores()


def usable_cores() -> int:
    """Those of the process's affinity, or its cgroup's CPU quota, rounded up, if that is less."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(os.getpid()))  # 0 would mean the calling thread
    cores = max(cores, _cores_before_openmp_bound_us(cores, len(sys.modules)))
    return max(1, math.ceil(min(cores, cgroup_quota())))


@functools.lru_cache(maxsize=1)
def _cores_before_openmp_bound_us(cores_now: int, modules: int) -> int:
    """OpenMP binds the main thread to one core as it loads, but remembers how many there were.

    The arguments only renew the cached answer, since looking for libraries takes a millisecond.
    """
    if not any(name in os.environ for name in _BINDING_VARIABLES):
        return 1
    from threadpoolctl import ThreadpoolController

    runtimes = ThreadpoolController().select(user_api="openmp").lib_controllers
    return max((int(runtime.dynlib.omp_get_num_procs()) for runtime in runtimes), default=1)


@functools.cache
def cgroup_quota(root: Path = Path("/")) -> float:
    """In cores: the least of this process's cgroup and those above it. Read once."""
    quotas = [math.inf]
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container sees its own group at the top, whatever path the kernel gives for it.
        for part in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            folder = root / "sys/fs/cgroup" / controllers / part
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            with contextlib.suppress(ValueError, ZeroDivisionError):  # no limit is "max", or -1
                quota, period = " ".join(_read(folder / name) for name in names).split()
                quotas.append(int(quota) / int(period))
    return min(quota for quota in quotas if quota > 0)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""

"""From a kernel's planner to a candidate: a function of the caller's arrays."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from rudatune import Unsupported
from rudatune.devices.arrays import adapter_for
from rudatune.kernels.cpu.host import Host, Kernel, Planner, this_host
from rudatune.kernels.tasks import ConvTask, MatmulTask
from rudatune.settings import on_change, resolve

_CACHED_PLANS = 128


def current_host() -> Host:
    settings = resolve()
    return this_host(settings.thread_count, settings.cache_folder / "kernels" / "cpu")


def run_conv(
    planner: Planner, a: Any, b: Any, bias: Any, out: Any, task: ConvTask, stream: int
) -> None:
    address = adapter_for(out).address  # type: ignore[union-attr]
    kernel_for(planner, task)(
        address(a), address(b), 0 if bias is None else address(bias), address(out)
    )


def run_matmul(planner: Planner, a: Any, b: Any, out: Any, task: MatmulTask, stream: int) -> None:
    address = adapter_for(out).address  # type: ignore[union-attr]
    kernel_for(planner, task)(address(a), address(b), 0, address(out))


def compile_ahead(planner: Planner, task: ConvTask | MatmulTask) -> None:
    """Leaves the code on disk. A kernel that refuses will say why at its trial."""
    with contextlib.suppress(Unsupported):
        planner(task, current_host())


@functools.lru_cache(maxsize=_CACHED_PLANS)
def kernel_for(planner: Planner, task: ConvTask | MatmulTask) -> Kernel:
    """Cached until the settings change, since they take too long to read on every call."""
    return _plan(planner, task, current_host())


on_change(kernel_for.cache_clear)


@functools.lru_cache(maxsize=_CACHED_PLANS)
def _plan(planner: Planner, task: ConvTask | MatmulTask, host: Host) -> Kernel:
    try:
        return planner(task, host)
    except Unsupported as refusal:  # remembered, since a winner may repeat it on every call
        return functools.partial(_refuse, refusal.reason)


def _refuse(reason: str, *addresses: int) -> None:
    raise Unsupported(reason)

"""From a kernel's planner to a candidate: a function of the caller's arrays.

Planners are named, not imported, so that Numba is loaded only when a compiled kernel first runs.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any

import numpy as np

from rudatune import Unsupported, get_device
from rudatune.devices.arrays.numpy_arrays import NUMPY
from rudatune.fork_guard import imported
from rudatune.kernels.cpu.host import Host, Kernel, Planner, l2_bytes, native_target
from rudatune.kernels.cpu.parallel.openmp import find_openmp
from rudatune.kernels.tasks import ConvTask, MatmulTask
from rudatune.settings import on_change, resolve

_CACHED_PLANS = 256

_address = NUMPY.address


def plan_named(name: str, /, *arguments: Any, **config: Any) -> Kernel:
    """Calls the planner `"module:function"` of `rudatune.kernels.cpu`."""
    kernel: Kernel = imported(f"rudatune.kernels.cpu.{name}")(*arguments, **config)
    return kernel


@functools.cache
def vector_unit() -> tuple[int, int]:
    """The bytes in a vector register, and how many registers there are."""
    if os.environ.keys() & {"NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"}:
        return native_target().vector_bytes, native_target().registers
    device = get_device("cpu")
    size = device.properties["vector_bytes"]
    return size, 32 if size == 64 or device.arch.startswith("aarch64") else 16


def current_host() -> Host:
    settings = resolve()
    folder = settings.cache_folder / "kernels" / "cpu"
    return Host(settings.thread_count, folder, *vector_unit(), l2_bytes())


def host_for(torch_threads: int) -> Host:
    """For tensors, PyTorch's thread count is the default, and its threads run the kernel."""
    host = current_host()
    if not torch_threads:
        return host
    from rudatune.torch_internals import extension_path

    threads, torch = resolve().threads or torch_threads, sys.modules["torch"]
    fits = 1 < threads <= torch_threads and torch.backends.openmp.is_available()
    openmp = find_openmp(extension_path(), torch_threads) if fits else None
    return host._replace(threads=threads, openmp=openmp)


def run_conv(
    planner: Planner, a: Any, b: Any, bias: Any, out: Any, task: ConvTask, stream: int
) -> None:
    if isinstance(out, np.ndarray):
        addend = 0 if bias is None else _address(bias)
        kernel_for(planner, task)(_address(a), _address(b), addend, _address(out))
    else:
        kernel = kernel_for(planner, task, sys.modules["torch"].get_num_threads())
        kernel(a.data_ptr(), b.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr())


def run_matmul(planner: Planner, a: Any, b: Any, out: Any, task: Any, stream: int) -> None:
    run_conv(planner, a, b, None, out, task, stream)


def compile_ahead(planner: Planner, task: ConvTask | MatmulTask) -> None:
    """Leaves the code on disk. A kernel that refuses will say why at its trial."""
    with contextlib.suppress(Unsupported):
        planner(task, current_host())


@functools.lru_cache(maxsize=_CACHED_PLANS)
def kernel_for(planner: Planner, task: ConvTask | MatmulTask, torch_threads: int = 0) -> Kernel:
    """Cached until the settings change, since they take too long to read on every call."""
    return _plan(planner, task, host_for(torch_threads))


on_change(kernel_for.cache_clear)
if hasattr(os, "register_at_fork"):  # a child must not use its parent's OpenMP threads
    os.register_at_fork(after_in_child=kernel_for.cache_clear)


@functools.lru_cache(maxsize=_CACHED_PLANS)
def _plan(planner: Planner, task: ConvTask | MatmulTask, host: Host) -> Kernel:
    try:
        return planner(task, host)
    except Unsupported as refusal:  # remembered, since a winner may repeat it on every call
        return functools.partial(_refuse, refusal.reason)


def _refuse(reason: str, *addresses: int) -> None:
    raise Unsupported(reason)

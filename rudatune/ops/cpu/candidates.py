"""From a kernel's planner to a candidate: a function of the caller's arrays.

Planners are named, not imported, so that Numba is loaded only when a compiled kernel first runs.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any, NamedTuple

import numpy as np

from rudatune import Unsupported, get_device
from rudatune.devices.arrays.numpy_arrays import NUMPY
from rudatune.fork_guard import imported
from rudatune.kernels.cpu.host import NO_EPILOGUE, Host, Kernel, Planner, l2_bytes, native_target
from rudatune.kernels.cpu.panels import Panels, panels_of
from rudatune.kernels.cpu.parallel.openmp import find_openmp
from rudatune.kernels.tasks import ConvTask, MatmulTask
from rudatune.settings import on_change, resolve

_CACHED_PLANS = 256

_numpy_address = NUMPY.address


class Planned(NamedTuple):
    """All that a candidate needs to run one task."""

    kernel: Kernel
    panels: Panels | None  # the form in which it reads packed weights
    allocate: Any  # for a convolution of tensors: makes the result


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


def run_kernel(
    planner: Planner, a: Any, b: Any, epilogue: Any, out: Any, task: Any, stream: int
) -> Any:
    """With a planner bound, this is a candidate."""
    result, address, threads = None, _numpy_address, 0
    if not isinstance(a, np.ndarray):
        torch = sys.modules["torch"]
        address, threads = torch.Tensor.data_ptr, torch.get_num_threads()
    kernel, panels, allocate = kernel_for(planner, task, threads)
    if out is None:
        result = out = allocate(a, 0)
    out_at, addresses = address(out), NO_EPILOGUE
    if epilogue is not None:
        bias, residual = epilogue
        addresses = (
            0 if bias is None else address(bias),
            0 if residual is None else address(residual),
        )
    if task.in_place:
        addresses = addresses[0], out_at
    b, b_at = b.form(panels) if task.packed else (b, address(b))  # `b` keeps the form alive
    kernel(address(a), b_at, addresses, out_at)
    return result


def planned_by(
    candidate: object, task: ConvTask | MatmulTask, torch_threads: int
) -> Planned | None:
    """What a candidate would run, or `None` if it is not one of our kernels."""
    if isinstance(candidate, functools.partial) and candidate.func is run_kernel:
        return kernel_for(candidate.args[0], task, torch_threads)
    return None


def compile_ahead(planner: Planner, task: ConvTask | MatmulTask) -> None:
    """Leaves the code on disk. A kernel that refuses will say why at its trial."""
    with contextlib.suppress(Unsupported):
        planner(task, current_host())


@functools.lru_cache(maxsize=_CACHED_PLANS)
def kernel_for(planner: Planner, task: ConvTask | MatmulTask, torch_threads: int = 0) -> Planned:
    """Cached until the settings change, since they take too long to read on every call."""
    kernel, allocate = _plan(planner, task, host_for(torch_threads)), None
    if torch_threads and isinstance(task, ConvTask):
        allocate = imported("rudatune.ops.tensors").result_allocator(task)
    return Planned(kernel, panels_of(kernel), allocate)


on_change(kernel_for.cache_clear)
if hasattr(os, "register_at_fork"):  # a child must not use its parent's OpenMP threads
    os.register_at_fork(after_in_child=kernel_for.cache_clear)


@functools.lru_cache(maxsize=_CACHED_PLANS)
def _plan(planner: Planner, task: ConvTask | MatmulTask, host: Host) -> Kernel:
    try:
        return planner(task, host)
    except Unsupported as refusal:  # remembered, since a winner may repeat it on every call
        return functools.partial(_refuse, refusal.reason)


def _refuse(reason: str, *addresses: object) -> None:
    raise Unsupported(reason)

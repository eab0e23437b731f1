"""From a kernel's planner to a candidate: a function of the caller's arrays."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rudatune import Device, Unsupported
from rudatune.devices.arrays import adapter_for
from rudatune.fork_guard import imported
from rudatune.kernels.cuda.compiler import Variant, cached_cubin
from rudatune.kernels.cuda.launcher import Launcher
from rudatune.kernels.cuda.plans import Gpu, LaunchPlan
from rudatune.kernels.tasks import ITEMSIZE, ConvTask, Layout, MatmulTask
from rudatune.settings import resolve

_CACHED_PLANS = 512

Planner = Callable[[Any], LaunchPlan]  # takes a task
Candidate = Callable[[Any, Any, Any, Any, Any, int], Any]
_Enqueue = Callable[[Any, Any, Any, Any, int], Any]  # takes a, b, epilogue, out and the stream

_launcher = functools.cache(Launcher)


def gpu_of(device: Device) -> Gpu:
    """What planning and compiling need of `device`. It can be unpickled without a driver."""
    if device.kind != "cuda":
        raise ValueError(f"these kernels run on a CUDA device, not on {device}")
    major, minor = device.properties["compute_capability"]
    return Gpu(
        arch=10 * major + minor,
        multiprocessors=device.properties["multiprocessors"],
        shared_bytes=device.properties["shared_bytes_per_block"],
    )


def set_tolerance(tf32: bool) -> float | None:
    """A tf32 operand keeps the 10 bits of a float16, though its result is a float32."""
    return 1e-2 if tf32 else None


def compile_ahead(variant_of: Callable[[], Variant]) -> None:
    """Compiles into the disk cache. A refusal is ignored here, and reported by the trial."""
    with contextlib.suppress(Unsupported):
        cached_cubin(variant_of(), _cubin_folder())


def run_kernel(
    index: int, planner: Planner, a: Any, b: Any, epilogue: Any, out: Any, task: Any, stream: int
) -> Any:
    """With a device's index and a planner bound, this is a `Candidate`."""
    return _enqueuer(index, planner, task)(a, b, epilogue, out, stream)


@functools.lru_cache(maxsize=_CACHED_PLANS)
def _enqueuer(index: int, planner: Planner, task: ConvTask | MatmulTask) -> _Enqueue:
    """Plans and loads once per task. Refusals are cached too, since they recur on every call."""
    try:
        _require_aligned_elements(task)
        plan = planner(task)
    except Unsupported as refusal:
        return functools.partial(_refuse, refusal.reason)
    launcher = _launcher(index)
    run, workspace_bytes = launcher.load(plan, _cubin_folder()), plan.workspace_bytes

    def enqueue(a: Any, b: Any, epilogue: Any, out: Any, stream: int) -> Any:
        result = None
        if out is None:
            result = out = imported("rudatune.ops.tensors").result_allocator(task)(a, stream)
        if task.packed:
            b = b.plain()
        adapter: Any = adapter_for(out)
        address = adapter.address
        out_at, bias_at, residual_at = address(out), 0, 0
        if epilogue is not None:
            bias_at, residual_at = (0 if each is None else address(each) for each in epilogue)
        addresses = (
            address(a),
            address(b),
            bias_at,
            out_at if task.in_place else residual_at,
            out_at,
        )
        # PyTorch's allocator follows streams and graphs, and may hold all of the free memory.
        if workspace_bytes and (adapter.library == "torch" or not launcher.has_pool):
            workspace = adapter.allocate(out, workspace_bytes, stream)
            run((*addresses, address(workspace)), stream)
        else:
            run(addresses, stream)
        return result

    return enqueue


def _refuse(reason: str, *_: object) -> None:
    raise Unsupported(reason)


def _require_aligned_elements(task: ConvTask | MatmulTask) -> None:
    """A misaligned load, as from a packed record's field, faults and loses the CUDA context."""
    size = ITEMSIZE[task.dtype]
    layouts: list[Layout | None] = [task.a, task.b, task.bias, task.residual, task.out]
    for shape, strides, pointer_align in filter(None, layouts):
        steps = [stride for length, stride in zip(shape, strides, strict=True) if length > 1]
        if any(step % size for step in (2**pointer_align, *steps)):
            raise Unsupported(f"a GPU reads {task.dtype} only at multiples of {size} bytes")


def _cubin_folder() -> Path:
    return resolve().cache_folder / "kernels" / "cuda"

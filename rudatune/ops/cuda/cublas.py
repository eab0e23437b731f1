"""The vendor's GEMM, reached through the array library that already carries it.

Neither PyTorch nor CuPy takes the precision as an argument, so their global flags are set while
the product is enqueued, and then put back. A product that another thread enqueues in that moment,
and not through this module, gets those flags too.
"""

from __future__ import annotations

import os
import sys
import threading
from contextlib import ExitStack
from typing import Any

from rudatune import Unsupported
from rudatune.devices.arrays import adapter_for
from rudatune.kernels.tasks import MatmulTask
from rudatune.ops.torch_precision import own_precision

_REDUCTION_FLAGS = {
    "float16": "allow_fp16_reduced_precision_reduction",
    "bfloat16": "allow_bf16_reduced_precision_reduction",
}
_flags_lock = threading.Lock()
_thread = threading.local()


def cublas(a: Any, b: Any, out: Any, task: MatmulTask, stream: int) -> None:
    adapter: Any = adapter_for(out)
    multiply = {"torch": multiply_in_torch, "cupy": multiply_in_cupy}.get(adapter.library)
    if multiply is None:
        raise Unsupported(f"{adapter.library} does not offer cuBLAS; PyTorch and CuPy do")
    with adapter.on_stream(out, stream):
        multiply(a, b, out, task)


def multiply_in_torch(a: Any, b: Any, out: Any, task: MatmulTask) -> None:
    torch = sys.modules["torch"]
    flags = torch.backends.cuda.matmul
    if task.dtype == "float16" and getattr(flags, "allow_fp16_accumulation", False):
        raise Unsupported("PyTorch is set to accumulate in float16")
    if not out.is_contiguous():
        raise Unsupported("it writes only to a contiguous `out`")
    # PyTorch makes a cuBLAS handle for each thread and device, and cannot do that in a capture.
    started = vars(_thread).setdefault("devices", set())
    if out.is_cuda and out.device not in started and torch.cuda.is_current_stream_capturing():
        raise Unsupported("cuBLAS cannot start up while a graph is being captured")
    with _flags_lock, ExitStack() as undo:
        if task.dtype == "float32":
            _set_torch_tf32(flags, task.tf32, undo)
        # By default PyTorch lets cuBLAS add the parts of a split sum in 16 bits.
        if (name := _REDUCTION_FLAGS.get(task.dtype)) and getattr(flags, name):
            setattr(flags, name, False)
            undo.callback(setattr, flags, name, True)
        torch.matmul(a.detach(), b.detach(), out=out.detach())
    started.add(out.device)


def multiply_in_cupy(a: Any, b: Any, out: Any, task: MatmulTask) -> None:
    cupy = sys.modules["cupy"]
    # CuPy fails on a batch of bfloat16, and sums a single dot product without cuBLAS.
    if task.dtype == "bfloat16" and (a.ndim > 2 or b.ndim > 2 or out.size == 1):
        raise Unsupported("CuPy hands bfloat16 to cuBLAS only for a product of two matrices")
    if cupy.cuda.get_current_stream().is_capturing():
        raise Unsupported("CuPy does not call cuBLAS while a graph is being captured")
    with _flags_lock, ExitStack() as undo:
        if task.dtype == "float32":
            _set_cupy_tf32(cupy, task.tf32, undo)
        cupy.matmul(a, b, out=out)


def _set_torch_tf32(flags: Any, wanted: bool, undo: ExitStack) -> None:
    # PyTorch has an older flag and a newer one. Reading the older raises if the two disagree,
    # and setting it sets both.
    precision = getattr(flags, "fp32_precision", None)
    is_on = flags.allow_tf32 if precision is None else precision == "tf32"
    if is_on and not wanted:
        raise Unsupported("PyTorch is set to round float32 to tf32, and the call has tf32=False")
    if wanted and not is_on:
        if precision is not None:
            backend = sys.modules["torch"].backends.cudnn  # its flag is that of all of CUDA
            undo.callback(setattr, flags, "fp32_precision", own_precision(backend, flags))
        undo.callback(setattr, flags, "allow_tf32", False)
        flags.allow_tf32 = True


def _set_cupy_tf32(cupy: Any, wanted: bool, undo: ExitStack) -> None:
    """CuPy's public switch is CUPY_TF32, which it reads once. So this uses its private one."""
    linalg = sys.modules.get("cupy._core._routines_linalg")
    if linalg is None or not hasattr(linalg, "set_compute_type"):
        is_on = os.environ.get("CUPY_TF32", "0") != "0"
    else:
        earlier = linalg.get_compute_type("float32")
        is_on = earlier == linalg.COMPUTE_TYPE_TF32
        if wanted and not is_on and int(cupy.cuda.Device().compute_capability) >= 80:
            undo.callback(linalg.set_compute_type, "float32", earlier)
            linalg.set_compute_type("float32", linalg.COMPUTE_TYPE_TF32)
    if is_on and not wanted:
        raise Unsupported("CUPY_TF32 rounds float32 to tf32, and the call has tf32=False")

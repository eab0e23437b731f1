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

import attrs

from rudatune import Unsupported
from rudatune.devices.arrays import adapter_for
from rudatune.kernels.tasks import BOUNDS, ITEMSIZE, MatmulTask
from rudatune.ops.torch_candidate import finish_in_torch
from rudatune.ops.torch_precision import own_precision

_REDUCTION_FLAGS = {
    "float16": "allow_fp16_reduced_precision_reduction",
    "bfloat16": "allow_bf16_reduced_precision_reduction",
}
_flags_lock = threading.Lock()
_thread = threading.local()


def cublas(a: Any, b: Any, epilogue: Any, out: Any, task: MatmulTask, stream: int) -> None:
    adapter: Any = adapter_for(out)
    multiply = {"torch": multiply_in_torch, "cupy": multiply_in_cupy}.get(adapter.library)
    if multiply is None:
        raise Unsupported(f"{adapter.library} does not offer cuBLAS; PyTorch and CuPy do")
    if task.packed:
        b = b.plain()
    with adapter.on_stream(out, stream):
        if not task.has_epilogue:
            multiply(a, b, out, task)
            return
        bias, residual = epilogue or (None, None)
        fuse = fuse_in_torch if adapter.library == "torch" else fuse_in_cupy
        fuse(a, b, (bias, out if task.in_place else residual), out, task)


def _sums_of(task: MatmulTask) -> MatmulTask:
    """The product before the epilogue. Of 16 bits, it is made in float32, to be rounded once."""
    if ITEMSIZE[task.dtype] > 2:
        return task
    return attrs.evolve(task, dtype="float32", tf32=True)  # tf32 holds a 16-bit operand exactly


def fuse_in_torch(a: Any, b: Any, addends: tuple[Any, Any], out: Any, task: MatmulTask) -> None:
    torch, product = sys.modules["torch"], _sums_of(task)
    dtype = getattr(torch, product.dtype)
    with torch.no_grad():
        is_apart = task.in_place or dtype != out.dtype
        sums = out.new_empty(out.shape, dtype=dtype) if is_apart else out
        multiply_in_torch(a.to(dtype), b.to(dtype), sums, product)
        finish_in_torch(sums, *addends, task)
        if is_apart:
            out.copy_(sums)


def fuse_in_cupy(a: Any, b: Any, addends: tuple[Any, Any], out: Any, task: MatmulTask) -> None:
    cupy, product = sys.modules["cupy"], _sums_of(task)
    dtype = product.dtype
    sums = cupy.empty(out.shape, dtype)
    multiply_in_cupy(a.astype(dtype, copy=False), b.astype(dtype, copy=False), sums, product)
    for addend in addends:
        if addend is not None:
            sums += addend.astype(dtype, copy=False)
    if task.activation == "silu":
        sums /= 1 + cupy.exp(-sums)
    elif task.activation:
        cupy.clip(sums, *BOUNDS[task.activation], out=sums)
    out[...] = sums.astype(out.dtype, copy=False)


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

"""The vendor's GEMM, reached through the array library that already carries it."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from rudatune import Unsupported
from rudatune.devices.arrays import adapter_for
from rudatune.kernels.tasks import MatmulTask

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
    if task.dtype == "float32" and not task.tf32 and _torch_rounds_to_tf32(flags):
        raise Unsupported("PyTorch is set to round float32 to tf32, and the call has tf32=False")
    if task.dtype == "float16" and getattr(flags, "allow_fp16_accumulation", False):
        raise Unsupported("PyTorch is set to accumulate in float16")
    if not out.is_contiguous():
        raise Unsupported("it writes only to a contiguous `out`")
    # PyTorch makes a cuBLAS handle for each thread and device, and cannot do that in a capture.
    served = vars(_thread).setdefault("devices", set())
    if out.is_cuda and out.device not in served and torch.cuda.is_current_stream_capturing():
        raise Unsupported("cuBLAS cannot start up while a graph is being captured")
    with _reducing_in_float32(flags, _REDUCTION_FLAGS.get(task.dtype)):
        torch.matmul(a.detach(), b.detach(), out=out.detach())
    served.add(out.device)


def multiply_in_cupy(a: Any, b: Any, out: Any, task: MatmulTask) -> None:
    cupy = sys.modules["cupy"]
    if task.dtype == "bfloat16":
        raise Unsupported("CuPy does not hand bfloat16 to cuBLAS")
    if task.dtype == "float32" and not task.tf32 and os.environ.get("CUPY_TF32", "0") != "0":
        raise Unsupported("CUPY_TF32 rounds float32 to tf32, and the call has tf32=False")
    if cupy.cuda.get_current_stream().is_capturing():
        raise Unsupported("CuPy does not call cuBLAS while a graph is being captured")
    cupy.matmul(a, b, out=out)


def _torch_rounds_to_tf32(flags: Any) -> bool:
    # The older flag raises once a program has used the newer one.
    precision = getattr(flags, "fp32_precision", None)
    return bool(flags.allow_tf32 if precision is None else precision == "tf32")


@contextlib.contextmanager
def _reducing_in_float32(flags: Any, name: str | None) -> Iterator[None]:
    """By default PyTorch lets cuBLAS add the parts of a split sum in 16 bits.

    Its flag is global, so for this moment another thread's products may be more exact too.
    """
    with _flags_lock, contextlib.ExitStack() as undo:
        if name is not None and getattr(flags, name):
            setattr(flags, name, False)
            undo.callback(setattr, flags, name, True)
        yield

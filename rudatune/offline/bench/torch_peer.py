"""The same job in PyTorch: oneDNN and MKL on the CPU, cuDNN and cuBLAS on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from rudatune.kernels.tasks import ConvProblem
from rudatune.offline.arrays import to_host
from rudatune.offline.bench.sides import Side
from rudatune.offline.jobs import OperationJob, PreparedJob


def set_up(threads: int, *, tf32: bool) -> None:
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True  # cuDNN gets to tune too
    torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cuda.matmul.allow_tf32 = tf32
    # We sum 16-bit products in float32, so PyTorch must too.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def torch_sides(job: OperationJob, prepared: PreparedJob, place: str) -> dict[str, Side]:
    """One side per memory format, each on tensors that are in that format already."""
    a, b = (_tensor(array, job, place) for array in prepared.inputs[:2])
    if not isinstance(problem := job.problem, ConvProblem):
        return {"matmul": Side(functools.partial(torch.matmul, a, b))}
    bias = _tensor(prepared.inputs[2][0], job, place) if job.bias else None
    return {
        name: _convolution(job.operation, problem, a, b, bias, layout)
        for name, layout in (("channels_last", _channels_last), ("channels_first", _channels_first))
    }


def _tensor(array: Any, job: OperationJob, place: str) -> Any:
    if isinstance(array, torch.Tensor):
        return array
    return torch.from_numpy(to_host(array)).to(place, getattr(torch, job.dtype))


def _convolution(
    conv_pass: str, problem: ConvProblem, a: Any, b: Any, bias: Any, layout: Callable[[Any], Any]
) -> Side:
    # PyTorch pads evenly. The rest is added to its input beforehand, outside its time.
    even = [min(pair) for pair in problem.padding]
    extra = [tuple(side - min(pair) for side in pair) for pair in problem.padding]
    x, weights, out_grad = {
        "forward": (a, b, None),
        "dgrad": (None, b, a),
        "wgrad": (a, None, b),
    }[conv_pass]
    x = a.new_zeros(problem.input_shape) if x is None else x
    x = layout(torch.nn.functional.pad(x, (0, 0, *(n for pair in extra[::-1] for n in pair))))
    weights = layout(a.new_zeros(problem.weight_shape) if weights is None else weights)
    stride, dilation = list(problem.stride), list(problem.dilation)
    options = stride, even, dilation, False, [0] * len(even), problem.groups
    if out_grad is None:
        call = functools.partial(torch.convolution, x, weights, bias, *options)
        return Side(call, lambda result: result.movedim(1, -1))
    wanted = [conv_pass == "dgrad", conv_pass == "wgrad", False]
    backward = torch.ops.aten.convolution_backward.default
    call = functools.partial(backward, layout(out_grad), x, weights, None, *options, wanted)
    if conv_pass == "wgrad":
        return Side(call, lambda grads: grads[1].movedim(1, -1))
    sizes = zip(extra, problem.in_spatial, strict=True)
    inside = (slice(None), *(slice(before, before + size) for (before, _), size in sizes))
    return Side(call, lambda grads: grads[0].movedim(1, -1)[inside])


# Both copy into a new tensor: PyTorch reads a format from the strides, also of axes of length 1.
def _channels_last(tensor: Any) -> Any:
    return tensor.new_empty(tensor.shape).copy_(tensor).movedim(-1, 1)


def _channels_first(tensor: Any) -> Any:
    moved = tensor.movedim(-1, 1)
    return moved.new_empty(moved.shape).copy_(moved)

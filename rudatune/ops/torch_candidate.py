"""The candidate `torch`: PyTorch's own convolution, which is oneDNN's or cuDNN's."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

from rudatune import Unsupported
from rudatune.devices.arrays import adapter_for
from rudatune.kernels.cpu.parallel.openmp import is_forked_child
from rudatune.kernels.tasks import ConvProblem, ConvTask
from rudatune.ops.torch_precision import overridden

# The ids of the results that running calls have allocated. Nobody else has seen their memory,
# so this candidate may hand over PyTorch's result in its place, which saves a copy.
NEW_RESULTS: set[int] = set()


def can_run_torch(threads: int) -> bool:
    """In a forked child, PyTorch hangs on more than one thread if its parent has used them."""
    return threads <= 1 or not is_forked_child()


@functools.lru_cache(maxsize=256)
def why_degenerate(problem: ConvProblem) -> str:
    """Empty, unless this is a kind of shape on which oneDNN crashes or gives wrong results."""
    for axis, size in enumerate(problem.in_spatial):
        stride, outputs = problem.stride[axis], problem.out_spatial[axis]
        taps = range(problem.kernel[axis])
        starts = (tap * problem.dilation[axis] - problem.padding[axis][0] for tap in taps)
        # Under each tap, the first output that is past the leading padding.
        firsts = ((start, max(-(start // stride), 0)) for start in starts)
        if not any(first < outputs and start + first * stride < size for start, first in firsts):
            return "every window lies in the padding, and oneDNN can crash on that"
    if problem.in_channels == problem.out_channels == 1 and problem.stride[-1] > 1:
        return "with a stride and one channel in and out, oneDNN can give wrong results"
    return ""


def torch_conv(a: Any, b: Any, bias: Any, out: Any, task: ConvTask, stream: int) -> None:
    adapter: Any = adapter_for(out)
    if adapter.library != "torch":
        raise Unsupported(f"it takes PyTorch's tensors, not arrays from {adapter.library}")
    if not out.is_cuda and (reason := why_degenerate(task.problem)):
        raise Unsupported(reason)
    torch = sys.modules["torch"]
    with contextlib.ExitStack() as stack:
        if out.is_cuda:
            stack.enter_context(adapter.on_stream(out, stream))
        if torch.is_grad_enabled():
            stack.enter_context(torch.no_grad())
        if torch.is_autocast_enabled(kind := "cuda" if out.is_cuda else "cpu"):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if task.dtype == "float32" and not task.tf32:
            backend = torch.backends.cudnn if out.is_cuda else torch.backends.mkldnn
            if not hasattr(backend, "conv"):
                raise Unsupported("it needs PyTorch 2.9 or later, to keep float32 unrounded")
            if backend.conv.fp32_precision not in ("none", "ieee"):
                stack.enter_context(overridden(backend, backend.conv, "ieee"))
        operands = [a, b, bias, out]
        if _would_sum_in_16_bits(torch, out, task):
            operands = [None if each is None else each.float() for each in operands]
        result = _convolve(torch, task, *operands).movedim(1, -1)
        if id(out) in NEW_RESULTS and _has_layout_of(result, out):
            out.set_(result.untyped_storage(), 0, out.shape, out.stride())
        else:
            out.copy_(result)


def _would_sum_in_16_bits(torch: Any, out: Any, task: ConvTask) -> bool:
    """PyTorch's own CPU loops do, which it uses where oneDNN lacks the dtype."""
    if out.is_cuda or task.dtype in ("float32", "float64"):
        return False
    from rudatune.torch_internals import onednn_supports

    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return not (is_on and onednn_supports(task.dtype))


def _convolve(torch: Any, task: ConvTask, a: Any, b: Any, bias: Any, out: Any) -> Any:
    """In PyTorch's order of axes. Its backward passes read only the layout of `out`."""
    problem = task.problem
    even = [min(pair) for pair in problem.padding]
    # PyTorch pads both ends of an axis alike, so the rest is added to the input.
    extra = [end - min(pair) for pair in reversed(problem.padding) for end in pair]
    options = problem.stride, even, problem.dilation, False, [0] * len(even), problem.groups
    first, second = a.movedim(-1, 1), b.movedim(-1, 1)
    x = out.movedim(-1, 1) if task.conv_pass == "dgrad" else first
    if any(extra):
        x = torch.nn.functional.pad(x, extra)
    if task.conv_pass == "forward":
        return torch.convolution(x, second, bias, *options)
    backward = torch.ops.aten.convolution_backward.default
    if task.conv_pass == "wgrad":
        return backward(second, x, out.movedim(-1, 1), None, *options, [False, True, False])[1]
    x_grad = backward(first, x, second, None, *options, [True, False, False])[0]
    return torch.nn.functional.pad(x_grad, [-end for end in extra]) if any(extra) else x_grad


def _has_layout_of(result: Any, out: Any) -> bool:
    axes = zip(out.shape, out.stride(), result.stride(), strict=True)
    is_alike = result.dtype == out.dtype and not result.storage_offset()
    return is_alike and all(size == 1 or a == b for size, a, b in axes)

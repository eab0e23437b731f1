"""The candidate `torch`: PyTorch's own convolution, which is oneDNN's or cuDNN's."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, NamedTuple

from rudatune import Unsupported
from rudatune.devices.arrays import adapter_for
from rudatune.fork_guard import imported
from rudatune.kernels.cpu.parallel.openmp import is_forked_child
from rudatune.kernels.tasks import BOUNDS, ITEMSIZE, ConvProblem, ConvTask, Task
from rudatune.ops.keys import ConvKey
from rudatune.ops.torch_precision import overridden

# Our kernels convert 16-bit operands through NumPy. A race keeps all that code in the cache. A
# model does not, and it then displaces oneDNN's too, which costs about this much per layer.
CONVERSION_SECONDS = 3e-4


def can_run_torch(threads: int) -> bool:
    """In a forked child, PyTorch hangs on more than one thread if its parent has used them."""
    return threads <= 1 or not is_forked_child()


def _why_degenerate(problem: ConvProblem) -> str:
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


def suits_onednn(key: ConvKey) -> bool:
    """Whether our kernels would have to convert operands that oneDNN takes as they are."""
    if ITEMSIZE[key.dtype] == 2:
        return onednn_takes(key.dtype)
    return not (key.a.stride and key.out.stride)


def onednn_takes(dtype: str) -> bool:
    """Else PyTorch runs its own loops, which sum a 16-bit type in 16 bits."""
    mkldnn = sys.modules["torch"].backends.mkldnn
    if dtype == "float64" or not (mkldnn.is_available() and mkldnn.enabled):
        return False
    return dtype == "float32" or bool(imported("rudatune.torch_internals").onednn_supports(dtype))


class _Call(NamedTuple):
    """What follows from a task, in PyTorch's terms."""

    refusal: str  # on the CPU
    options: tuple[Any, ...]  # the last arguments of `torch.convolution`
    extra: list[int]  # padding for the input, since PyTorch pads both ends of an axis alike
    strides: tuple[int, ...]  # of a new result
    allocate: Any
    is_bare: bool  # a layer's forward pass that is one call of `torch.convolution`
    precision: Any  # the CPU's flag, if it matters


@functools.lru_cache(maxsize=256)
def _call_for(task: ConvTask) -> _Call:
    problem, tensors = task.problem, imported("rudatune.ops.tensors")
    even = [min(pair) for pair in problem.padding]
    extra = [end - min(pair) for pair in reversed(problem.padding) for end in pair]
    return _Call(
        refusal=_why_degenerate(problem),
        options=(problem.stride, even, problem.dilation, False, [0] * len(even), problem.groups),
        extra=extra if any(extra) else [],
        strides=tuple(step // ITEMSIZE[task.dtype] for step in tensors.result_layout(task).strides),
        allocate=tensors.result_allocator(task),
        is_bare=task.channels_first
        and task.conv_pass == "forward"
        and not (task.packed or task.residual or task.activation or any(extra))
        and not _needs_float32(task, is_cpu=True),
        precision=task.dtype == "float32"
        and getattr(sys.modules["torch"].backends.mkldnn, "conv", None),
    )


def is_the_plain_layer(task: Any) -> bool:
    """Whether the candidate is, on the CPU, nothing but PyTorch's own function for the pass."""
    call = _call_for(task)
    if call.refusal or _needs_float32(task, is_cpu=True):
        return False
    return call.is_bare or task.conv_pass != "forward"


def extra_seconds(key: Any, name: str) -> float:
    """What a CPU candidate costs in a model, beyond the time that a race shows."""
    converts = name != "torch" and ITEMSIZE[key.dtype] == 2 and onednn_takes(key.dtype)
    return CONVERSION_SECONDS * converts


def torch_conv(a: Any, b: Any, epilogue: Any, out: Any, task: ConvTask, stream: int) -> Any:
    """For a layer's task, this is the layer as PyTorch would run it, with little before it."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(a, torch.Tensor):
        raise Unsupported(f"it takes PyTorch's tensors, not arrays from {adapter_for(a).library}")  # type: ignore[union-attr]
    call = _call_for(task)
    if call.refusal and a.is_cpu:
        raise Unsupported(call.refusal)
    if (
        a.is_cpu
        and not torch.is_grad_enabled()
        and not (torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != a.dtype)
        and not (call.precision and call.precision.fp32_precision not in ("none", "ieee"))
    ):
        if not call.is_bare:
            return _run(torch, call, a, b, epilogue, out, task, stream)
        result = torch.convolution(a, b, epilogue and epilogue[0], *call.options)
        return result if result.stride() == call.strides else _laid_out(result, a, call, stream)
    with contextlib.ExitStack() as stack:
        if a.is_cuda:
            stack.enter_context(adapter_for(a).on_stream(a, stream))  # type: ignore[union-attr]
        if torch.is_grad_enabled():
            stack.enter_context(torch.no_grad())
        if torch.is_autocast_enabled(kind := "cuda" if a.is_cuda else "cpu"):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if task.dtype == "float32" and not task.tf32:
            backend = torch.backends.cudnn if a.is_cuda else torch.backends.mkldnn
            if not hasattr(backend, "conv"):
                raise Unsupported("it needs PyTorch 2.9 or later, to keep float32 unrounded")
            if backend.conv.fp32_precision not in ("none", "ieee"):
                stack.enter_context(overridden(backend, backend.conv, "ieee"))
        return _run(torch, call, a, b, epilogue, out, task, stream)


def _run(
    torch: Any, call: _Call, a: Any, b: Any, epilogue: Any, out: Any, task: ConvTask, stream: int
) -> Any:
    (bias, residual), first = epilogue or (None, None), a
    if task.packed:
        b = b.plain()
    if task.packed or not task.channels_first:
        b = b.movedim(-1, 1)
    like = None  # PyTorch's backward passes read the layout of their result from a tensor
    if task.conv_pass != "forward":
        like = call.allocate(a, stream) if out is None else out
    if not task.channels_first:
        first, like = a.movedim(-1, 1), None if like is None else like.movedim(-1, 1)
    if _needs_float32(task, a.is_cpu):
        first, b, bias, like = (
            None if each is None else each.float() for each in (first, b, bias, like)
        )
    result = _convolve(torch, call, task, first, b, bias, like)
    if not task.channels_first:
        result = result.movedim(1, -1)
    if task.residual or task.activation:
        finish_in_torch(result, None, out if task.in_place else residual, task)
    if out is not None:
        out.copy_(result)
        return None
    if task.channels_first and result.stride() == call.strides and result.dtype == a.dtype:
        return result
    return _laid_out(result, a, call, stream)


def _laid_out(result: Any, a: Any, call: _Call, stream: int) -> Any:
    """With the dtype and strides of a new result. It is no view: autograd restricts those."""
    axes = zip(result.shape, result.stride(), call.strides, strict=True)
    if result.dtype == a.dtype and all(size == 1 or one == other for size, one, other in axes):
        return result.as_strided(result.shape, call.strides).detach()
    return call.allocate(a, stream).copy_(result)


def _convolve(torch: Any, call: _Call, task: ConvTask, a: Any, b: Any, bias: Any, like: Any) -> Any:
    x = like if task.conv_pass == "dgrad" else a
    if call.extra:
        x = torch.nn.functional.pad(x, call.extra)
    if task.conv_pass == "forward":
        return torch.convolution(x, b, bias, *call.options)
    backward = torch.ops.aten.convolution_backward.default
    if task.conv_pass == "wgrad":
        return backward(b, x, like, None, *call.options, [False, True, False])[1]
    x_grad = backward(a, x, b, None, *call.options, [True, False, False])[0]
    return torch.nn.functional.pad(x_grad, [-end for end in call.extra]) if call.extra else x_grad


def _needs_float32(task: ConvTask, is_cpu: bool) -> bool:
    """Whether a 16-bit type would be summed in 16 bits, or rounded again after the product.

    A frozen layer may round again, as the model did.
    """
    if ITEMSIZE[task.dtype] > 2:
        return False
    rounds_again = bool(task.residual) or task.activation == "silu"
    return (rounds_again and not task.channels_first) or (is_cpu and not onednn_takes(task.dtype))


def finish_in_torch(sums: Any, bias: Any, residual: Any, task: Task) -> None:
    """The epilogue, in place."""
    for addend in bias, residual:
        if addend is not None:
            sums.add_(addend)
    if task.activation == "silu":
        sys.modules["torch"].nn.functional.silu(sums, inplace=True)
    elif task.activation:
        sums.clamp_(*BOUNDS[task.activation])

"""`tuned` for PyTorch: grad mode and autocast are in the key, and trials run both passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge

from rudatune.decorator.tuned import Function, P, R, Tuned
from rudatune.decorator.tuned import tuned as plain_tuned
from rudatune.torch_internals import has_backward_hooks, tree_leaves
from rudatune.tunable_set import Outcome
from rudatune.tuning.trial.compare import Comparison
from rudatune.values.contents import contents_of

_PERIOD = 8191  # of the cotangent's values: a prime, so that it matches no tensor's rows


class Context(NamedTuple):
    """The state of autograd and autocast at a call. It is the set's last input."""

    grad_enabled: bool
    needs_grad: tuple[str, ...]  # parameters that hold a tensor which gets a gradient
    autocast: torch.dtype | None


@attrs.frozen
class BothPasses:
    """What a trial gives in place of a candidate's result."""

    output: Any
    gradients: dict[str, Any]


class TorchTuned(Tuned[P, R]):
    """A `Tuned` whose trials also run the backward pass."""

    _context_fields = Context._fields

    def __init__(self, fn: Callable[P, R], **options: Any) -> None:
        super().__init__(fn, **options)
        changes = {"trial_run": functools.partial(_run_both_passes, self._parameters.names)}
        if check := options["check"]:
            has_own_key = options["key"] is not None
            changes["check"] = functools.partial(_check, check, has_own_key, options["tolerance"])
        self._tunables = self._tunables._with(**changes)

    def _context(self, inputs: tuple[Any, ...]) -> Context:
        return _context_of(self._parameters.names, inputs)


def _context_of(names: tuple[str, ...], inputs: tuple[Any, ...]) -> Context:
    grad_enabled, needs_grad, device = torch.is_grad_enabled(), [], None
    for name, value in zip(names, inputs, strict=True):
        for tensor in (value,) if isinstance(value, torch.Tensor) else _tensors_in(value):
            device = device or _autocast_device(tensor)
            if not grad_enabled:
                break
            if tensor.requires_grad:
                needs_grad.append(name)
                break
    is_cast = torch.is_autocast_enabled(device := device or "cpu")
    autocast = torch.get_autocast_dtype(device) if is_cast else None
    return Context(grad_enabled, tuple(needs_grad), autocast)


def _autocast_device(tensor: Any) -> str:
    return "cuda" if tensor.is_cuda else "cpu"  # calls on other devices run untuned


def _tensors_in(value: Any) -> Iterator[Any]:
    """Those in containers too, and a module's parameters, as for the `self` of a method."""
    if value is None or isinstance(value, (int, float, str)):  # PyTorch 2.9 cannot trace a union
        return
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, torch.nn.Module):
            yield from leaf.parameters()
        elif hasattr(type(leaf), "__dataclass_fields__"):
            yield from _tensors_in([getattr(leaf, name) for name in leaf.__dataclass_fields__])


def _run_both_passes(names: tuple[str, ...], candidate: Function, *inputs: Any) -> BothPasses:
    """The context is set again here, since made-up inputs come with only its description."""
    context = inputs[-1] if len(inputs) > len(names) else _context_of(names, inputs)
    tensors = {name: list(_tensors_in(value)) for name, value in zip(names, inputs, strict=False)}
    device = next((_autocast_device(t) for listed in tensors.values() for t in listed), "cpu")
    targets = {}
    for name in context.needs_grad:
        for number, tensor in enumerate(listed := _needing_gradients(tensors[name])):
            # A module is not copied, and the hooks on its parameters must not see a trial.
            if not has_backward_hooks(tensor):
                targets[f"{name}[{number}]" if len(listed) > 1 else name] = tensor
    is_cast = context.autocast is not None
    with torch.set_grad_enabled(context.grad_enabled):
        edges = list(map(get_gradient_edge, targets.values()))  # before any write in place
        histories = [tensor.grad_fn for tensor in targets.values()]
        with torch.autocast(device, context.autocast, enabled=is_cast):
            output = candidate(*inputs)
    written = [
        t for t, was in zip(targets.values(), histories, strict=True) if t.grad_fn is not was
    ]
    outputs = [t for t in tree_leaves(output) + written if getattr(t, "requires_grad", False)]
    if not (targets and outputs):
        return BothPasses(output, {})
    with torch.autocast(device, enabled=False):
        cotangents = [_cotangent(tensor, number) for number, tensor in enumerate(outputs)]
        found = torch.autograd.grad(outputs, edges, cotangents, allow_unused=True)
    # A float32 gradient that came through bfloat16 products is only as exact as they are.
    dtypes = [context.autocast, *(tensor.dtype for tensor in [*outputs, *targets.values()])]
    floats = [dtype for dtype in dtypes if dtype and dtype.is_floating_point and dtype.itemsize > 1]
    coarsest = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)
    gradients = {}
    for (name, tensor), gradient in zip(targets.items(), found, strict=True):
        gradient = torch.zeros_like(tensor) if gradient is None else gradient
        gradients[name] = gradient if gradient.is_complex() else gradient.to(coarsest)
    return BothPasses(output, gradients)


def _needing_gradients(tensors: list[Any]) -> list[Any]:
    if wanted := [tensor for tensor in tensors if tensor.requires_grad]:
        return wanted
    return [t.requires_grad_() for t in tensors if t.is_floating_point() or t.is_complex()]


def _cotangent(output: Any, number: int) -> Any:
    """Fixed, uneven values. Equal ones would hide any error that sums to zero, as in a softmax."""
    end = number + output.numel()
    values = _pattern(output.dtype, output.device).repeat(end // _PERIOD + 1)
    return values[number:end].view(output.shape)


@functools.cache
def _pattern(dtype: Any, device: Any) -> Any:
    real, imaginary = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (2, _PERIOD)))
    return (torch.complex(real, imaginary) if dtype.is_complex else real).to(device, dtype)


def _check(
    check: Function, has_own_key: bool, tolerance: float | None, key: Any, *outcomes: Any
) -> Any:
    """The author's check of the plain results, and then the built-in one of the gradients."""
    plain = [
        Outcome(each.result.output, tuple(v for v in each.inputs if not isinstance(v, Context)))
        for each in outcomes
    ]
    if not (verdict := check(key[0] if has_own_key else key, *plain)):
        return verdict
    got, want = (contents_of(each.result.gradients, "gradients", None) for each in outcomes)
    if problem := Comparison(want, {}, tolerance).difference(got):
        raise ValueError(problem)
    return True


if TYPE_CHECKING:
    tuned = plain_tuned
else:

    def tuned(fn=None, **options):
        """`rudatune.tuned` for functions of tensors, which may be trained through.

        The key also holds the grad mode, which arguments need gradients, and the autocast dtype.
        Where some do, a trial runs the backward pass too: the gradients are checked against the
        reference's, and both passes are timed.

        Args:
            fn: The reference, which the candidates must agree with.
            **options: Those of `rudatune.tuned`. A `check` is given the plain results, and the
                gradients are still compared within `tolerance`.

        Returns:
            A `Tuned`, whose `candidate` adds the others.

        Example:
            >>> import torch, rudatune.torch
            >>> @rudatune.torch.tuned(store="memory")
            ... def square(x):
            ...     return x * x
            >>> @square.candidate
            ... def half_the_gradient(x):
            ...     return x * x.detach()
            >>> square.tune(torch.rand(9, requires_grad=True)).trials[1].status
            'wrong'
        """
        make = functools.partial(TorchTuned, **plain_tuned(**options).keywords)
        return make if fn is None else make(fn)

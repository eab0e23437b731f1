"""`tuned` for PyTorch: grad mode and autocast are in the key, and both passes are timed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from rudatune.decorator.tuned import Function, P, R, Tuned
from rudatune.decorator.tuned import tuned as plain_tuned
from rudatune.torch_internals import tree_leaves
from rudatune.tunable_set import Outcome
from rudatune.values.trees import outer_parts, walk


class Context(NamedTuple):
    """The state of autograd and autocast at a call. It is the set's last input."""

    grad_enabled: bool
    needs_grad: tuple[str, ...]  # parameters that hold a tensor which gets a gradient
    autocast: torch.dtype | None


class TorchTuned(Tuned[P, R]):
    """A `Tuned` whose timed runs include the backward pass."""

    _context_fields = Context._fields

    def __init__(self, fn: Callable[P, R], **options: Any) -> None:
        super().__init__(fn, **options)
        in_context = functools.partial(_run_in_context, len(self._parameters.names))
        changes: dict[str, Any] = {"trial_run": in_context, "times_backward": True}
        if check := options["check"]:
            changes["check"] = functools.partial(_check, check, options["key"] is not None)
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
    if value is None or isinstance(value, (int, float, str)):  # Dynamo 2.9 cannot trace a union
        return
    if torch.compiler.is_dynamo_compiling():
        leaves = tree_leaves(value)
    else:
        leaves = [node.value for node in walk(value, "", outer_parts)]
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, torch.nn.Module):
            yield from leaf.parameters()


def _run_in_context(count: int, candidate: Function, *inputs: Any) -> Any:
    """The context is set again here, since made-up inputs come with only its description."""
    if len(inputs) == count:
        return candidate(*inputs)
    context = inputs[-1]
    device = next((_autocast_device(t) for each in inputs[:-1] for t in _tensors_in(each)), "cpu")
    is_cast = context.autocast is not None
    with (
        torch.set_grad_enabled(context.grad_enabled),
        torch.autocast(device, context.autocast, enabled=is_cast),
    ):
        return candidate(*inputs)


def _check(check: Function, has_own_key: bool, key: Any, *outcomes: Any) -> Any:
    """The author's check sees neither the context nor its fields in the key."""
    plain = [
        Outcome(each.result, tuple(v for v in each.inputs if not isinstance(v, Context)))
        for each in outcomes
    ]
    return check(key[0] if has_own_key else key, *plain)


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

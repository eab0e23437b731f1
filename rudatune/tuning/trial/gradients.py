"""The backward pass of a trial, which leaves the caller's autograd graph as it was."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.graph import GradientEdge

from rudatune.torch_internals import has_backward_hooks
from rudatune.tuning.effects.reach import Reach
from rudatune.tuning.trial.copies import Inputs
from rudatune.tuning.trial.failures import is_the_callers
from rudatune.values.kind import Kind, Parts
from rudatune.values.objects import attributes_of
from rudatune.values.trees import outer_parts, walk

_PERIOD = 8191  # of the cotangent's values: a prime, so that it matches no tensor's rows


class Gradients(NamedTuple):
    """What a run's backward pass found. Paths name the tensors."""

    reached: dict[str, set[str]]  # for each result that has a graph, the tensors in that graph
    values: dict[str, Any]

    def cut_from(self, want: Gradients) -> str | None:
        """How this graph is less than the reference's, if it is."""
        for path, targets in want.reached.items():
            if path not in self.reached:
                return f"{path} does not require gradients: it cuts the autograd graph"
            if lost := ", ".join(sorted(targets - self.reached[path])):
                return f"{path} passes no gradient to {lost}: it cuts the autograd graph"
        return None


def tensors_needing_gradients(fn: Callable[..., Any], inputs: Inputs) -> dict[str, Any]:
    """Those in the inputs, in their objects, and among the variables that `fn` names."""
    reach, found = Reach(), dict[int, tuple[str, Any]]()
    named = list(reach.of_reference(fn))
    own = [node for at, each in enumerate(inputs) for node in reach.of(each, f"inputs[{at}]")]
    for path, value, _, _ in [*own, *named]:
        if isinstance(value, torch.Tensor) and value.requires_grad:
            found.setdefault(id(value), (path, value))
    return dict(found.values())


def run_both_passes(fn: Callable[..., Any], *inputs: Any) -> None:
    """For an isolated run, whose inputs are its own and whose results are not looked at."""
    Backward(tensors_needing_gradients(fn, inputs)).run({}, fn, *inputs)


class Backward:
    """Runs a candidate, and then takes the gradients of its results by `targets`."""

    def __init__(self, targets: dict[str, Any]) -> None:
        self._targets = targets
        self._is_possible: bool | None = None  # as the first run, the reference's, shows

    def run(
        self, copies: dict[int, Any], fn: Callable[..., Any], *inputs: Any
    ) -> tuple[Any, Gradients]:
        """`copies` has the trial's own tensor for each copied target, by the target's id."""
        targets = {path: copies.get(id(each), each) for path, each in self._targets.items()}
        ends = {path: _end_of(each) for path, each in targets.items()}  # before a write in place
        result = fn(*inputs)
        outputs = dict(_tensors_in(result, "result", inputs))
        for path, tensor in _tensors_in(inputs, "inputs", ()):
            if tensor.grad_fn is not None and _end_of(tensor) not in _edges(ends):
                outputs[path] = tensor  # it was written in place
        reached = {path: _reached(tensor, ends) for path, tensor in outputs.items()}
        # A hook on a tensor that is not copied is the caller's, and must not see a trial.
        wanted = [
            path
            for path in sorted(set().union(*reached.values()))
            if not (has_backward_hooks(targets[path]) or targets[path].retains_grad)
            or targets[path] is not self._targets[path]
        ]
        if not wanted or self._is_possible is False:
            return result, Gradients(reached, {})
        tensors = [outputs[path] for path in sorted(outputs)]
        try:
            found = _gradients(tensors, [ends[path] for path in wanted])
        except Exception as error:
            if self._is_possible or is_the_callers(error):
                raise
            self._is_possible = False
            return result, Gradients(reached, {})
        self._is_possible = True
        coarsest = _coarsest([*tensors, *(targets[path] for path in wanted)])
        values = {}
        for path, gradient in zip(wanted, found, strict=True):
            gradient = torch.zeros_like(targets[path]) if gradient is None else gradient.to_dense()
            values[path] = gradient if gradient.is_complex() else gradient.to(coarsest)
        return result, Gradients(reached, values)


def _end_of(tensor: Any) -> Any:
    """Where a backward pass that asks for this tensor's gradient ends."""
    return tensor if tensor.is_leaf else GradientEdge(tensor.grad_fn, tensor.output_nr)


def _edges(ends: dict[str, Any]) -> list[Any]:
    return [end for end in ends.values() if isinstance(end, GradientEdge)]


def _tensors_in(root: Any, name: str, inputs: Inputs) -> Iterator[tuple[str, Any]]:
    """Those that need gradients. A result may be an object of any class, unless it is an input."""
    opened = set(map(id, inputs))

    def expand(value: Any, kind: Kind | None) -> Parts | None:
        if kind is not None or name != "result" or callable(value) or id(value) in opened:
            return outer_parts(value, kind)
        opened.add(id(value))
        is_plain = isinstance(value, torch.Tensor) or not hasattr(value, "__dict__")
        return None if is_plain else [(f".{n}", part) for n, part in attributes_of(value).items()]

    for path, value, _, _ in walk(root, name, expand):
        if isinstance(value, torch.Tensor) and value.requires_grad:
            yield path, value


def _reached(output: Any, ends: dict[str, Any]) -> set[str]:
    """The first targets on each way back from `output`. What lies behind one is the caller's."""
    paths = {
        (end.node, end.output_nr) if isinstance(end, GradientEdge) else id(end): path
        for path, end in ends.items()
    }
    found, seen = {paths.get(id(output))}, set()
    pending = [(output.grad_fn, output.output_nr)]
    while pending:
        node, _ = edge = pending.pop()
        if path := paths.get(edge) or paths.get(id(getattr(node, "variable", None))):
            found.add(path)
        elif node is not None and node not in seen:
            seen.add(node)
            pending += node.next_functions
    return set(filter(None, found))


def _gradients(outputs: list[Any], ends: list[Any]) -> Any:
    with torch.autocast(outputs[0].device.type, enabled=False):
        cotangents = [_cotangent(tensor, number) for number, tensor in enumerate(outputs)]
        take = functools.partial(torch.autograd.grad, outputs, ends, cotangents, allow_unused=True)
        try:
            return take(retain_graph=True)  # a part of the graph may be the caller's
        except RuntimeError as error:
            if "donated buffers" not in str(error):  # a compiled backward pass reuses its memory
                raise
        return take()


def _coarsest(tensors: list[Any]) -> Any:
    """A float32 gradient that came through bfloat16 products is only as exact as they are."""
    dtypes, device = [tensor.dtype for tensor in tensors], tensors[0].device.type
    if torch.is_autocast_enabled(device):
        dtypes.append(torch.get_autocast_dtype(device))
    floats = [dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)


def _cotangent(output: Any, number: int) -> Any:
    """Fixed, uneven values. Equal ones would hide any error that sums to zero, as in a softmax."""
    end = number + output.numel()
    values = _pattern(output.dtype, output.device).repeat(end // _PERIOD + 1)
    return values[number:end].view(output.shape)


@functools.cache
def _pattern(dtype: Any, device: Any) -> Any:
    real, imaginary = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (2, _PERIOD)))
    return (torch.complex(real, imaginary) if dtype.is_complex else real).to(dtype).to(device)

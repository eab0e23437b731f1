"""One frozen layer on one kind of input, bound to the CPU kernel that won it.

Between a model's layers Python runs from a cold cache, where the usual steps to a kernel take as
long as a small layer does.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rudatune import Unsupported
from rudatune.kernels.cpu.host import Kernel
from rudatune.ops import TUNER
from rudatune.ops.cpu.candidates import planned_by
from rudatune.ops.dispatch import CheckedArguments
from rudatune.ops.packing import PackedWeights
from rudatune.torch.passes import execute
from rudatune.tuner.schedule import NEVER, Countdown

_routes = TUNER._routes


class _Winner(NamedTuple):
    kernel: Kernel
    countdown: Countdown  # its route's
    allocate: Any
    form: object  # of the weights, which this keeps alive
    weights_at: int
    bias_at: int


class ForwardLaunch:
    """Any call that the tuner has to see goes through it, as do all on a GPU."""

    def __init__(self, checked: CheckedArguments, weights: PackedWeights, bias: Any) -> None:
        self._checked, self._weights, self._bias = checked, weights, bias
        self._in_place = checked.task.in_place
        # With the generation of the routes for which it holds.
        self._bound: tuple[int, _Winner | None] = -1, None

    def run(self, x: Tensor, residual: Any) -> Tensor:
        generation, winner = self._bound
        if winner is None or generation != _routes.generation:
            return self._run_through_tuner(x, residual)
        kernel, countdown, allocate, _, weights_at, bias_at = winner
        countdown.left -= 1
        if countdown.left < 0 and not countdown.is_put_off():
            self._bound = -1, None  # the route may get another countdown
            return self._run_through_tuner(x, residual)
        out: Tensor = residual if self._in_place else allocate(x, 0)
        epilogue = bias_at, 0 if residual is None else residual.data_ptr()
        try:
            kernel(x.data_ptr(), weights_at, epilogue, out.data_ptr())
        except Unsupported:  # of these values, and before anything was written
            return self._run_through_tuner(x, residual)
        return out

    def _run_through_tuner(self, x: Tensor, residual: Any) -> Tensor:
        addend, out = (None, residual) if self._in_place else (residual, None)
        try:
            result = execute(self._checked, x, self._weights, (self._bias, addend), out)
            if self._bound[0] != _routes.generation and x.is_cpu:
                self._bind()
            return result
        finally:
            self._weights.settle(self._checked.key)

    def _bind(self) -> None:
        checked, generation, winner = self._checked, _routes.generation, None
        caller = _routes.plain_caller(checked.tunables, checked.device, checked.key)
        if caller and (planned := planned_by(caller.fn, checked.task, torch.get_num_threads())):
            winner = _Winner(
                planned.kernel,
                caller.answer.countdown or Countdown(NEVER),
                planned.allocate,
                *self._weights.form(planned.panels),
                0 if self._bias is None else self._bias.data_ptr(),
            )
        self._bound = generation if caller else -1, winner

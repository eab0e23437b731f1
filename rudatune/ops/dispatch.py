"""From checked arguments to a candidate: the part that all operations share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from rudatune import Device, Unsupported, get_device
from rudatune.devices.arrays import Adapter, stream_handle
from rudatune.kernels.tasks import ITEMSIZE, ConvTask, MatmulTask
from rudatune.ops.keys import key_of
from rudatune.ops.operands import (
    Traits,
    allocator,
    byte_range,
    check_out,
    fill_with_zeros,
    mark_written,
)
from rudatune.ops.sets import TUNER as TUNER
from rudatune.ops.sets import Operation as Operation
from rudatune.ops.sets import OpSet, candidates_named, tunables_for
from rudatune.ops.torch_candidate import can_run_torch

Operands = tuple[Any, Any, Any, Any]  # a, b, and the bias and the residual or `None`


class TunerArguments(NamedTuple):
    """The arguments of `TUNER.execute`, `tune` or `lookup` for one call of an operation.

    `inputs` is `(a, b, epilogue, out, task, stream)`. `epilogue` is `(bias, residual)`, or `None`
    for neither. If the task is `in_place`, `out` is the residual, and that in `epilogue` is `None`.

    For a convolution of tensors, `out` may be `None`. A candidate then returns a new tensor, so
    that PyTorch's own result need not be copied. Otherwise it returns `None`.
    """

    device: Device
    tunables: OpSet
    inputs: tuple[Any, ...]


@attrs.frozen(eq=False, kw_only=True)
class CheckedArguments:
    """All that follows from the arguments' shapes, strides and dtypes, worked out once."""

    task: ConvTask | MatmulTask
    operation: Operation
    key: object
    device: Device
    adapter: Adapter
    tunables: OpSet
    is_empty: bool  # an operand has no elements, so no kernel runs
    is_plain: bool  # on the CPU and not empty, so that a call is just `allocate` and the tuner
    candidates_allocate: bool
    allocate: Callable[[Any, int], Any]  # takes the first operand and the stream
    ranges: dict[str, tuple[int, tuple[int, int]]]  # by name: an operand's position, and its bytes
    out_range: tuple[int, int]

    @staticmethod
    def of(
        task: ConvTask | MatmulTask, operation: Operation, first: Traits, names: tuple[str, ...]
    ) -> CheckedArguments:
        device, itemsize, adapter = get_device(first.place), ITEMSIZE[task.dtype], first.adapter
        # `out` can overlap neither packed weights, nor a residual that is `out` itself.
        b, residual = None if task.packed else task.b, None if task.in_place else task.residual
        layouts = zip((*names, "bias", "residual"), (task.a, b, task.bias, residual), strict=True)
        is_empty = 0 in task.a.shape or 0 in task.b.shape
        if operation == "matmul":
            vendor = adapter.library in ("torch", "cupy")
        else:
            vendor = adapter.library == "torch" and can_run_torch(first.threads)
        return CheckedArguments(
            task=task,
            operation=operation,
            key=None if is_empty else key_of(task),
            device=device,
            adapter=adapter,
            tunables=tunables_for(device, operation, task.tf32, vendor, first.threads),
            is_empty=is_empty,
            is_plain=device.kind == "cpu" and not is_empty,
            candidates_allocate=operation != "matmul"
            and adapter.library == "torch"
            and not is_empty,
            allocate=allocator(first, task.out, math.prod(task.out.shape) * itemsize),
            ranges={
                name: (at, byte_range(layout, itemsize))
                for at, (name, layout) in enumerate(layouts)
                if layout
            },
            out_range=byte_range(task.out, itemsize),
        )

    def inputs(self, operands: Operands, out: Any, stream: object) -> tuple[Any, ...]:
        """What the candidates take."""
        a, b, bias, residual = operands
        handle = None if stream is None else stream_handle(stream)
        if handle is None:
            handle = self.adapter.current_stream(a)
        if out is not None:
            named = ((name, operands[at], span) for name, (at, span) in self.ranges.items())
            check_out(self.adapter, out, self.out_range, named)
        elif not self.candidates_allocate:
            out = self.allocate(a, handle)
        if self.task.in_place:
            residual = None
        epilogue = None if bias is None and residual is None else (bias, residual)
        return a, b, epilogue, out, self.task, handle

    def run(self, operands: Operands, out: Any, stream: object, algorithm: str | None) -> Any:
        inputs = self.inputs(operands, out, stream)
        if algorithm is not None and not isinstance(algorithm, str):
            raise TypeError(f"algorithm must be a name, not {type(algorithm).__name__}")
        if out is not None:
            mark_written(self.adapter, out)
        result = None
        try:
            if self.is_empty:
                self._run_empty_sum(inputs)
            elif algorithm is not None:
                result = self._run_algorithm(algorithm, inputs)
            else:
                result = TUNER.execute(self.device, self.tunables, inputs, stream=inputs[-1])
        finally:
            if self.task.packed:
                operands[1].settle(self.key)
        return inputs[-3] if result is None else result

    def call(self, operands: Operands, out: Any, stream: object) -> TunerArguments:
        if self.is_empty:
            raise ValueError("an empty problem runs no kernel, so it has nothing to tune")
        a, b, epilogue, out, task, handle = self.inputs(operands, out, stream)
        inputs = a, b, epilogue, self.allocate(a, handle) if out is None else out, task, handle
        return TunerArguments(self.device, self.tunables, inputs)

    def _run_empty_sum(self, inputs: tuple[Any, ...]) -> None:
        if self.task.has_epilogue and 0 not in self.task.out.shape:
            self._run_algorithm("fallback", inputs)
        else:
            fill_with_zeros(self.adapter, inputs[-3], self.task.out, inputs[-1])

    def _run_algorithm(self, algorithm: str, inputs: tuple[Any, ...]) -> Any:
        refusals = []
        for candidate in _candidates(self, algorithm):
            try:
                return candidate(*inputs)
            except Unsupported as refusal:
                refusals.append(refusal)
        raise refusals[0]


@functools.lru_cache(maxsize=256)
def _candidates(checked: CheckedArguments, algorithm: str) -> list[Callable[..., Any]]:
    # The vendor's kernel is looked for too, so that it can say which arrays it needs.
    tunables = tunables_for(checked.device, checked.operation, checked.task.tf32)
    return candidates_named(tunables, algorithm, checked.key)

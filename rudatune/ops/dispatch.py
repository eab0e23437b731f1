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
from rudatune.ops.torch_candidate import NEW_RESULTS, can_run_torch


class TunerArguments(NamedTuple):
    """The arguments of `TUNER.execute`, `tune` or `lookup` for one call of an operation.

    `inputs` is `(a, b, bias, out, task, stream)`, without `bias` for a matrix product.
    """

    device: Device
    tunables: OpSet
    inputs: tuple[Any, ...]


@attrs.frozen(eq=False, kw_only=True)
class CheckedArguments:
    """All that follows from the arguments' shapes, strides and dtypes, worked out once."""

    task: ConvTask | MatmulTask
    operation: Operation
    device: Device
    adapter: Adapter
    tunables: OpSet
    is_empty: bool  # an operand has no elements, so no kernel runs
    is_plain: bool  # on the CPU and not empty, so that a call is just `allocate` and the tuner
    allocate: Callable[[Any, int], Any]  # takes the first operand and the stream
    names: tuple[str, ...]  # of the inputs
    ranges: tuple[tuple[int, int], ...]  # of their bytes
    out_range: tuple[int, int]

    @staticmethod
    def of(
        task: ConvTask | MatmulTask, operation: Operation, first: Traits, names: tuple[str, ...]
    ) -> CheckedArguments:
        device, itemsize, adapter = get_device(first.place), ITEMSIZE[task.dtype], first.adapter
        layouts = [task.a, task.b, getattr(task, "bias", None)][: len(names)]
        is_empty = 0 in task.a.shape or 0 in task.b.shape
        if operation == "matmul":
            vendor = adapter.library in ("torch", "cupy")
        else:
            vendor = adapter.library == "torch" and can_run_torch(first.threads)
        return CheckedArguments(
            task=task,
            operation=operation,
            device=device,
            adapter=adapter,
            tunables=tunables_for(device, operation, task.tf32, vendor, first.threads),
            is_empty=is_empty,
            is_plain=device.kind == "cpu" and not is_empty,
            allocate=allocator(first, task.out, math.prod(task.out.shape) * itemsize),
            names=names,
            ranges=tuple(byte_range(layout, itemsize) if layout else (0, 0) for layout in layouts),
            out_range=byte_range(task.out, itemsize),
        )

    def inputs(self, operands: tuple[Any, ...], out: Any, stream: object) -> tuple[Any, ...]:
        """What the candidates take. `out` is allocated here if it is `None`."""
        handle = None if stream is None else stream_handle(stream)
        if handle is None:
            handle = self.adapter.current_stream(operands[0])
        if out is None:
            out = self.allocate(operands[0], handle)
        else:
            named = zip(self.names, operands, self.ranges, strict=False)
            check_out(self.adapter, out, self.out_range, named)
        return (*operands, out, self.task, handle)

    def run(
        self, operands: tuple[Any, ...], out: Any, stream: object, algorithm: str | None
    ) -> Any:
        inputs = self.inputs(operands, out, stream)
        result = inputs[-3]
        try:
            if out is None:
                NEW_RESULTS.add(id(result))
            else:
                mark_written(self.adapter, out)
            if algorithm is not None:
                self._run_algorithm(algorithm, inputs)
            elif self.is_empty:
                fill_with_zeros(self.adapter, result, self.task.out, inputs[-1])
            else:
                TUNER.execute(self.device, self.tunables, inputs, stream=inputs[-1])
        finally:
            NEW_RESULTS.discard(id(result))
        return result

    def call(self, operands: tuple[Any, ...], out: Any, stream: object) -> TunerArguments:
        if self.is_empty:
            raise ValueError("an empty problem runs no kernel, so it has nothing to tune")
        return TunerArguments(self.device, self.tunables, self.inputs(operands, out, stream))

    def _run_algorithm(self, algorithm: str, inputs: tuple[Any, ...]) -> None:
        if not isinstance(algorithm, str):
            raise TypeError(f"algorithm must be a name, not {type(algorithm).__name__}")
        if self.is_empty:
            fill_with_zeros(self.adapter, inputs[-3], self.task.out, inputs[-1])
            return
        refusals = []
        for candidate in _candidates(self, algorithm, self.tunables._spec.key_fn(*inputs)):
            try:
                candidate(*inputs)
            except Unsupported as refusal:
                refusals.append(refusal)
            else:
                return
        raise refusals[0]


@functools.lru_cache(maxsize=256)
def _candidates(checked: CheckedArguments, algorithm: str, key: Any) -> list[Callable[..., None]]:
    # The vendor's kernel is looked for too, so that it can say which arrays it needs.
    tunables = tunables_for(checked.device, checked.operation, checked.task.tf32)
    return candidates_named(tunables, algorithm, key)

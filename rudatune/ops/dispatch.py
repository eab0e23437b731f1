"""From checked arguments to the tuner: the part that all operations share."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import attrs

from rudatune import Device, LocalTuner, TunableSet, get_device
from rudatune.devices.arrays import Adapter, stream_handle
from rudatune.kernels.tasks import ITEMSIZE, ConvTask, MatmulTask
from rudatune.ops.operands import byte_range, check_out, fill_with_zeros, new_result

# Change the version when a kernel changes enough to move winners.
TUNER = LocalTuner("rudatune.ops", version="strict_f32_v1")

Operation = Literal["forward", "dgrad", "wgrad", "matmul"]
OpSet = TunableSet[Any, None, *tuple[Any, ...]]


def build_tunables(device: Device, operation: Operation, tf32: bool = False) -> OpSet:
    """Each device's kernels are imported only when it is first used."""
    if device.kind == "cuda":
        from rudatune.ops import cuda

        if operation == "matmul":
            return cuda.matmul_tunables(device, tf32)
        return cuda.conv_tunables(device, operation, tf32)
    from rudatune.ops import cpu

    if operation == "matmul":
        return cpu.matmul_tunables(device)
    return cpu.conv_tunables(device, operation)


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
    device: Device
    tunables: OpSet | None  # None if an operand is empty
    names: tuple[str, ...]  # of the inputs
    ranges: tuple[tuple[int, int], ...]  # of their bytes
    out_range: tuple[int, int]
    out_bytes: int

    @staticmethod
    def of(
        task: ConvTask | MatmulTask, operation: Operation, place: str, names: tuple[str, ...]
    ) -> CheckedArguments:
        device, itemsize = get_device(place), ITEMSIZE[task.dtype]
        layouts = [task.a, task.b, getattr(task, "bias", None)][: len(names)]
        is_empty = 0 in task.a.shape or 0 in task.b.shape
        tunables = TUNER.init_for_device(device, build_tunables, operation, task.tf32)
        return CheckedArguments(
            task=task,
            device=device,
            tunables=None if is_empty else tunables,
            names=names,
            ranges=tuple(byte_range(layout, itemsize) if layout else (0, 0) for layout in layouts),
            out_range=byte_range(task.out, itemsize),
            out_bytes=math.prod(task.out.shape) * itemsize,
        )

    def inputs(
        self, adapter: Adapter, operands: tuple[Any, ...], out: Any, stream: object
    ) -> tuple[Any, ...]:
        """What the candidates take. `out` is allocated here if it is `None`."""
        first = operands[0]
        handle = None if stream is None else stream_handle(stream)
        if handle is None:
            handle = adapter.current_stream(first)
        if out is None:
            out = new_result(adapter, first, self.task.out.shape, self.out_bytes, handle)
        else:
            named = zip(self.names, operands, self.ranges, strict=False)
            check_out(adapter, out, self.out_range, named)
        return (*operands, out, self.task, handle)

    def run(self, adapter: Adapter, operands: tuple[Any, ...], out: Any, stream: object) -> Any:
        inputs = self.inputs(adapter, operands, out, stream)
        if self.tunables is None:
            fill_with_zeros(adapter, inputs[-3], self.task.out, inputs[-1])
        else:
            TUNER.execute(self.device, self.tunables, inputs, stream=inputs[-1])
        return inputs[-3]

    def call(
        self, adapter: Adapter, operands: tuple[Any, ...], out: Any, stream: object
    ) -> TunerArguments:
        if self.tunables is None:
            raise ValueError("an empty problem runs no kernel, so it has nothing to tune")
        return TunerArguments(
            self.device, self.tunables, self.inputs(adapter, operands, out, stream)
        )

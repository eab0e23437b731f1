"""Which layers fit, and which loop each pass takes."""

from __future__ import annotations

import math

from rudatune.errors import Unsupported
from rudatune.kernels.cpu.depthwise.multiplier import plan_multiplier
from rudatune.kernels.cpu.depthwise.rows import plan_rows
from rudatune.kernels.cpu.depthwise.wgrad import plan_lanewise_wgrad
from rudatune.kernels.cpu.host import Host, Kernel
from rudatune.kernels.cpu.limits import MAX_GROUP, MAX_MULTIPLIER
from rudatune.kernels.tasks import ITEMSIZE, ConvTask

MAX_FILTER = 4096


def plan_depthwise(task: ConvTask, host: Host) -> Kernel:
    problem, lanes = task.problem, host.vector_bytes // ITEMSIZE[task.dtype]
    group = problem.in_channels // problem.groups
    if (
        group == 1
        and problem.groups > 1
        and 1 < problem.out_channels // problem.groups <= MAX_MULTIPLIER
    ):
        return plan_multiplier(plan_depthwise, task, host)
    widths = [width for width in (1, 2, 4, MAX_GROUP) if width <= lanes]
    if problem.out_channels != problem.in_channels or group not in widths:
        raise Unsupported(
            f"a group needs as many channels out as in, and one of {widths}; "
            f"or one in, and up to {MAX_MULTIPLIER} out"
        )
    if (length := math.prod(problem.weight_shape[1:])) > MAX_FILTER:
        raise Unsupported(f"a filter has {length} weights, over {MAX_FILTER}")
    return (plan_lanewise_wgrad if task.conv_pass == "wgrad" else plan_rows)(task, host, group)

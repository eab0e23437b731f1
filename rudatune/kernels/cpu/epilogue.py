"""The epilogue in NumPy, for the kernels that cannot apply it to their registers."""

from __future__ import annotations

from typing import Any

import numpy as np

from rudatune.kernels.cpu.host import NO_EPILOGUE, Epilogue, Kernel
from rudatune.kernels.cpu.panels import panels_of, reading
from rudatune.kernels.cpu.views import Array, boxes, float_type, view_of, widened
from rudatune.kernels.tasks import BOUNDS, ITEMSIZE, Task

BOX_ELEMENTS = 1 << 16  # so that all passes over a box find it in the cache


def addends_of(task: Task, epilogue: Epilogue) -> list[Array]:
    """Those of the bias and the residual that the task has, each in the shape of the result."""
    places = zip(epilogue, (task.bias, task.residual), strict=True)
    views = [view_of(address, layout, task.dtype) for address, layout in places if layout]
    return [np.broadcast_to(view, task.out.shape) for view in views]


def finish(sums: Array, addends: list[Array], box: Any, task: Task) -> None:
    """Applies the epilogue, in place, to the float32 or float64 sums of a box of the result."""
    with np.errstate(all="ignore"):
        for addend in addends:
            sums += addend[box] if addend.itemsize >= 4 else widened(addend[box], sums.dtype)
        if task.activation == "silu":
            sums /= 1 + np.exp(-sums)
        elif task.activation:
            np.clip(sums, *BOUNDS[task.activation], out=sums)


def with_epilogue_after(kernel: Kernel, task: Task) -> Kernel:
    """For a kernel that writes the bare sums, in float32 or float64."""
    if not task.has_epilogue:
        return kernel
    cuts = list(boxes(task.out.shape, BOX_ELEMENTS))

    def run(a: int, b: int, epilogue: Epilogue, out: int) -> None:
        result, addends = view_of(out, task.out, task.dtype), addends_of(task, epilogue)
        if task.in_place:
            addends[-1] = addends[-1].copy()
        kernel(a, b, NO_EPILOGUE, out)
        for box in cuts:
            finish(result[box], addends, box, task)

    return reading(panels_of(kernel), run)


def with_residual_apart(kernel: Kernel, task: Task) -> Kernel:
    """For a kernel whose tiles overlap. In place, it would add the residual to some sums twice."""
    if not task.in_place:
        return kernel
    itemsize = ITEMSIZE[task.dtype]
    extents = [step * (size - 1) for size, step in zip(*task.out[:2], strict=True)]
    below = -sum(extent for extent in extents if extent < 0)
    length = sum(map(abs, extents)) // itemsize + 1

    def run(a: int, b: int, epilogue: Epilogue, out: int) -> None:
        memory = np.empty(length, float_type(itemsize))
        copy = memory.ctypes.data + below
        view_of(copy, task.out, task.dtype)[...] = view_of(out, task.out, task.dtype)
        kernel(a, b, (epilogue[0], copy), out)

    return reading(panels_of(kernel), run)

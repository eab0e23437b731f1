"""Ordinary values for the trials of a key whose first call has values that Winograd refuses.

That refusal would be stored for every call of the key. A loss scaler's first gradients overflow,
for one, and later ones do not.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from rudatune.devices.arrays import adapter_for
from rudatune.kernels.cpu.host import CACHE_LINE, round_up
from rudatune.kernels.cpu.limits import FILL_GAP, LARGEST_EXPONENT
from rudatune.kernels.cpu.views import Array, boxes, store_rounded, view_of, widened
from rudatune.kernels.tasks import ITEMSIZE, ConvTask, Layout
from rudatune.ops.operands import byte_range
from rudatune.ops.packing import pack

_BOX_ELEMENTS = 1 << 20


def with_ordinary_values(a: Any, b: Any, task: ConvTask) -> tuple[Any, Any]:
    """Each operand itself, if Winograd would take it."""
    if _has_outliers(_view(a, task.a, task)):
        a = _random_like(a, task.a, task)
    plain = b.plain() if task.packed else b
    if (_has_outliers if task.conv_pass == "wgrad" else _has_one_sign)(_view(plain, task.b, task)):
        plain = _random_like(plain, task.b, task)
        b = pack(plain) if task.packed else plain
    return a, b


def _view(array: Any, layout: Layout, task: ConvTask) -> Array:
    return view_of(adapter_for(array).address(array), layout, task.dtype)  # type: ignore[union-attr]


def _has_outliers(values: Array) -> bool:
    exponents: set[int] = set()
    for box in boxes(values.shape[:-1], max(_BOX_ELEMENTS // values.shape[-1], 1)):
        peaks = np.abs(widened(values[box], np.float64)).max(axis=-1)
        if not peaks.max() < 2.0**LARGEST_EXPONENT:
            return True
        exponents.update(np.unique(np.frexp(peaks[peaks > 0])[1]).tolist())
    return bool((np.diff(sorted(exponents)) > FILL_GAP).any())


def _has_one_sign(weights: Array) -> bool:
    values = weights if weights.itemsize >= 4 else widened(weights, np.float32)
    return bool((values.min() < 0) != (values.max() > 0))


def _random_like(array: Any, layout: Layout, task: ConvTask) -> Any:
    """With the same strides, and at least the same alignment."""
    adapter: Any = adapter_for(array)
    low, high = byte_range(layout, ITEMSIZE[task.dtype])
    first = round_up(-low, CACHE_LINE)
    made = adapter.view(array, adapter.allocate(array, first + high, None), first)
    values = np.random.default_rng(0).standard_normal(layout.shape, np.float32)
    store_rounded(_view(made, layout, task), values)
    return made

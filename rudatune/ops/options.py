"""A convolution's stride, padding, dilation and groups."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import attrs

LARGEST_OPTION = 2**30

PerAxis = int | tuple[int, ...]
Padding = int | tuple[int | tuple[int, int], ...]


def _whole(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} takes whole numbers, not {value!r}")
    if not least <= (number := operator.index(value)) <= LARGEST_OPTION:
        raise ValueError(f"{name} must be from {least} to 2**30, not {number}")
    return number


def _is_list(value: Any) -> bool:
    return isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0


def _per_axis(value: Any, name: str) -> PerAxis:
    if _is_list(value):
        return tuple(_whole(each, name, 1) for each in value)
    return _whole(value, name, 1)


def _stride(value: int | Sequence[int]) -> PerAxis:
    return _per_axis(value, "stride")


def _dilation(value: int | Sequence[int]) -> PerAxis:
    return _per_axis(value, "dilation")


def _groups(value: int) -> int:
    return _whole(value, "groups", 1)


def _padding(value: int | Sequence[int | Sequence[int]]) -> Padding:
    given: Any = value
    return tuple(map(_axis_padding, given)) if _is_list(given) else _whole(given, "padding", 0)


def _axis_padding(value: Any) -> int | tuple[int, int]:
    if not _is_list(value):
        return _whole(value, "padding", 0)
    if len(value) != 2:
        raise ValueError(f"an axis's padding is a number or (before, after), not {value!r}")
    return _whole(value[0], "padding", 0), _whole(value[1], "padding", 0)


@attrs.frozen(cache_hash=True)
class ConvOptions:
    """How a convolution moves over its input.

    Args:
        stride: The step between outputs: a number, or a tuple with one per spatial axis.
        padding: The zeros around the input, likewise. An axis's entry may be `(before, after)`.
        dilation: The step between the kernel's taps, likewise.
        groups: How many independent groups the channels form. `C_in` makes it depthwise.

    Raises:
        TypeError: A value is not a whole number.
        ValueError: A value is under 1 (0 for padding) or over 2**30.

    Example:
        >>> ConvOptions(stride=2, padding=[(0, 1), 1])
        ConvOptions(stride=2, padding=((0, 1), 1), dilation=1, groups=1)
    """

    stride: PerAxis = attrs.field(default=1, converter=_stride)
    padding: Padding = attrs.field(default=0, converter=_padding)
    dilation: PerAxis = attrs.field(default=1, converter=_dilation)
    groups: int = attrs.field(default=1, converter=_groups)


def along_axes(options: ConvOptions, name: str, axes: int) -> tuple[Any, ...]:
    """The option `name`, with one entry per spatial axis."""
    value = getattr(options, name)
    if isinstance(value, int):
        return (value,) * axes
    if len(value) != axes:
        raise ValueError(f"{name}={value} needs one entry for each of the {axes} spatial axes")
    return tuple(value)

"""Checking the arguments of a fused operation: the bias, the residual and the activation."""

from __future__ import annotations

from typing import Any, NamedTuple, get_args

from rudatune.kernels.tasks import Activation, Layout
from rudatune.ops.operands import PlainTraits, Traits, operand
from rudatune.ops.packing import PackedWeights


class Fusion(NamedTuple):
    """The fields of a task that its operands' traits do not give."""

    activation: Activation | None = None
    in_place: bool = False
    packed: bool = False


UNFUSED = Fusion()
_ABSENT: Any = None, None


def check_epilogue(
    b: Any, bias: Any, residual: Any, activation: Activation | None, out: Any
) -> tuple[Any, Any, tuple[PlainTraits | None, ...], Fusion]:
    """The bias and the residual as operands; the traits of those two and of `out`; the rest."""
    bias, bias_traits = _ABSENT if bias is None else operand(bias, "bias")
    addend = _ABSENT if residual is None else operand(residual, "residual")
    result = _ABSENT if out is None else operand(out, "out")
    fusion, packed = UNFUSED, type(b) is PackedWeights
    if packed or residual is not None or activation is not None:
        _check_activation(activation)
        in_place = residual is not None and out is not None and _is_same_array(addend, result)
        fusion = Fusion(activation, in_place, packed)
    return bias, addend[0], (bias_traits, addend[1], result[1]), fusion


def residual_layout(shape: tuple[int, ...], residual: Traits | None) -> Layout | None:
    if residual is not None and residual.layout.shape != shape:
        raise ValueError(
            f"residual has shape {residual.layout.shape}, but the result has shape {shape}"
        )
    return residual and residual.layout


def _check_activation(activation: object) -> None:
    if activation is not None and not (
        isinstance(activation, str) and activation in get_args(Activation)
    ):
        names = ", ".join(map(repr, get_args(Activation)))
        raise ValueError(f"activation must be None or one of {names}, not {activation!r}")


def _is_same_array(first: tuple[Any, PlainTraits], second: tuple[Any, PlainTraits]) -> bool:
    """Whether two results of `operand` have the same elements in the same places."""
    one, other = Traits(*first[1]), Traits(*second[1])
    if one.adapter.address(first[0]) != other.adapter.address(second[0]):
        return False
    return one.layout.shape == other.layout.shape and one.layout.steps == other.layout.steps

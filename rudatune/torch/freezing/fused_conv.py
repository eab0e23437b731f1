"""A convolution with its batch norm, addition and activation, as one call of a rewritten graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from rudatune.kernels.tasks import Activation
from rudatune.ops import pack
from rudatune.ops.epilogue import Fusion
from rudatune.ops.operands import operand
from rudatune.torch.freezing.constants import CONSTANTS, Derived
from rudatune.torch.functional import is_intercepted
from rudatune.torch.geometry import Outline, forward_geometry, transposed_geometry
from rudatune.torch.passes import allows_tf32, check_layer, execute, in_format, run_pass

MAX_LAUNCHES = 256  # for one weight

Launch = Callable[[Tensor, Any], Tensor]  # takes the input, and the residual or `None`


@attrs.define(eq=False, kw_only=True)
class FusedConv:
    """`activation(norm(convolution(x)) + residual)`, channels last unless PyTorch has to run it."""

    convolution: Callable[..., Tensor]  # PyTorch's function
    options: tuple[Any, ...]  # its arguments after the bias
    is_transposed: bool
    eps: float = 0.0
    activation: Activation | None = None
    overwrites_residual: bool = False  # nothing reads that later

    def fused_conv(self, x: Tensor, residual: Any, weight: Tensor, *others: Any) -> Tensor:
        """`others` are the bias and, if there is a norm, its mean, variance, scale and shift."""
        derived = CONSTANTS.get(id(weight))
        if (
            derived is None
            or not _is_plain(x)
            or not (residual is None or _is_plain(residual))
            or is_intercepted()
        ):
            return self._run_in_pytorch(x, residual, weight, *others)
        x, x_traits = operand(in_format(x, True), "the input")
        traits = None
        if residual is not None:
            residual, traits = operand(in_format(residual, True), "the residual")
        signature = self, x_traits, traits, allows_tf32(x), *map(id, others)
        if (launch := derived.launches.get(signature)) is None:
            if (launch := self._bind(derived, x, residual, weight, others)) is None:
                return self._run_in_pytorch(x, residual, weight, *others)
            if len(derived.launches) >= MAX_LAUNCHES:
                derived.launches.clear()
            derived.launches[signature] = launch
        return launch(x, residual)

    def _bind(
        self, derived: Derived, x: Tensor, residual: Any, weight: Tensor, others: tuple[Any, ...]
    ) -> Launch | None:
        """Works out all that does not depend on the inputs' values."""
        bias_shape = None if others[0] is None else others[0].shape
        outline = Outline(
            x.shape, x.stride(), weight.shape, weight.stride(), bias_shape, x.dtype, x.is_cpu
        )
        describe: Any = transposed_geometry if self.is_transposed else forward_geometry
        described = describe(outline, *self.options)
        if not described or not all(each is None or id(each) in CONSTANTS for each in others):
            return None
        key = self.is_transposed and self.options[-2], self.eps, *map(id, others)
        if key not in derived.folded:
            # `others` are kept, so that their ids stay theirs.
            derived.folded[key] = *self._fold(weight, *others), others
        weights, bias, _ = derived.folded[key]
        if self.is_transposed:
            return self._bind_transposed(weights, bias, *described)
        traits = [None if each is None else operand(each, "")[1] for each in (x, bias, residual)]
        fusion = Fusion(self.activation, self.overwrites_residual, packed=True)
        checked = check_layer(
            "forward",
            (traits[0], weights.traits, *traits[1:]),
            (),
            described._replace(channels_last=True),
            allows_tf32(x),
            fusion,
        )

        def launch(x: Tensor, residual: Any) -> Tensor:
            addend, out = (None, residual) if fusion.in_place else (residual, None)
            try:
                return execute(checked, x, weights, (bias, addend), out)
            finally:
                weights.settle(checked.key)

        return launch

    def _bind_transposed(self, weight: Tensor, bias: Any, shape: Any, geometry: Any) -> Launch:
        """The pass dgrad has no epilogue, so PyTorch applies it."""
        geometry = geometry._replace(channels_last=True)
        addend = None if bias is None else bias.view(-1, *[1] * (len(shape) - 2))

        def launch(x: Tensor, residual: Any) -> Tensor:
            y = run_pass("dgrad", x, weight, None, shape, geometry)
            for each in addend, residual:
                if each is not None:
                    y.add_(each)
            return getattr(functional, self.activation)(y, inplace=True) if self.activation else y

        return launch

    def _fold(self, weight: Tensor, bias: Any, *norm: Any) -> tuple[Any, Any]:
        """The weights and the bias of a convolution that needs no norm after it."""
        with torch.inference_mode(False):  # they outlive this call
            if norm:
                weight, bias = self._with_norm(weight, bias, *norm)
            if self.is_transposed:
                return in_format(weight, True).clone(), bias
            return pack(weight.movedim(1, -1)), bias

    def _with_norm(
        self, weight: Tensor, bias: Any, mean: Tensor, variance: Tensor, scale: Any, shift: Any
    ) -> tuple[Tensor, Tensor]:
        factor = (variance.double() + self.eps).rsqrt() * (1 if scale is None else scale)
        centred = (0 if bias is None else bias) - mean.double()
        bias = centred * factor + (0 if shift is None else shift)
        factor, kernel = (
            factor.to(torch.promote_types(weight.dtype, torch.float32)),
            [1] * (weight.dim() - 2),
        )
        if self.is_transposed:  # the weight is `[C_in, C_out / groups, *kernel]`
            groups = self.options[-2]
            scaled = (
                weight.unflatten(0, (groups, -1)) * factor.view(groups, 1, -1, *kernel)
            ).flatten(0, 1)
        else:
            scaled = weight * factor.view(-1, 1, *kernel)
        return scaled.to(weight.dtype), bias.to(weight.dtype)

    def _run_in_pytorch(
        self, x: Tensor, residual: Any, weight: Tensor, bias: Any, *norm: Any
    ) -> Tensor:
        y = self.convolution(x, weight, bias, *self.options)
        if norm:
            mean, variance, scale, shift = norm
            y = functional.batch_norm(y, mean, variance, scale, shift, eps=self.eps)
        if residual is not None:
            y = y + residual
        return getattr(functional, self.activation)(y) if self.activation else y


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not (tensor.requires_grad and torch.is_grad_enabled())

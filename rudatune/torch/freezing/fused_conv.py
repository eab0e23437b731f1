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
from rudatune.torch.freezing.launches import ForwardLaunch
from rudatune.torch.geometry import Outline, forward_geometry, transposed_geometry
from rudatune.torch.passes import allows_tf32, check_layer, in_format, run_pass
from rudatune.torch_internals import has_interceptor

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
        launch = None
        if (derived := CONSTANTS.get(id(weight))) is not None and not has_interceptor():
            # Dynamo's guards have fixed the inputs' types, dtypes, devices and need for gradients,
            # and PyTorch's thread count and deterministic flag.
            signature = (
                self,
                type(x) is Tensor and (x.shape, x.stride(), x.data_ptr() & 15),
                type(residual) is Tensor and (residual.stride(), residual.data_ptr() & 15),
                x.is_cpu or allows_tf32(x),
                *map(id, others),
            )
            if (launch := derived.launches.get(signature)) is None:
                if len(derived.launches) >= MAX_LAUNCHES:
                    derived.launches.clear()
                launch = derived.launches[signature] = self._bind(
                    derived, x, residual, weight, others
                )
        if launch is None:
            return self._run_in_pytorch(x, residual, weight, *others)
        return launch(x, residual)

    def _bind(
        self, derived: Derived, x: Tensor, residual: Any, weight: Tensor, others: tuple[Any, ...]
    ) -> Launch | None:
        """Works out all that does not depend on the inputs' values. `None` leaves it to PyTorch."""
        if not all(each is None or _is_plain(each) for each in (x, residual)):
            return None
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
        if x.stride(1) != 1 or (residual is not None and residual.stride(1) != 1):
            inner = self._bind_forward(weights, bias, described, *_channels_last(x, residual))
            return lambda x, residual: inner(*_channels_last(x, residual))
        return self._bind_forward(weights, bias, described, x, residual)

    def _bind_forward(
        self, weights: Any, bias: Any, geometry: Any, x: Tensor, residual: Any
    ) -> Launch:
        traits = [None if each is None else operand(each, "")[1] for each in (x, bias, residual)]
        fusion = Fusion(self.activation, self.overwrites_residual, packed=True)
        checked = check_layer(
            "forward",
            (traits[0], weights.traits, *traits[1:]),
            (),
            geometry._replace(channels_last=True),
            allows_tf32(x),
            fusion,
        )
        return ForwardLaunch(checked, weights, bias).run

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


def _channels_last(x: Tensor, residual: Any) -> tuple[Tensor, Any]:
    return in_format(x, True), None if residual is None else in_format(residual, True)


def _is_plain(tensor: Tensor) -> bool:
    needs_grad = tensor.requires_grad and torch.is_grad_enabled()
    return type(tensor) is Tensor and not (needs_grad or tensor.is_neg())

"""Converting a model's convolution layers in place.

A layer gets a method of its own, and keeps its class. So parametrizations, lazy layers and code
that looks at a layer's type go on working.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from rudatune.torch.direct_calls import TO_PYTORCH, kind_of_call
from rudatune.torch.functional import THEIRS, convolve, convolve_transposed, convolve_tuned
from rudatune.torch_internals import CONV_METHOD, REPLICATE_METHOD, output_padding, padding_for_pad

Model = TypeVar("Model", bound=nn.Module)

# By the method that is replaced.
_KINDS = {
    CONV_METHOD: (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    "forward": (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
}
_serials = itertools.count()


def convert(model: Model) -> Model:
    """Make a model's convolution layers run through `rudatune.ops`, in place.

    It converts `Conv1d` to `Conv3d` and `ConvTranspose1d` to `3d`, and their subclasses unless
    those compute the convolution themselves. Parameters, hooks and the `state_dict` stay. The
    kernels are fastest after `model.to(memory_format=torch.channels_last)`.

    Args:
        model: A module, which may itself be such a layer.

    Returns:
        The same module.

    Raises:
        TypeError: `model` is not a `torch.nn.Module`.

    Example:
        >>> import torch
        >>> model = convert(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()))
        >>> model(torch.ones(1, 3, 6, 6)).shape
        torch.Size([1, 8, 4, 4])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    for layer in model.modules():
        for method, kinds in _KINDS.items():
            own = getattr(type(layer), method, None)
            if method not in vars(layer) and any(own is getattr(kind, method) for kind in kinds):
                _install(layer, method)
    return model


def revert(model: nn.Module) -> None:
    """Undoes `convert`."""
    for layer in model.modules():
        for name in [name for name, value in vars(layer).items() if isinstance(value, _Method)]:
            del vars(layer)[name]


class _Method:
    """A function bound to the layer that holds it: weakly, or the two would be a cycle."""

    def __init__(self, function: Callable[..., Any], layer: Any, *bound: Any) -> None:
        self.function, self.layer, self.bound = function, weakref.ref(layer), bound

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer()
        if layer is None:
            raise ReferenceError("this method's converted layer is gone: keep a reference to it")
        return self.function(layer, *self.bound, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.function, self.layer(), *self.bound)


class _ConvMethod(_Method):
    """It does the first steps of `convolve` itself, since each frame costs a small layer 1%."""

    def __init__(self, function: Callable[..., Any], layer: Any) -> None:
        super().__init__(function, layer)
        self.serial = next(_serials)

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        layer = self.layer()
        if layer is None or layer.padding_mode != "zeros" or is_dynamo_compiling():
            return super().__call__(input, weight, bias)
        stride, padding, dilation = layer.stride, layer.padding, layer.dilation
        kind, axes = kind_of_call(input, weight, self.serial), len(layer.kernel_size)
        if kind is TO_PYTORCH:
            return THEIRS[axes - 1](input, weight, bias, stride, padding, dilation, layer.groups)
        options = stride, padding, dilation, layer.groups
        return convolve_tuned(kind, axes, input, weight, bias, options)


def _install(layer: Any, method: str) -> None:
    if method == "forward":
        vars(layer)[method] = _Method(_forward_transposed, layer)
    else:
        vars(layer)[method] = _ConvMethod(_conv_forward, layer)
    vars(layer)[REPLICATE_METHOD] = _Method(_replicate, layer, method)
    vars(layer)["__reduce_ex__"] = _Method(_reduce, layer, method)


def _reduce(layer: Any, method: str, protocol: int) -> tuple[Any, ...]:
    """For `copy` and `pickle`. A shallow copy would else keep methods bound to the original."""
    kind: Any = type(layer)
    reduced: tuple[Any, ...] = kind.__reduce_ex__(layer, max(protocol, 2))
    if reduced[1] != (kind,) or len(reduced) < 3 or type(reduced[2]) is not dict:
        return reduced  # a subclass has its own way
    state = {name: value for name, value in reduced[2].items() if not isinstance(value, _Method)}
    return _new_converted, (kind, method), state, *reduced[3:]


def _new_converted(kind: Any, method: str) -> Any:
    layer = kind.__new__(kind)
    _install(layer, method)
    return layer


def _replicate(layer: Any, method: str) -> Any:
    """`DataParallel` copies a layer's attributes, and each copy must use its own weights."""
    replica = getattr(type(layer), REPLICATE_METHOD)(layer)
    _install(replica, method)
    return replica


def _conv_forward(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padding = layer.padding
    if layer.padding_mode != "zeros":
        ends, padding = padding_for_pad(layer), 0
        input = nn.functional.pad(input, ends, mode=layer.padding_mode)
    options = layer.stride, padding, layer.dilation, layer.groups
    return convolve(len(layer.kernel_size), input, weight, bias, *options)


def _forward_transposed(layer: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
    if layer.padding_mode != "zeros":
        return type(layer).forward(layer, input, output_size)  # which raises
    axes, stride, padding = len(layer.kernel_size), layer.stride, layer.padding
    extra = output_padding(layer, input, output_size)
    options = stride, padding, tuple(extra), layer.groups, layer.dilation
    return convolve_transposed(axes, input, layer.weight, layer.bias, *options)

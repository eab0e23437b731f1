"""The kinds of call of which PyTorch's kernels have won every pass. Those go straight to it.

Between a model's layers Python runs from a cold cache. The usual steps to a candidate would add a
tenth to a small layer, and a backward pass in Python as much again. PyTorch is right on any
arguments, so fewer steps can tell them apart.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rudatune.kernels.tasks import ConvPass
from rudatune.ops import TUNER
from rudatune.ops.dispatch import CheckedArguments
from rudatune.ops.torch_candidate import is_the_plain_layer
from rudatune.tuner.schedule import MAX_KEYS, Countdown, put_within

TO_PYTORCH = object()

_routes = TUNER._routes
_UNKNOWN = -1, None

# By kind of call: the routes' generation and, if PyTorch won, the countdowns of its passes' routes.
_known: dict[object, tuple[int, tuple[Countdown, ...] | None]] = {}
# By pass, and by the input's shape, the weight's shape, the dtype and the geometry.
_passes: dict[tuple[ConvPass, object], CheckedArguments] = {}


def kind_of_call(x: Any, weight: Any, layer: object) -> object:
    """`TO_PYTORCH`; or else the kind to give to `note_winners`, or `None` if that is needless.

    `layer` stands for the weight's shape and the options.
    """
    if type(x) is not Tensor:
        return None
    try:
        kind = (
            x.shape,
            x.stride(),
            dtype := x.dtype,
            x.is_cpu,
            layer,
            torch.is_grad_enabled() and (x.requires_grad, weight.requires_grad),
            torch.get_num_threads(),
            dtype is torch.float32 and torch.is_autocast_enabled("cpu"),
        )
        generation, countdowns = _known.get(kind, _UNKNOWN)
    except (RuntimeError, AttributeError, TypeError):  # nested, no tensor, or an option is a list
        return None
    if generation != _routes.generation:
        return kind
    if countdowns is None:
        return None
    for countdown in countdowns:
        countdown.left -= 1
        if countdown.left < 0 and not countdown.is_put_off():  # the tuner needs to see a call
            _known.pop(kind, None)
            return None
    return TO_PYTORCH


def note_pass(conv_pass: ConvPass, layer: object, checked: CheckedArguments) -> None:
    put_within(_passes, (conv_pass, layer), checked, MAX_KEYS)


def note_winners(
    kind: object, x: Tensor, weight: Tensor, geometry: object, transposed_shape: object = None
) -> None:
    """After a layer's call. Nothing is noted until its backward passes have been answered too.

    `transposed_shape` is that of a transposed layer's result. There dgrad and forward swap roles.
    """
    generation = _routes.generation
    layer = transposed_shape or x.shape, weight.shape, x.dtype, geometry
    needed: list[ConvPass] = ["dgrad" if transposed_shape else "forward"]
    if torch.is_grad_enabled():
        needed += ["forward" if transposed_shape else "dgrad"] if x.requires_grad else []
        needed += ["wgrad"] if weight.requires_grad else []
    countdowns = []
    for conv_pass in needed:
        checked = _passes.get((conv_pass, layer))
        caller = checked and _routes.plain_caller(checked.tunables, checked.device, checked.key)
        if not (checked and caller):
            return
        if caller.answer.names[0] != "torch" or not (x.is_cpu and is_the_plain_layer(checked.task)):
            put_within(_known, kind, (generation, None), MAX_KEYS)
            return
        countdowns.append(caller.answer.countdown)
    put_within(_known, kind, (generation, tuple(filter(None, countdowns))), MAX_KEYS)

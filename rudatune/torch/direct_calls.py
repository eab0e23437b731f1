"""The kinds of call that PyTorch's kernel has won, which go straight to it.

Between a model's layers Python runs from a cold cache, and the usual steps to a candidate would
add a tenth to a small layer. PyTorch is right on any arguments, so fewer steps can tell them apart.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from rudatune.ops import TUNER
from rudatune.ops.dispatch import CheckedArguments
from rudatune.ops.torch_candidate import is_the_plain_layer
from rudatune.tuner.schedule import MAX_KEYS, Countdown, put_within

_routes = TUNER._routes
_UNKNOWN = -1, None

# By kind of call: the routes' generation, and if PyTorch won, the calls until the tuner needs one.
_known: dict[object, tuple[int, Countdown | None]] = {}


def kind_of_call(x: Any, weight: Any, options: object) -> object:
    """`None` unless it is inference."""
    if type(x) is not Tensor or torch.is_grad_enabled():
        return None
    try:
        state = x.is_cpu, torch.get_num_threads(), torch.is_autocast_enabled("cpu")
        return x.shape, x.stride(), x.dtype, weight.shape, options, state
    except (RuntimeError, AttributeError):  # a nested tensor, or no tensor
        return None


def goes_to_pytorch(kind: object) -> bool:
    try:
        generation, countdown = _known.get(kind, _UNKNOWN)
    except TypeError:  # an option is a list
        return False
    if countdown is None or generation != _routes.generation:
        return False
    countdown.left -= 1
    if countdown.left >= 0 or countdown.is_put_off():
        return True
    _known.pop(kind, None)
    return False


def note_winner(kind: object, checked: CheckedArguments) -> None:
    """After a call that the tuner has answered."""
    generation = _routes.generation
    if kind is None or _known.get(kind, _UNKNOWN)[0] == generation:
        return
    if answer := _routes.plain_answer(checked.tunables, checked.device, checked.key):
        has_won = answer.names[0] == "torch" and is_the_plain_layer(checked.task)
        countdown = (answer.countdown or Countdown(sys.maxsize)) if has_won else None
        put_within(_known, kind, (generation, countdown), MAX_KEYS)

"""The tensors of frozen models, and what has been made from each.

Dynamo hands a graph its weights as arguments, and may run one graph for several modules. So what
is made from a weight is found by the tensor, and goes when that does.
"""

from __future__ import annotations

import os
import weakref
from typing import Any, NamedTuple

from torch import Tensor


class Derived(NamedTuple):
    """What has been made from one weight. None of it refers to the weight."""

    folded: dict[Any, Any]  # by the bias and the norm
    launches: dict[Any, Any]  # by those too, the fused convolution and its inputs' traits


CONSTANTS: dict[int, Derived] = {}  # by the tensor's id


def mark_constant(tensor: Tensor) -> None:
    CONSTANTS[id(tensor)] = Derived({}, {})
    weakref.finalize(tensor, CONSTANTS.pop, id(tensor))


def _forget_launches() -> None:
    for derived in list(CONSTANTS.values()):
        derived.launches.clear()


if hasattr(os, "register_at_fork"):  # a child may not be able to run the candidate `torch`
    os.register_at_fork(after_in_child=_forget_launches)

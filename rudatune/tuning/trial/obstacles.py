"""What keeps a call from being tuned: a tracer, a device with no clock, data with no copy."""

from __future__ import annotations

import sys
from typing import Any

from rudatune.results.request import Request
from rudatune.tunable_set import SetSpec
from rudatune.tuning.trial.failures import NotRepeatable, NotTunable
from rudatune.values.kind import Access
from rudatune.values.trees import TooLarge, Tree, outer_parts, walk

_TRACED = "its inputs are being traced, and hold no data"


def is_traced(inputs: tuple[Any, ...]) -> bool:
    """Whether this is a pass that computes nothing, such as an export or one on meta tensors."""
    if "torch" not in sys.modules and "jax" not in sys.modules:
        return False
    if "jax" in sys.modules and not sys.modules["jax._src.core"].trace_state_clean():
        return True  # under `jax.jit`, real inputs too give a traced result
    if "torch" in sys.modules:
        from rudatune.torch_internals import is_tracing

        if is_tracing():
            return True
    try:
        nodes = walk(inputs, "inputs", outer_parts)
        return any(node.kind and node.kind.access is Access.TRACED for node in nodes)
    except TooLarge:  # which matters only if the call comes to be tuned
        return False


def holds_no_data(request: Request) -> bool:
    return request.device.kind == "meta" or is_traced(request.inputs)


def check_device(request: Request) -> None:
    """Raises `NotTunable`."""
    if holds_no_data(request):
        raise NotTunable(_TRACED)
    if not request.device._is_timed:
        raise NotTunable(f"calls on {request.device} cannot be timed", request.device.kind)


def check_inputs(tree: Tree, spec: SetSpec) -> None:
    """Raises `NotTunable` unless trials on `tree` would leave the caller's data alone."""
    for path, value, kind, _ in tree.nodes.values():
        access = kind.access if kind else None
        if access is Access.TRACED:
            raise NotTunable(_TRACED)
        if access is Access.UNTIMEABLE:
            place = value.device.type
            raise NotTunable(f"{path} is on {place}, where calls cannot be timed", place)
        # The author's check is given the inputs of two runs, so those cannot be one array.
        is_copied = access is not Access.UNCOPYABLE and not (
            access is Access.RESTORED and spec.check
        )
        if id(value) in tree.private and not is_copied:
            raise NotRepeatable(
                f"{path} is a {type(value).__name__}, which cannot be copied for trials. List the "
                "input in read_only if no candidate changes it, give the set an input_fn, or "
                "describe the type with register_type.",
                (spec.name, type(value).__name__),
            )

"""The module that `freeze` returns: a snapshot of a model, run through `torch.compile`."""

from __future__ import annotations

import copy
import itertools
import linecache
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from rudatune.torch.freezing.constants import mark_constant
from rudatune.torch.freezing.rewrite import rewrite
from rudatune.torch.layers import revert

_serials = itertools.count()


def freeze(model: nn.Module) -> nn.Module:
    """A copy of a model for inference, with its convolutions fused and their weights packed.

    Each convolution is tuned together with its batch norm, addition and activation, against
    PyTorch's own run of them. Everything else runs as it did. The first call captures the graph.

    Args:
        model: A module in evaluation mode. It is left as it is, and later changes have no effect.

    Returns:
        A new module with no parameters, which takes and returns what the model does.

    Raises:
        TypeError: `model` is not a `torch.nn.Module`.
        ValueError: The model, or a part of it, is in training mode.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
        >>> freeze(model)(torch.ones(1, 3, 6, 6)).shape
        torch.Size([1, 8, 4, 4])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze takes a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, Frozen):
        return model
    for name, module in model.named_modules():
        if module.training and not isinstance(module, Frozen):
            part = f"its module {name!r}" if name else "the model"
            raise ValueError(
                f"freeze is for inference, but {part} is in training mode: call model.eval() first"
            )
    return Frozen(model)


class Frozen(nn.Module):  # type: ignore[misc]
    """The snapshot is no submodule, so nothing can change its weights once they are packed."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        with torch.inference_mode(False):  # so that it can be called in any mode
            snapshot = copy.deepcopy(model).requires_grad_(False)
        revert(snapshot)
        for tensor in itertools.chain(snapshot.parameters(), snapshot.buffers()):
            mark_constant(tensor)
        for module in filter(_is_plain_sequence, snapshot.modules()):
            module.forward = _unrolled(list(module))
        call = _new_function([snapshot], "*args, **kwargs", ["return m0(*args, **kwargs)"])
        self._call = torch.compile(call, backend=rewrite)
        object.__setattr__(self, "_snapshot", snapshot)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def extra_repr(self) -> str:
        return type(self._snapshot).__name__

    def __reduce__(self) -> tuple[Any, ...]:
        # An unrolled `forward` can be neither copied nor pickled. It is made again.
        model = copy.deepcopy(self._snapshot)
        for module in model.modules():
            if hasattr(vars(module).get("forward"), "is_unrolled"):
                del module.forward
        return Frozen, (model,)


def _is_plain_sequence(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)


def _unrolled(modules: Sequence[nn.Module]) -> Any:
    """A `Sequential`'s `forward`. With a graph break in a loop, Dynamo would capture none of it."""
    steps = [f"input = m{index}(input)" for index in range(len(modules))]
    forward = _new_function(modules, "input", [*steps, "return input"])
    forward.is_unrolled = True
    return forward


def _new_function(modules: Sequence[nn.Module], parameters: str, body: list[str]) -> Any:
    """With code of its own, since Dynamo keeps only a few graphs for each code object."""
    lines = [
        f"def close_over({', '.join(f'm{index}' for index in range(len(modules)))}):",
        f"    def forward({parameters}):",
        *(f"        {line}" for line in body),
        "    return forward",
    ]
    name, source = f"<rudatune.torch.freeze {next(_serials)}>", [f"{line}\n" for line in lines]
    linecache.cache[name] = 0, None, source, name  # for tracebacks
    namespace: dict[str, Any] = {}
    exec(compile("".join(source), name, "exec"), namespace)
    return namespace["close_over"](*modules)

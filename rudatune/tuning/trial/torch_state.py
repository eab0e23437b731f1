"""PyTorch's state in the calling thread: its tracers, hooks, modes and random generators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

_TRACING_MODES = ("FAKE", "PROXY", "FUNCTIONAL")


def is_tracing() -> bool:
    """Under export, `make_fx`, `jit.trace`, a fake mode, or a transform such as `vmap`."""
    keys = [getattr(torch._C._TorchDispatchModeKey, name) for name in _TRACING_MODES]
    return bool(
        any(torch._C._get_dispatch_mode(key) is not None for key in keys)
        or torch._ops._len_torch_dispatch_stack_pre_dispatch()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.fx._symbolic_trace._is_fx_tracing_flag
    )


@contextlib.contextmanager
def outside_callers_hooks() -> Iterator[None]:
    """Grad mode and autocast stay as they are, since they change what a candidate computes.

    Checkpointing counts the tensors that are saved, and its selective form the operators that
    run, so neither may see a trial. Autocast's cache would keep every copy of a weight alive.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        autograd = torch._C._autograd
        if hasattr(autograd, "_top_saved_tensors_default_hooks"):
            while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
                stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
                autograd._pop_saved_tensors_default_hooks()
        else:  # before PyTorch 2.8 they can only be covered by others, which takes a little time
            detach = torch.Tensor.detach
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(detach, lambda x: x))
        yield


def generators() -> list[Any]:
    """The global ones. A GPU's exists once PyTorch has used that GPU's driver."""
    return [torch.default_generator, *torch.cuda.default_generators]

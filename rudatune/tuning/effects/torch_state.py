"""PyTorch's hooks and modes in the calling thread, which must not see a run that does not count."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rudatune.torch_internals import saved_tensor_hooks, without_modes_and_saved_tensor_hooks


@contextlib.contextmanager
def outside_callers_hooks() -> Iterator[None]:
    """Grad mode and autocast stay as they are, since they change what a candidate computes.

    Checkpointing counts the tensors that are saved, and its selective form the operators that
    run, so neither may see a trial. Autocast's cache would keep every copy of a weight alive.
    Backward passes stay on this thread, so that a cold key in one can borrow this tuning's lock.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_modes_and_saved_tensor_hooks())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


@contextlib.contextmanager
def deferring_saved_tensor_hooks() -> Iterator[Callable[[], None]]:
    """For a run that may turn out not to count. If it does, call what this gives."""
    hooks: Any = saved_tensor_hooks()
    saved: list[list[Any]] = []  # each a packed tensor, and the function that unpacks it

    def pack(tensor: Any) -> list[Any]:
        saved.append([tensor.detach(), lambda packed: packed])
        return saved[-1]

    def run_hooks() -> None:
        for each in saved:
            each[:] = hooks[0](each[0]), hooks[1]

    with contextlib.ExitStack() as stack:
        if hooks is not None:
            own = torch.autograd.graph.saved_tensors_hooks(pack, lambda each: each[1](each[0]))
            stack.enter_context(own)
        yield run_hooks

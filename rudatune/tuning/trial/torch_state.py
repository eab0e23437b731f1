"""PyTorch's state in the calling thread: its hooks, modes and random generators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from rudatune.torch_internals import without_modes_and_saved_tensor_hooks


@contextlib.contextmanager
def outside_callers_hooks() -> Iterator[None]:
    """Grad mode and autocast stay as they are, since they change what a candidate computes.

    Checkpointing counts the tensors that are saved, and its selective form the operators that
    run, so neither may see a trial. Autocast's cache would keep every copy of a weight alive.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_modes_and_saved_tensor_hooks())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


def generators() -> list[Any]:
    """The global ones. A GPU's exists once PyTorch has used that GPU's driver."""
    return [torch.default_generator, *torch.cuda.default_generators]

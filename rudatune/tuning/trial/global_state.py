"""Keeping trials from leaving a trace in the global random generators or in PyTorch."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


class RandomState:
    """The global generators of `random`, NumPy and PyTorch, as they were when this was made."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state(legacy=False)
        self._torch = {id(each): each.get_state() for each in _torch_generators()}

    def restore(self) -> bool:
        """Returns whether anything had been drawn."""
        has_drawn = False
        if random.getstate() != self._python:
            random.setstate(self._python)
            has_drawn = True
        if not _is_same(np.random.get_state(legacy=False), self._numpy):
            np.random.set_state(self._numpy)
            has_drawn = True
        for generator in _torch_generators():
            if (saved := self._torch.get(id(generator))) is None:  # a trial made it
                generator.manual_seed(generator.initial_seed())
                self._torch[id(generator)] = generator.get_state()
                has_drawn = True
            elif not generator.get_state().equal(saved):
                generator.set_state(saved)
                has_drawn = True
        return has_drawn


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Around all of a tuning, its `input_fn` and its check included."""
    with contextlib.ExitStack() as stack:
        if "torch" in sys.modules:
            from rudatune.tuning.trial.torch_state import outside_callers_hooks

            stack.enter_context(outside_callers_hooks())
        stack.callback(RandomState().restore)
        yield


def _torch_generators() -> list[Any]:
    if "torch" not in sys.modules:
        return []
    from rudatune.tuning.trial.torch_state import generators

    return generators()


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_is_same(first[k], second[k]) for k in first)
    return bool(
        first.tobytes() == second.tobytes() if hasattr(first, "tobytes") else first == second
    )

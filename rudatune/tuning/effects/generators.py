"""The random generators that trials share with the caller, and must leave as they found them."""

from __future__ import annotations

import random
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np


class SharedGenerators:
    """The global ones of `random`, NumPy, PyTorch and Numba, and any `others`, as they are now."""

    def __init__(self, others: Sequence[Any] = ()) -> None:
        self._others = others
        self._clocks, self._saved = _other_threads_clocks(), self._read()
        self._numba = _numba_states()
        self._own_ends: list[Any] = []  # states that a trial alone has led to

    def have_moved(self) -> bool:
        is_same = _comparable(self._read()) == _comparable(self._saved)
        return not is_same or _numba_states() != self._numba

    def rewind(self) -> bool:
        """Undo the draws since the last call. Returns whether there were any.

        If another thread has run meanwhile, the draws may be its own, and it would get the same
        numbers again. So they stand, unless they are exactly those of an earlier trial.
        """
        now, has_drawn = self._read(), self._rewind_numba()
        before, self._clocks = self._clocks, _other_threads_clocks()
        if (end := _comparable(now)) == _comparable(self._saved):
            return has_drawn
        if end not in self._own_ends:
            if before is None or before != self._clocks:
                self._saved, self._own_ends = now, []
                return True
            self._own_ends = [*self._own_ends[-7:], end]
        for generator in now:
            if generator in self._saved:
                _set_state(generator, self._saved[generator])
            else:  # PyTorch's, which a trial has made
                self._saved[generator] = generator.manual_seed(generator.initial_seed()).get_state()
        return True

    def _read(self) -> dict[Any, Any]:
        generators = [random, np.random, *self._others]
        if (torch := sys.modules.get("torch")) is not None:
            # A GPU's exists once PyTorch has used that GPU's driver.
            generators += [torch.default_generator, *torch.cuda.default_generators]
        return {generator: _state_of(generator) for generator in generators}

    def _rewind_numba(self) -> bool:
        """Numba's belong to the thread, so they can always be put back."""
        now = _numba_states()
        changed = {place: state for place, state in self._numba.items() if now[place] != state}
        for place, state in changed.items():
            sys.modules["numba._helperlib"].rnd_set_state(place, state)
        self._numba = now | self._numba
        return bool(changed)


def _state_of(generator: Any) -> Any:
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(bits := getattr(generator, "bit_generator", generator), np.random.BitGenerator):
        return bits.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(bits := getattr(generator, "bit_generator", generator), np.random.BitGenerator):
        bits.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return [_comparable(part) for part in state.values()]
    return np.asarray(state).tobytes() if hasattr(state, "shape") else state


def _numba_states() -> dict[int, Any]:
    """By address. Numba can seed its generators, but has no public way to read or restore them."""
    if (numba := sys.modules.get("numba._helperlib")) is None:
        return {}
    places = numba.rnd_get_np_state_ptr(), numba.rnd_get_py_state_ptr()
    return {place: numba.rnd_get_state(place) for place in places}


def _other_threads_clocks() -> dict[int, int] | None:
    """The CPU time of each other Python thread, or `None` if it cannot be read."""
    own = threading.get_native_id()
    others = [each.native_id for each in threading.enumerate() if each.native_id not in (own, None)]
    if others and sys.platform != "linux":
        return None
    clocks = {}
    for thread in filter(None, others):
        try:
            # Linux's id of a thread's clock. `pthread_getcpuclockid` may crash on an ended thread.
            clocks[thread] = time.clock_gettime_ns(~thread << 3 | 6)
        except OSError:
            continue
    return clocks

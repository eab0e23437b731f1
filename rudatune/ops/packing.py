"""Weights that never change, kept in the form that their kernel reads."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from rudatune.fork_guard import NO_FORK
from rudatune.kernels.cpu.panels import Panels
from rudatune.kernels.cpu.views import view_of
from rudatune.ops.operands import PlainTraits, Traits, byte_range, named_traits, operand
from rudatune.raw_memory import view_at

Form = tuple[Any, int]  # an array, and its address


def pack(weights: Any) -> Any:
    """A snapshot of `weights` that keeps the form which the winning kernel reads.

    Args:
        weights: An array that the operations take. Later changes to it have no effect.

    Returns:
        An immutable object with a `shape` and a `dtype`. Pass it as `weights` to `conv_forward`, or
        as `b` to `matmul`, together with arrays of the same kind and device.

    Raises:
        TypeError: `weights` is no array, or has a dtype that the operations do not take.

    Example:
        >>> import numpy as np
        >>> from rudatune.ops import matmul
        >>> b = pack(np.eye(2))
        >>> matmul(np.array([[-1.0, 2.0]]), b, activation="relu")
        array([[0., 2.]])
    """
    return weights if type(weights) is PackedWeights else PackedWeights(weights)


class PackedWeights:
    """It holds only the forms that winners read. Any one of them can be made from any other."""

    def __init__(self, weights: Any) -> None:
        weights, traits = operand(weights, "weights")
        given = named_traits(["weights"], traits)["weights"]
        snapshot, self.traits = operand(_dense_copy(weights, given), "weights")
        self.shape, self.dtype = tuple(given.shape), weights.dtype
        self._like = given.adapter.empty(weights, (0,), None) if given.place == "cpu" else None
        # By the panels that they hold; `None` is the plain weights.
        self._forms: dict[Panels | None, Form] = {None: (snapshot, given.adapter.address(snapshot))}
        self._winners: dict[object, Panels | None] = {}  # by key
        self._latest: Panels | None = None
        self._has_new_forms = False

    def form(self, panels: Panels | None) -> Form:
        """For a candidate, which must keep the array while it runs."""
        self._latest = panels
        return self._forms.get(panels) or self._add(panels)

    def plain(self) -> Any:
        return self.form(None)[0]

    def settle(self, key: object) -> None:
        """After a call, whose last run was the winner's. Drops the forms that only trials read."""
        if self._has_new_forms or not self._winners:
            with NO_FORK:
                self._has_new_forms = False
                self._winners[key] = self._latest
                wanted = self._winners.values()
                kept = {panels: form for panels, form in self._forms.items() if panels in wanted}
                self._forms = kept or self._forms

    def _add(self, panels: Panels | None) -> Form:
        traits = Traits(*self.traits)
        view = functools.partial(view_of, layout=traits.layout, dtype=traits.dtype_name)  # type: ignore[arg-type]
        with NO_FORK:
            forms = self._forms.copy()
            if None not in forms:
                own, (packed, _) = next((own, form) for own, form in forms.items() if own)
                plain = traits.adapter.empty(self._like, self.shape, None)
                forms[None] = plain, traits.adapter.address(plain)
                own.unpack(packed, view(forms[None][1]))
            if panels is not None and panels not in forms:
                packed = panels.pack(view(forms[None][1]))
                forms[panels] = packed, packed.ctypes.data
            self._forms, self._has_new_forms = forms, True
        return forms[panels]

    def __reduce__(self) -> tuple[Any, ...]:
        return pack, (self.plain(),)

    def __repr__(self) -> str:
        return f"<packed weights of shape {self.shape} and {self.dtype}>"


def weights_operand(weights: Any, name: str) -> tuple[Any, PlainTraits]:
    """As `operand`, where packed weights may stand."""
    return (weights, weights.traits) if type(weights) is PackedWeights else operand(weights, name)


def _dense_copy(array: Any, traits: Traits) -> Any:
    """By way of the host, since not every array library can copy a strided array on a GPU."""
    adapter, layout = traits.adapter, traits.layout
    copy, itemsize = adapter.empty(array, layout.shape, None), adapter.itemsize(array)
    if math.prod(layout.shape):
        memory, (low, high) = adapter.memory(array, None), byte_range(layout, itemsize)
        span = memory.read(adapter.address(array) + low, high - low)
        bits = np.dtype(f"u{itemsize}")
        elements = view_at(span.ctypes.data - low, layout.shape, layout.strides, bits)
        memory.write(adapter.address(copy), elements.ravel().view(np.uint8))
        memory.read(adapter.address(copy), 1)  # waits, so that any stream may use the copy
    return copy

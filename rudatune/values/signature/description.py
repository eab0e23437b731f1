"""A signature in the form that is stored: a template, and the numbers that fill it in."""

from __future__ import annotations

import enum
import re
import zlib
from collections.abc import Sequence
from typing import Any

from rudatune.values.signature.atoms import Atoms, Role, role_of

_WIDTHS = {Role.NUMPY: 3, Role.OTHER_ARRAY: 3, Role.TENSOR: 6}
_OVERLAPS = {0: "starts with", 1: "runs into", -1: "starts within"}


class Signature:
    """`template` has all that must be the same, and `values` the parts that may come to vary.

    Sizes are kept as they are. A scalar is the caller's data, so only a digest of it is kept.
    """

    def __init__(self, atoms: Atoms, captured: int) -> None:
        """The last `captured` values are numbers that the reference captures."""
        self.atoms = atoms
        self.values: list[int] = []
        self.scalar_places: dict[int, int] = {}  # by its place in `values`, that in `atoms`
        words, at = [], 0
        while at < len(atoms) - 2:
            cls, role = atoms[at], role_of(atoms[at])
            width = _WIDTHS.get(role, 1)
            own = atoms[at + 1 : at + 1 + width]
            is_array = role in _WIDTHS
            words.append(self._array(cls, *own) if is_array else self._other(cls, role, at + 1))
            at += 1 + width
        if captured:
            words[-captured:] = [f"captured {word}" for word in words[-captured:]]
        overlaps, torch_state = atoms[-2:]
        words += [f"array {a} {_OVERLAPS[sign]} array {b}" for a, b, sign in overlaps]
        if torch_state:
            words += ["no_grad"] * (not torch_state[0]) + ["autocast"] * torch_state[1]
        self.template = ", ".join(words)

    def __str__(self) -> str:
        return filled_in(self.template, self.values)

    def _other(self, cls: type, role: Role, place: int) -> str:
        atom, name = self.atoms[place], cls.__name__
        if role is Role.OPTION:
            is_named = isinstance(atom, enum.Enum | type)
            return (
                f"{name}.{getattr(atom, 'name', None) or atom.__name__}" if is_named else str(atom)
            )
        if role is Role.FUNCTION:
            return str(getattr(atom, "co_qualname", atom))
        if role is Role.OPAQUE:
            return name
        if role is Role.SEQUENCE and isinstance(atom, tuple):
            return f"{name} of {atom[0]}"
        self.scalar_places[len(self.values)] = place
        self.values.append(_digest(atom))
        return f"{name} ?"

    def _array(self, cls: type, shape: Any, strides: Any, dtype: Any, *tensor: Any) -> str:
        # Code takes other paths for an empty axis or a single element, so those sizes never vary.
        sizes = [str(size) if size < 2 else "#" for size in shape]
        self.values += [int(size) for size in shape if size >= 2]
        words = [f"{cls.__name__} {str(dtype).removeprefix('torch.')}[{','.join(sizes)}]"]
        if isinstance(strides, tuple) and 0 not in shape:
            itemsize = 1 if tensor else getattr(dtype, "itemsize", None)
            words += self._layout(shape, strides, itemsize)
        elif isinstance(strides, str):
            words.append(strides)
        if tensor:
            words += ["requires_grad"] * tensor[0] + ["conjugated"] * tensor[1]
        return " ".join(words)

    def _layout(self, shape: Any, strides: Any, itemsize: int | None) -> list[str]:
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        order = sorted(axes, key=lambda axis: -abs(strides[axis]))
        words = [] if order == axes else [f"in the order {''.join(map(str, order))}"]
        expected = itemsize or (abs(strides[order[-1]]) if order else 0)
        for axis in reversed(order):
            if strides[axis] == 0:
                words.append(f"broadcast along {axis}")
                continue
            if strides[axis] < 0:
                words.append(f"reversed along {axis}")
            if abs(strides[axis]) != expected:
                words.append(f"with gaps along {axis} ?")
                self.values.append(_digest(str(strides[axis])))
            expected = abs(strides[axis]) * shape[axis]
        return words


def filled_in(template: str, values: Sequence[object]) -> str:
    """For people: each size stands in its place, and digests and captures are left out."""
    remaining, text = iter(values), ""
    for character in template:
        value = next(remaining, "") if character in "#?" else character
        text = text.rstrip() if character == "?" else text + str(value)
    return re.sub(r"(^|, )captured \w+", "", text) or "no inputs"


def _digest(atom: Any) -> int:
    """An integer keeps its lowest bits, which say what it is a multiple of. The rest are odd."""
    is_integer = hasattr(atom, "__index__")
    text = hex(atom) if is_integer else repr(atom)
    return zlib.crc32(text.encode(errors="replace")) << 4 | (int(atom) & 15 if is_integer else 1)

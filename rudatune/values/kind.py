"""What the tuner needs to know about a type: how to copy, compare and record its values."""

from __future__ import annotations

import copy
import enum
from typing import Any

Parts = list[tuple[str, Any]]  # each with its label, which continues a path: `[0]`, `.data`


class Access(enum.Enum):
    """How trials can use a value."""

    COPIED = enum.auto()
    RESTORED = enum.auto()  # it cannot be rebuilt, so its memory is saved and put back
    UNCOPYABLE = enum.auto()  # it holds the caller's data, so it must be `read_only`
    UNTIMEABLE = enum.auto()  # it is on a device that has no stopwatch
    TRACED = enum.auto()  # it stands for data, and has none


class Incomparable(Exception):
    """The message names the value, as in "a generator"."""


class Kind:
    """By default a value has no parts, and is copied whole.

    A value with no kind is a leaf: a plain array, which is copied as raw memory, or an object that
    passes through as it is.
    """

    access = Access.COPIED
    is_array = False  # its parts are only its own storage, and hold no other input
    is_copied_if_read_only = False

    def is_mutable(self, value: Any) -> bool:
        """An immutable value is rebuilt only if one of its parts is replaced."""
        return True

    def parts(self, value: Any) -> Parts:
        """What is copied separately, and given to `build`."""
        return []

    def build(self, like: Any, parts: list[Any]) -> Any:
        """A copy of `like` that has these parts."""
        return copy.deepcopy(like)

    def contents(self, value: Any) -> Parts:
        """What decides whether two values agree. May raise `Incomparable`.

        A first label of `""` means that the value is compared as that part, whatever its type.
        """
        return self.parts(value)

    def outline(self, value: Any) -> Any:
        """What a recorded miss keeps of it, with no data outside arrays. `None` is nothing."""
        return None

    def make_up(self, cls: type, outline: Any) -> Any:
        """A value that has this outline."""
        raise ValueError(f"a {cls.__name__} cannot be made up; tune it in Python")


class MutableContainer(Kind):
    """It is copied first and filled afterwards, so it may hold itself."""

    def empty_copy(self, like: Any) -> Any:
        return copy.copy(like)

    def fill(self, container: Any, parts: list[Any]) -> None:
        raise NotImplementedError

    def build(self, like: Any, parts: list[Any]) -> Any:
        self.fill(built := self.empty_copy(like), parts)
        return built


class Inaccessible(Kind):
    """A value that can be neither copied nor compared."""

    def __init__(self, access: Access) -> None:
        self.access = access

    def is_mutable(self, value: Any) -> bool:
        return False

    def contents(self, value: Any) -> Parts:
        raise Incomparable(f"a {type(value).__name__}")


UNCOPYABLE, UNTIMEABLE, TRACED = map(
    Inaccessible, [Access.UNCOPYABLE, Access.UNTIMEABLE, Access.TRACED]
)

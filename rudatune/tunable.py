"""Candidates: a single one, and the family that a space of configurations gives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import attrs

from rudatune.space import Config, Space, config_label

F_co = TypeVar("F_co", bound=Callable[..., Any], covariant=True)


def check_name(name: object, what: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, not {type(name).__name__}")
    if not name:
        raise ValueError(f"{what} must not be empty")


def check_callable(fn: object, what: str) -> None:
    if not callable(fn):
        raise TypeError(f"{what} must be callable, not {type(fn).__name__}")


def _copy_meta(meta: Mapping[str, Any]) -> Mapping[str, Any]:
    return dict(meta)


@attrs.frozen
class Tunable(Generic[F_co]):
    """One candidate: an implementation of the operation, with a name.

    Args:
        name: Identifies it in stored results, so keep it stable.
        fn: Called with the inputs. It may raise `Unsupported` to refuse them.
        meta: Anything that the set's heuristic should be able to read.
        prepare: `prepare(key)` compiles ahead of the trials, perhaps in another process.

    Raises:
        TypeError: `name` is no string, or `fn` or `prepare` is not callable.
        ValueError: `name` is empty.

    Example:
        >>> Tunable("builtin", sorted, meta={"stable": True}).fn([2, 1])
        [1, 2]
    """

    name: str
    fn: F_co = attrs.field(hash=False)
    meta: Mapping[str, Any] = attrs.field(
        factory=dict, converter=_copy_meta, kw_only=True, hash=False
    )
    prepare: Callable[[Any], object] | None = attrs.field(default=None, kw_only=True, eq=False)

    def __attrs_post_init__(self) -> None:
        check_name(self.name, "a candidate's name")
        check_callable(self.fn, f"the function of candidate {self.name!r}")
        if self.prepare is not None:
            check_callable(self.prepare, f"`prepare` of candidate {self.name!r}")


AnyTunable = Tunable[Callable[..., Any]]


@attrs.frozen(eq=False)
class Family:
    """The candidates of one `with_space`. Each is built when it is asked for."""

    name: str
    space: Space
    make: Callable[..., Callable[..., Any]]
    prepare: Callable[..., object] | None
    _made: dict[int, Callable[..., Any]] = attrs.field(factory=dict, init=False)

    def __iter__(self) -> Iterator[AnyTunable]:
        return (self._tunable(position, config) for position, config in self.space._walk())

    def at(self, position: int) -> AnyTunable:
        return self._tunable(position, self.space._config_at(position))

    def find(self, name: str) -> AnyTunable | None:
        if not (name.startswith(f"{self.name}[") and name.endswith("]")):
            return None
        position = self.space._position_of(name[len(self.name) + 1 : -1])
        return None if position is None else self.at(position)

    def function(self, position: int) -> Callable[..., Any]:
        if position not in self._made:
            fn = self.make(**self.space._config_at(position))
            check_callable(fn, f"what `make` of space {self.name!r} returns")
            self._made[position] = fn
        return self._made[position]

    def _tunable(self, position: int, config: Config) -> AnyTunable:
        return Tunable(
            f"{self.name}[{config_label(config)}]",
            Configured(self, position),
            meta=config,
            prepare=self.prepare and functools.partial(self.prepare, **config),
        )


@attrs.frozen
class Configured:
    """Stands for `make(**config)`, which is put off until the candidate runs."""

    family: Family = attrs.field(repr=False)
    position: int

    def __call__(self, *inputs: Any) -> Any:
        return self.family.function(self.position)(*inputs)


def function_of(tunable: AnyTunable) -> Callable[..., Any]:
    """The candidate's own function, with nothing in between."""
    fn = tunable.fn
    return fn.family.function(fn.position) if isinstance(fn, Configured) else fn

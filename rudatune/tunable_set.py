"""The candidates for one operation, with how to key, feed and check them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Never, Self, TypeVar, TypeVarTuple, cast, overload

import attrs

from rudatune.space import Space
from rudatune.tunable import AnyTunable, Family, Tunable, check_callable, check_name

Ins = TypeVarTuple("Ins")
K = TypeVar("K")
Out = TypeVar("Out")
NewOut = TypeVar("NewOut")

Member = AnyTunable | Family

_serials = itertools.count()


@attrs.frozen
class Outcome(Generic[Out, *Ins]):
    """What one run left behind, as a check given to `with_check` sees it.

    Attributes:
        result: The value that the candidate returned.
        inputs: The copies of the inputs that it ran on, with whatever it wrote.
    """

    result: Out
    inputs: tuple[*Ins]


@attrs.frozen(eq=False, kw_only=True)
class SetSpec:
    """The contents of a `TunableSet`, as the tuner reads them."""

    key_fn: Callable[..., Any]
    input_fn: Callable[..., Any] | None
    name: str
    read_only: frozenset[int]
    scratch: frozenset[int]
    tolerance: float | None
    members: Mapping[str, Member] = attrs.field(factory=dict)
    heuristic: Callable[..., Any] | None = None
    checked: bool = True
    check: Callable[..., Any] | None = None  # None is the built-in comparison
    reset: Callable[[], object] | None = None
    # Trials check and time `trial_run(fn, *inputs)` in place of `fn(*inputs)`. Real calls do not.
    trial_run: Callable[..., Any] | None = None
    # A candidate that the built-in comparison calls wrong runs once more on fresh copies, as
    # `second_run(reference_fn, fn, *inputs)`, and that run counts. Its error adds to the reason.
    second_run: Callable[..., Any] | None = None
    # For hits: gives a plain tuple that equals `key_fn`'s named one, and costs less to make.
    quick_key_fn: Callable[..., Any] | None = None
    key_follows_signature: bool = False  # and so does the device, so a hit may skip both
    extra_seconds: Callable[[Any, str], float] | None = None  # by key and name, added to samples
    last_resorts: frozenset[str] = frozenset()  # they answer only if all the others refuse
    reference_races: bool = True  # else it only gives the answer that the others must agree with
    reference_may_fail: bool = False  # then any error of its passes its role on, as a refusal does
    times_backward: bool = False  # a timed run includes the backward pass, where there is one
    threads: int | None = None  # how many its candidates use, unless the setting says otherwise

    def __iter__(self) -> Iterator[AnyTunable]:
        for member in self.members.values():
            if isinstance(member, Family):
                yield from member
            else:
                yield member

    @property
    def reference(self) -> AnyTunable:
        for tunable in self:
            return tunable
        raise ValueError("this TunableSet has no candidates: add one with .with_(Tunable(...))")

    def find(self, name: str) -> AnyTunable | None:
        if isinstance(member := self.members.get(name), Tunable):
            return member
        end = -1
        while (end := name.find("[", end + 1)) >= 0:
            family = self.members.get(name[:end])
            if isinstance(family, Family) and (found := family.find(name)):
                return found
        return None


class TunableSet(Generic[K, Out, *Ins]):
    """The candidates for one operation. It is immutable: each `with_…` returns a new set.

    Args:
        key_fn: `key_fn(*inputs)` gives the call's key. Calls with equal keys share a winner.
        input_fn: `input_fn(key, *inputs)` gives the inputs that trials run on. Without it they
            run on copies of the call's own.
        name: Tells apart the sets of one tuner.
        read_only: Positions of inputs that no candidate writes. They are not copied.
        scratch: Positions of inputs that candidates write, but that are not compared.
        tolerance: The largest error that passes, as a share of an output's magnitude. The default
            follows the dtype.

    Raises:
        TypeError: A function is not callable, or a position is no integer.
        ValueError: `tolerance` is negative, or an input is both `read_only` and `scratch`.

    Example:
        >>> from rudatune import Tunable, TunableSet
        >>> TunableSet(len, name="sort").with_(Tunable("builtin", sorted))
        <TunableSet 'sort' of builtin>
    """

    __slots__ = ("__weakref__", "_key_fn", "_spec", "_token")

    _spec: SetSpec
    _key_fn: Callable[[*Ins], K]
    # Stands for the set in a tuner's routes, without keeping it alive. Dynamo can trace a string.
    _token: str

    # The output type starts as Never, and the first candidate replaces it. That is the one
    # form in which both mypy and pyright check every later candidate.
    def __new__(
        cls,
        key_fn: Callable[[*Ins], K],
        input_fn: Callable[[K, *Ins], tuple[*Ins]] | None = None,
        *,
        name: str = "",
        read_only: Iterable[int] = (),
        scratch: Iterable[int] = (),
        tolerance: float | None = None,
    ) -> TunableSet[K, Never, *Ins]:
        check_callable(key_fn, "key_fn")
        if input_fn is not None:
            check_callable(input_fn, "input_fn")
        if not isinstance(name, str):
            raise TypeError(f"a set's name must be a string, not {type(name).__name__}")
        if tolerance is not None and not (
            hasattr(tolerance, "__float__") and 0 <= tolerance < math.inf
        ):
            raise ValueError(f"tolerance must be a number, 0 or more, not {tolerance!r}")
        spec = SetSpec(
            key_fn=key_fn,
            input_fn=input_fn,
            name=name,
            read_only=_positions(read_only, "read_only"),
            scratch=_positions(scratch, "scratch"),
            tolerance=tolerance,
        )
        if both := spec.read_only & spec.scratch:
            raise ValueError(f"input {min(both)} is listed as both read_only and scratch")
        return cast("TunableSet[K, Never, *Ins]", _from_spec(spec))

    @property
    def name(self) -> str:
        """The name that tells it from the other sets of a tuner."""
        return self._spec.name

    @overload
    def with_(
        self: TunableSet[K, Never, *Ins], tunable: Tunable[Callable[[*Ins], NewOut]]
    ) -> TunableSet[K, NewOut, *Ins]: ...
    @overload
    def with_(self, tunable: Tunable[Callable[[*Ins], Out]]) -> TunableSet[K, Out, *Ins]: ...
    def with_(self, tunable: Any) -> Any:
        """Add a candidate. The first is the reference, which the others must agree with.

        Args:
            tunable: The candidate.

        Returns:
            A new set.

        Raises:
            ValueError: The set already has a candidate of that name.
        """
        if not isinstance(tunable, Tunable):
            raise TypeError(f"with_ takes a Tunable(name, fn), not {type(tunable).__name__}")
        return self._with_member(tunable)

    @overload
    def with_space(
        self: TunableSet[K, Never, *Ins],
        name: str,
        space: Space,
        make: Callable[..., Callable[[*Ins], NewOut]],
        *,
        prepare: Callable[..., object] | None = None,
    ) -> TunableSet[K, NewOut, *Ins]: ...
    @overload
    def with_space(
        self,
        name: str,
        space: Space,
        make: Callable[..., Callable[[*Ins], Out]],
        *,
        prepare: Callable[..., object] | None = None,
    ) -> TunableSet[K, Out, *Ins]: ...
    def with_space(self, name: str, space: Space, make: Any, *, prepare: Any = None) -> Any:
        """Add one candidate per configuration, named like `name[tile=64,stages=2]`.

        Args:
            name: The first part of the candidates' names.
            space: The configurations.
            make: `make(**config)` returns the function. It is called only for those that run.
            prepare: `prepare(key, **config)` compiles ahead of the trials.

        Returns:
            A new set.

        Raises:
            ValueError: The set already has a candidate of such a name.
        """
        check_name(name, "a space's name")
        if not isinstance(space, Space):
            raise TypeError(f"with_space takes a Space, not {type(space).__name__}")
        check_callable(make, f"`make` of space {name!r}")
        if prepare is not None:
            check_callable(prepare, f"`prepare` of space {name!r}")
        family = Family(name, space, make, prepare)
        if taken := next(filter(family.find, self._spec.members), None):
            raise ValueError(f"the set already has a candidate named {taken!r}")
        return self._with_member(family)

    def with_heuristic(
        self,
        fn: Callable[
            [K, Sequence[Tunable[Callable[[*Ins], Out]]]], Iterable[Tunable[Callable[[*Ins], Out]]]
        ],
    ) -> Self:
        """Say which candidates are worth trying for a key, and which answers an untuned call.

        Args:
            fn: `fn(key, tunables)` returns those worth trying, best guess first.

        Returns:
            A new set.
        """
        check_callable(fn, "a heuristic")
        return self._with(heuristic=fn)

    def with_check(
        self, fn: Callable[[K, Outcome[Out, *Ins], Outcome[Out, *Ins]], object] | None
    ) -> Self:
        """Replace the built-in comparison with the reference.

        Args:
            fn: `fn(key, got, want)` takes two `Outcome`s, and returns whether `got` is right.
                `None` turns checking off.

        Returns:
            A new set.
        """
        if fn is not None:
            check_callable(fn, "a check")
        return self._with(check=fn, checked=fn is not None)

    def with_reset(self, fn: Callable[[], object]) -> Self:
        """Reset state outside the inputs, before each trial run and after the last.

        Args:
            fn: Called with no arguments, and not timed.

        Returns:
            A new set.
        """
        check_callable(fn, "a reset")
        return self._with(reset=fn)

    def __repr__(self) -> str:
        return f"<TunableSet {self.name!r} of {', '.join(self._spec.members) or 'nothing'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_spec, (self._spec,)

    def _with_member(self, member: Member) -> Self:
        if member.name in self._spec.members or self._spec.find(member.name):
            raise ValueError(f"the set already has a candidate named {member.name!r}")
        return self._with(members={**self._spec.members, member.name: member})

    def _with(self, **changes: Any) -> Self:
        return cast("Self", _from_spec(attrs.evolve(self._spec, **changes)))


AnySet = TunableSet[Any, Any, *tuple[Any, ...]]


def _from_spec(spec: SetSpec) -> AnySet:
    made: AnySet = object.__new__(TunableSet)
    made._spec, made._key_fn, made._token = (
        spec,
        spec.quick_key_fn or spec.key_fn,
        f"set {next(_serials)}",
    )
    return made


def _positions(given: Iterable[int], what: str) -> frozenset[int]:
    try:
        return frozenset(map(operator.index, given))
    except TypeError:
        raise TypeError(f"{what} lists positions of inputs, as in (0, 1), not {given!r}") from None

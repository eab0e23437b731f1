"""The decorator `tuned`, and the `Tuned` function that it returns."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    Unpack,
    overload,
)

from rudatune.decision import Decision
from rudatune.decorator import hit_path
from rudatune.decorator.bound_method import BoundMethod
from rudatune.decorator.parameters import Parameters
from rudatune.devices import Device
from rudatune.errors import TuningError, Unsupported
from rudatune.settings import SettingsArguments
from rudatune.space import Space
from rudatune.tunable import Tunable, check_callable
from rudatune.tunable_set import AnySet, TunableSet
from rudatune.tuner import LocalTuner

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")
Owner = TypeVar("Owner")
R_co = TypeVar("R_co", covariant=True)

Function = Callable[..., Any]
Check = Function | Literal[False] | None
Axes = Space | Mapping[str, Iterable[Any]]

tuned_functions: weakref.WeakSet[Tuned[..., Any]] = weakref.WeakSet()  # for `rudatune tune --sets`


class Candidate(Protocol[P, R_co]):
    """`Callable[P, R]`, in the form for which mypy's errors give the parameters' names."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class Tuned(Generic[P, R]):
    """A function that runs the fastest of its candidates that agree with it. `tuned` makes one.

    It keeps the function's name, docstring and signature, works as a method, and pickles by name.
    If every candidate refuses, a call raises the function's own error.
    """

    # A subclass may add state outside the arguments to the key: `_context(inputs)` gives a named
    # tuple with these fields, which becomes one more input, so that a recorded miss has it too.
    _context_fields: ClassVar[tuple[str, ...]] = ()
    __wrapped__: Callable[P, R]
    __name__: str
    __qualname__: str
    _request: Callable[..., tuple[Any, AnySet, tuple[Any, ...]]]  # device, set and inputs

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Python finds `__call__` on the class, so each function has a class of its own for its
        # compiled one. A `__call__` that passed its arguments on would double the cost of a hit.
        return object.__new__(type(cls.__name__, (cls,), {"__module__": cls.__module__}))

    def __init__(
        self,
        fn: Callable[P, R],
        *,
        key: Function | None,
        name: str | None,
        version: str,
        tuner: LocalTuner | None,
        read_only: Iterable[str],
        scratch: Iterable[str],
        tolerance: float | None,
        check: Check,
        reset: Callable[[], object] | None,
        inputs: Function | None,
        device: Device | str | None,
        settings: SettingsArguments,
    ) -> None:
        check_callable(fn, "what `tuned` decorates")
        functools.update_wrapper(self, fn, updated=())
        self._name = full_name(fn) if name is None else name
        self._parameters = parameters = Parameters(fn)
        self._tuner, set_name = _tuner_and_set_name(tuner, self._name, version, settings)
        self._reference = getattr(fn, "__name__", "reference")
        needs_spreading = self._context_fields or not parameters.are_positional
        self._spread = hit_path.spreader(parameters) if needs_spreading else None
        if key is not None:
            check_callable(key, "`key`")
            parameters.check_fits(key, "`key`")
        if key is None or self._context_fields:
            context = self._context_fields, self._context
            key_fn, quick_key_fn = hit_path.key_functions(parameters, key, *context)
        else:
            key_fn, quick_key_fn = _adapt(self._spread, key, None), None
        self._wraps_key = key is not None and bool(self._context_fields)
        input_fn = None
        if inputs is not None:
            check_callable(inputs, "`inputs`")
            input_fn = functools.partial(_trial_inputs, inputs, parameters, self._wraps_key)
        tunables: AnySet = TunableSet(
            key_fn,
            input_fn,
            name=set_name,
            read_only=parameters.positions(read_only, "read_only"),
            scratch=parameters.positions(scratch, "scratch"),
            tolerance=tolerance,
        )
        has_shortcut = key is None and not self._context_fields
        tunables = tunables._with(quick_key_fn=quick_key_fn, key_follows_signature=has_shortcut)
        if check is not None:
            tunables = tunables.with_check(None if check is False else check)
        if reset is not None:
            tunables = tunables.with_reset(reset)
        self._device = device
        self._tunables = tunables.with_(Tunable(self._reference, _adapt(self._spread, fn, None)))
        shown = getattr(self, "__qualname__", self._name)
        methods = hit_path.methods(
            parameters, shown, bool(self._context_fields), device, has_shortcut
        )
        for method, made in methods.items():
            setattr(type(self), method, made)
        tuned_functions.add(self)

    @property
    def tuner(self) -> LocalTuner:
        """The tuner that holds its results."""
        return self._tuner

    @property
    def tunables(self) -> AnySet:
        """Its candidates so far. The set's inputs are the function's parameters, in order."""
        return self._tunables

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    @overload
    def candidate(
        self,
        fn: Callable[P, R],
        *,
        name: str | None = None,
        when: Function | None = None,
        prepare: Function | None = None,
    ) -> Callable[P, R]: ...
    @overload
    def candidate(
        self,
        fn: Callable[Rest, R],
        *,
        name: str | None = None,
        when: Function | None = None,
        prepare: Function | None = None,
        space: Axes,
    ) -> Callable[Rest, R]: ...
    @overload
    def candidate(
        self,
        *,
        name: str | None = None,
        when: Function | None = None,
        prepare: Function | None = None,
    ) -> Callable[[Candidate[P, R]], Callable[P, R]]: ...
    @overload
    def candidate(
        self,
        *,
        name: str | None = None,
        when: Function | None = None,
        prepare: Function | None = None,
        space: Axes,
    ) -> Callable[[Callable[Rest, R]], Callable[Rest, R]]: ...
    def candidate(
        self,
        fn: Function | None = None,
        *,
        name: str | None = None,
        when: Function | None = None,
        prepare: Function | None = None,
        space: Axes | None = None,
    ) -> Any:
        """Add a candidate. It is a decorator, with or without brackets.

        Args:
            fn: Takes the function's arguments. It is always given all of them, with the
                function's own defaults.
            name: Identifies it in stored results. The default is `fn.__name__`.
            when: Takes the function's arguments, on every call. If it gives false, the call passes
                on to the next best candidate.
            space: A `Space`, or its axes. Each configuration is a candidate, and is passed to `fn`
                as keywords.
            prepare: `prepare(key)`, or with a space `prepare(key, **config)`, compiles ahead of
                the trials.

        Returns:
            `fn`, unchanged.

        Raises:
            TypeError: `fn` or `when` cannot take those arguments.
            ValueError: There is already a candidate of that name.
        """
        if fn is None:
            options = {"name": name, "when": when, "prepare": prepare, "space": space}
            return functools.partial(self.candidate, **options)
        check_callable(fn, "a candidate")
        if name is None and (name := getattr(fn, "__name__", None)) is None:
            raise TypeError(f"the candidate {fn!r} has no __name__: give it a name=")
        if when is not None:
            check_callable(when, f"`when` of candidate {name!r}")
            self._parameters.check_fits(when, f"`when` of candidate {name!r}")
        if prepare is not None and self._wraps_key:
            prepare = functools.partial(_with_authors_key, prepare)
        if space is None:
            self._parameters.check_fits(fn, f"candidate {name!r}")
            tunable = Tunable(name, _adapt(self._spread, fn, when), prepare=prepare)
            self._tunables = self._tunables.with_(tunable)
        else:
            space = space if isinstance(space, Space) else Space(space)
            self._parameters.check_fits(fn, f"candidate {name!r}", space._config_at(0))
            make = functools.partial(_adapt, self._spread, fn, when)
            self._tunables = self._tunables.with_space(name, space, make, prepare=prepare)
        return fn

    def tune(self, /, *args: P.args, **kwargs: P.kwargs) -> Decision:
        """Tune a call's key now, in any mode, with no run on the arguments themselves.

        Args:
            *args: As in a call.
            **kwargs: As in a call.

        Returns:
            The decision, with every trial.

        Raises:
            TuningError: No candidate works.
        """
        return self._tuner.tune(*self._request(*args, **kwargs))

    def lookup(self, /, *args: P.args, **kwargs: P.kwargs) -> Decision | None:
        """Find the decision that a call would follow. It runs no candidate.

        Args:
            *args: As in a call.
            **kwargs: As in a call.

        Returns:
            The decision, or `None` if there is none.
        """
        return self._tuner.lookup(*self._request(*args, **kwargs))

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Tuned[Concatenate[Owner, Rest], R], instance: Owner, owner: type | None = None
    ) -> Tuned[Rest, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else BoundMethod(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<tuned function {self._name} of {', '.join(self._tunables._spec.members)}>"

    def _context(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return ()

    def _is_nothing_working(self, error: TuningError) -> bool:
        """Not so for `NotTuned`, `DeviceLost`, or the error of a tuner that the winner calls."""
        return type(error) is TuningError and self._reference in error.reasons


class Decorator(Protocol):
    """What `tuned(...)` returns when it is given no function."""

    def __call__(self, fn: Callable[P, R], /) -> Tuned[P, R]: ...


@overload
def tuned(
    fn: Callable[P, R],
    *,
    key: Function | None = None,
    name: str | None = None,
    version: str = "",
    tuner: LocalTuner | None = None,
    read_only: Iterable[str] = (),
    scratch: Iterable[str] = (),
    tolerance: float | None = None,
    check: Check = None,
    reset: Callable[[], object] | None = None,
    inputs: Function | None = None,
    device: Device | str | None = None,
    **settings: Unpack[SettingsArguments],
) -> Tuned[P, R]: ...
@overload
def tuned(
    *,
    key: Function | None = None,
    name: str | None = None,
    version: str = "",
    tuner: LocalTuner | None = None,
    read_only: Iterable[str] = (),
    scratch: Iterable[str] = (),
    tolerance: float | None = None,
    check: Check = None,
    reset: Callable[[], object] | None = None,
    inputs: Function | None = None,
    device: Device | str | None = None,
    **settings: Unpack[SettingsArguments],
) -> Decorator: ...
def tuned(
    fn: Function | None = None,
    *,
    key: Function | None = None,
    name: str | None = None,
    version: str = "",
    tuner: LocalTuner | None = None,
    read_only: Iterable[str] = (),
    scratch: Iterable[str] = (),
    tolerance: float | None = None,
    check: Check = None,
    reset: Callable[[], object] | None = None,
    inputs: Function | None = None,
    device: Device | str | None = None,
    **settings: Unpack[SettingsArguments],
) -> Any:
    """Make a function run the fastest of its candidates. A decorator, with or without brackets.

    Args:
        fn: The reference, which the candidates must agree with. Its signature is theirs too.
        key: Takes the function's arguments, and gives the key. The default has a field for each
            parameter, with sizes rounded up to powers of two.
        name: Names its results in the store. The default is its module and qualified name.
        version: Change it to have everything tuned afresh.
        tuner: A `LocalTuner` to share with other functions. The settings are then the tuner's.
        read_only: Parameters that no candidate writes. They are not copied for trials.
        scratch: Parameters that candidates write, but that are not compared.
        tolerance: The largest error that passes, as a share of an output's magnitude.
        check: `check(key, got, want)` replaces the comparison, as in `TunableSet.with_check`.
            `False` turns checking off.
        reset: Undoes what a run does outside its arguments, as in `TunableSet.with_reset`.
        inputs: `inputs(key, *args, **kwargs)` gives a tuple of the arguments for trials, in the
            parameters' order. Those that it leaves out at the end are the call's own.
        device: A `Device`, or its name. The default is that of the first array, else the CPU. An
            argument that is a stream is the call's stream.
        **settings: Defaults for its tuner, such as `mode="adaptive"`.

    Returns:
        A `Tuned`, whose `candidate` adds the others.

    Raises:
        TypeError: `key` cannot take the function's arguments.
        ValueError: A setting or a parameter's name is unknown, or there are settings and a `tuner`.

    Example:
        >>> import numpy as np, rudatune
        >>> @rudatune.tuned(store="memory")
        ... def column_sums(x, scale=1):
        ...     return scale * x.sum(axis=0)
        >>> @column_sums.candidate
        ... def by_product(x, scale=1):
        ...     return np.full(len(x), scale, x.dtype) @ x
        >>> column_sums(np.ones((100, 2)), scale=2)  # tunes, then runs the winner
        array([200., 200.])
        >>> column_sums.lookup(np.ones((120, 2)), 2).key.x
        Array(library='numpy', dtype='float64', shape=(128, 2), contiguous='axis 1')
    """
    make = functools.partial(
        Tuned,
        key=key,
        name=name,
        version=version,
        tuner=tuner,
        read_only=read_only,
        scratch=scratch,
        tolerance=tolerance,
        check=check,
        reset=reset,
        inputs=inputs,
        device=device,
        settings=settings,
    )
    return make if fn is None else make(fn)


def full_name(fn: Any) -> str:
    """`module.qualified.name`, which is the same in a script and in its spawned children."""
    if not hasattr(fn, "__qualname__"):
        raise TypeError(f"{fn!r} has no __qualname__ to name its results: give it a name=")
    module = getattr(fn, "__module__", None)
    return f"{'__main__' if module == '__mp_main__' else module}.{fn.__qualname__}"


def _tuner_and_set_name(
    shared: LocalTuner | None, name: str, version: str, settings: SettingsArguments
) -> tuple[LocalTuner, str]:
    if shared is None:
        return LocalTuner(name, version, **settings), ""
    if not isinstance(shared, LocalTuner):
        raise TypeError(f"tuner must be a LocalTuner, not {type(shared).__name__}")
    if settings:
        raise ValueError(f"{name} shares {shared!r}, so give {', '.join(settings)} to that tuner")
    return shared, f"{name}@{version}" if version else name


def _adapt(
    spread: Function | None, fn: Function, when: Function | None, /, **config: Any
) -> Function:
    """`fn` as a function of the inputs. Partials keep the author's code in the source digests."""
    if config:
        fn = functools.partial(fn, **config)
    if when is not None:
        fn = functools.partial(_call_when, when, fn)
    return fn if spread is None else functools.partial(spread, fn)


def _with_authors_key(fn: Function, key: Any, /, **config: Any) -> Any:
    """With a context, the set's key holds the author's as its first field."""
    return fn(key[0], **config)


def _trial_inputs(
    make: Function, parameters: Parameters, wraps_key: bool, key: Any, *inputs: Any
) -> Any:
    """The argument `inputs` of `tuned`, as a set's `input_fn`."""
    with_key = functools.partial(make, key[0] if wraps_key else key)
    made = hit_path.spreader(parameters)(with_key, *inputs)
    if not isinstance(made, tuple):
        return made  # which the tuner refuses
    made = parameters.gathered(made)
    return (*made, *inputs[len(made) :])


def _call_when(when: Function, fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not when(*args, **kwargs):
        raise Unsupported("its `when` is false")
    return fn(*args, **kwargs)

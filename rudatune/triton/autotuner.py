"""`autotune`: Triton's arguments and key, turned into a `TunableSet` for a `LocalTuner`."""

from __future__ import annotations

import collections
import copy
import functools
import math
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, NamedTuple, Unpack

import triton
from triton.runtime import autotuner
from triton.runtime.jit import TensorWrapper

from rudatune.decorator.default_key import field_of, key_class
from rudatune.decorator.first_device import device_of
from rudatune.decorator.tuned import Check, full_name
from rudatune.errors import TuningError, Unsupported
from rudatune.log import WarnOnce
from rudatune.settings import SettingsArguments, resolve
from rudatune.space import Space, config_label, value_label
from rudatune.store.key_format import encode_key
from rudatune.triton.kernel_source import KernelSource
from rudatune.triton.launch import (
    Arguments,
    Call,
    Hooks,
    Kernel,
    Reference,
    grouped,
    label_of,
    launch,
    launch_as_trial,
    launcher,
    layers_of,
    passed,
    tensors_among,
)
from rudatune.triton.partial_sums import launch_matching_sums
from rudatune.tunable import Tunable, check_callable
from rudatune.tunable_set import AnySet, Outcome, TunableSet
from rudatune.tuner import LocalTuner
from rudatune.values.registry import register_type

Function = Callable[..., Any]

_HOOKS = ("pre_hook", "post_hook")

# What `triton.reinterpret` gives. Trials would otherwise write through it to the caller's tensor.
register_type(
    TensorWrapper,
    lambda wrapper: ([wrapper.base], wrapper.dtype),
    lambda dtype, parts: TensorWrapper(parts[0], dtype),
)


class _Choices(NamedTuple):
    """What pruning leaves one key."""

    key: Any
    configs: dict[str, Any]  # by the name of each one's candidate
    tunables: AnySet | None  # `None` if trials are not safe


class Autotuner(autotuner.Autotuner):  # type: ignore[misc]
    """Triton's autotuner, with a `LocalTuner` to choose among the configurations.

    Each key has a set of the configurations that pruning leaves it. As a subclass it keeps Triton's
    attributes and `warmup`, and other tools, `torch.compile` among them, still recognise it.
    """

    def __init__(
        self,
        fn: Any,
        *,
        reference: Function | None,
        version: str,
        scratch: Iterable[str],
        read_only: Iterable[str],
        tolerance: float | None,
        check: Check,
        reset: Callable[[], object] | None,
        settings: SettingsArguments,
        **arguments: Any,
    ) -> None:
        if not hasattr(fn, "arg_names"):
            raise TypeError(f"autotune goes above @triton.jit, and {fn!r} is no kernel")
        super().__init__(fn, fn.arg_names, **arguments)
        code = self.base_fn.__code__
        self._positional = list(code.co_varnames[: code.co_argcount])
        self.nargs: Arguments | None = None
        self._scratch = self._names(scratch, "scratch")
        self._read_only = self._names(read_only, "read_only")
        for name, given in ("reference", reference), ("check", check):
            check_callable(given or _nothing, f"`{name}`")
        self.tuner = LocalTuner(full_name(self.base_fn), version, **settings)
        self._reference, self._has_reset, self._warn = reference, reset is not None, WarnOnce()
        # Triton's own hooks reset and restore, which trials do without them.
        self._default_hooks = [getattr(self, n) for n in _HOOKS if arguments[n] is None]
        # The interpreter's times say nothing about a GPU, even if the tensors are on one.
        name = "interpreted" if triton.knobs.runtime.interpret else ""
        empty: AnySet = TunableSet(
            _key_of, name=name, scratch=[1], read_only=[2], tolerance=tolerance
        )
        if check is not None:
            adapted = functools.partial(_check, check, self.arg_names) if check else None
            empty = empty.with_check(adapted)
        # A kernel writes only through its arguments, and its caches are no effect to be undone.
        empty = empty.with_reset(_nothing if reset is None else reset)
        self._empty = empty._with(trial_run=launch_as_trial, reference_may_fail=reference is None)
        self._choices: dict[object, _Choices] = {}  # by Triton's key, and all tensors' dtypes
        self._chosen: dict[object, Any] = {}  # what was put into `cache` here, and not by hand
        self._sets: dict[object, AnySet] = {}  # by what is in it

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup"):
            del kwargs["warmup"]
            return self.warmup(*args, **kwargs)
        if len(self.configs) == 1 and self._reference is None:
            return super().run(*args, **kwargs)
        names = self._positional[: len(args)]
        names += [f"*args[{at}]" for at in range(len(args) - len(names))]
        arguments = dict(zip(names, args, strict=True), **kwargs)
        if len(arguments) < len(args) + len(kwargs):
            raise TypeError(f"{self.base_fn.__name__} was given one of its arguments twice")
        as_in_triton = dict(zip(self.arg_names, args, strict=False))
        declared = {n: value for n, value in (as_in_triton | kwargs).items() if n in self.arg_names}
        tritons_key = (
            *[declared[name] for name in self.keys if name in declared],
            *[str(value.dtype) for value in declared.values() if hasattr(value, "dtype")],
        )
        if (cached := self.cache.get(tritons_key)) is not self._chosen.get(tritons_key) and cached:
            return super().run(*args, **kwargs)
        tensors = dict(tensors_among(arguments))
        own_key = tritons_key, *[tensor.dtype for tensor in tensors.values()]
        if is_first := cached is None or own_key not in self._choices:
            configs = self._pruned(as_in_triton, kwargs, arguments.keys())
            if len(configs) == 1 and self._reference is None:
                self._chosen.pop(tritons_key, None)
                self.cache[tritons_key] = configs[0]
                return super().run(*args, **kwargs)
            self._choices[own_key] = self._choose_among(configs, declared, tensors)
        choices = self._choices[own_key]
        device = next(filter(None, map(device_of, [*tensors.values(), *args])), "cpu")
        if is_first and cached is None and self._chosen.pop(tritons_key, None):
            self._forget(device, choices.key)
        call = Call(choices.key, tuple(names), is_first)
        inputs = *grouped(arguments, self._scratch, self._read_only), call
        earlier = self.tuner.stats
        config, result = self._launch(device, choices, inputs)
        self.best_config = config = config or cached or self.configs[0]  # none for a `reference`
        self.cache[tritons_key] = self._chosen[tritons_key] = config
        if is_first or self.tuner.stats.tunings > earlier.tunings:
            self._report(tritons_key, device, choices, inputs, earlier.seconds)
        return result

    def _launch(self, device: Any, choices: _Choices, inputs: tuple[Any, ...]) -> Any:
        try:
            if choices.tunables is not None:
                return self.tuner.execute(device, choices.tunables, inputs)
        except TuningError as error:
            is_wrong = any(reason.startswith("wrong") for reason in error.reasons.values())
            if type(error) is not TuningError or not error.reasons or is_wrong:
                raise
        # Untuned, or none works. Then the error is the kernel's own, with its traceback.
        refusals = []
        for config in choices.configs.values():
            try:
                return launch(Kernel(self.fn), self._hooks(), config, *inputs)
            except Unsupported as refusal:
                refusals.append(refusal.__cause__ or refusal)
        raise refusals[0]

    def _forget(self, device: Any, key: Any) -> None:
        """After `cache.clear()`. A result that this launch would not replace is kept."""
        if resolve(self.tuner._settings).mode == "tune":
            self.tuner.clear(device=device, key=key)

    def _report(
        self, tritons_key: Any, device: Any, choices: _Choices, inputs: Any, earlier: float
    ) -> None:
        """Set and print what Triton does after a tuning. A stored result took no time."""
        if not (
            decision := choices.tunables and self.tuner.lookup(device, choices.tunables, inputs)
        ):
            return
        self.bench_time = self.tuner.stats.seconds - earlier
        seconds = {trial.name: trial.seconds or math.inf for trial in decision.trials}
        self.configs_timings = {
            config: [1e3 * seconds[name]] * 3  # Triton has the median and two quantiles
            for name, config in choices.configs.items()
            if name in seconds
        }
        name, knobs = self.base_fn.__name__, triton.knobs.autotuning
        if getattr(knobs, "listener", None):
            knobs.listener(
                fn=list(layers_of(self.fn))[-2],
                key=tritons_key,
                best_config=self.best_config,
                configs_timings=self.configs_timings,
                duration=self.bench_time or None,
                cache_hit=not self.bench_time,
            )
        if knobs.print:
            for config in self.configs_timings if self.bench_time else ():
                print(f"Autotuning kernel {name} with config {config}")
            print(f"Triton autotuning for function {name},\nwith key as {tritons_key},")
            print(
                f"finished after {self.bench_time:.2f}s,\nbest config selected: {self.best_config};"
            )

    def _names(self, given: Iterable[str], what: str) -> tuple[str, ...]:
        names = (given,) if isinstance(given, str) else tuple(given)
        if unknown := set(names) - set(self.arg_names):
            raise ValueError(f"{what} names {min(unknown)!r}, which is no argument of the kernel")
        return names

    def _hooks(self) -> Hooks:
        """As they are now, since programs assign them."""
        hooks = [getattr(self, name) for name in _HOOKS]
        pre_hook, post_hook = (None if hook in self._default_hooks else hook for hook in hooks)
        return Hooks(tuple(self.reset_to_zero), pre_hook, post_hook)

    def _pruned(self, positional: Arguments, kwargs: Arguments, given: Set[str]) -> list[Any]:
        own = copy.copy(self)  # Triton's pruning reads the arguments from an attribute
        own.nargs = positional
        configs = list(own.prune_configs(kwargs))
        if not configs:
            raise ValueError(f"top_k={self.configs_top_k!r} leaves none of the configurations")
        if both := sorted(given & {name for config in configs for name in config.all_kwargs()}):
            raise ValueError(f"{', '.join(both)}: set by the configurations, and also in the call")
        return configs

    def _choose_among(
        self, configs: list[Any], declared: Arguments, tensors: Arguments
    ) -> _Choices:
        if self.early_config_prune:  # which may change them in place for the next key
            configs = list(map(_copy_of, configs))
        fields = _fields_of(configs)
        names = [f"{self.base_fn.__name__}[{config_label(each)}]" for each in fields]
        typed = tensors | {n: value for n, value in declared.items() if hasattr(value, "dtype")}
        dtypes = {name: str(value.dtype).removeprefix("torch.") for name, value in typed.items()}
        key = {name: _storable(declared[name]) for name in self.keys if name in declared}
        for name in [*filter(dtypes.__contains__, self.arg_names), *dtypes]:
            key.setdefault(name, dtypes[name])
        source, tunables = KernelSource(self.base_fn, declared.values()), None
        tables = {name for name in tensors if dtypes[name].endswith("int64")}
        is_vouched_for = self._has_reset or (self._read_only and tables <= {*self._read_only})
        if is_vouched_for or not source.makes_pointers(tensors):
            tunables = self._set_of(configs, fields, source.dot_tolerance(dtypes.values()))
        else:
            self._warn(
                "pointers",
                f"{self.tuner.name} runs untuned: it makes pointers from integers, so trials would "
                "repeat its writes on your own memory. If that is harmless, list its tables of "
                "addresses in read_only. Otherwise undo the writes in reset.",
            )
        by_name = dict(zip(names, configs, strict=True))
        return _Choices(key_class(tuple(key))._make(key.values()), by_name, tunables)

    def _set_of(
        self, configs: list[Any], fields: list[Arguments], tolerance: float | None
    ) -> AnySet:
        hooks, by_label = self._hooks(), dict(zip(map(label_of, fields), configs, strict=True))
        identity = *by_label, *[config.pre_hook for config in configs], hooks, tolerance
        if identity in self._sets:
            return self._sets[identity]
        if (given := self._empty._spec.tolerance) is not None:
            tolerance = given
        second_run = functools.partial(launch_matching_sums, tolerance)
        tunables = self._empty._with(tolerance=tolerance, second_run=second_run)
        if self._reference is not None:
            reference = Reference(self._reference, self.arg_names)
            first = functools.partial(launch, reference, hooks, configs[0])
            tunables = tunables.with_(Tunable("reference", first))._with(reference_races=False)
            tunables = tunables.with_heuristic(_all_but_the_reference)
        heuristics = [f for k in layers_of(self.fn) for f in getattr(k, "values", {}).values()]
        digested = [triton.__version__, *heuristics, *dict.fromkeys(c.pre_hook for c in configs)]
        make = functools.partial(launcher, Kernel(self.fn), hooks, by_label, *digested)
        space = Space.of({config_label(each): each for each in fields}.values())
        tunables = self._sets[identity] = tunables.with_space(self.base_fn.__name__, space, make)
        return tunables


def autotune(
    configs: Sequence[Any],
    key: Sequence[str],
    prune_configs_by: dict[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Function | None = None,
    post_hook: Function | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Function | None = None,
    cache_results: bool = False,
    *,
    reference: Function | None = None,
    version: str = "",
    scratch: Iterable[str] = (),
    read_only: Iterable[str] = (),
    tolerance: float | None = None,
    check: Check = None,
    reset: Callable[[], object] | None = None,
    **settings: Unpack[SettingsArguments],
) -> Callable[[Any], Autotuner]:
    """Decorate a Triton kernel as `triton.autotune` does, with checked trials and stored results.

    Args:
        configs: The `triton.Config`s. The first that runs is the reference, unless one is given.
        key: Names of the arguments whose values make the key, with the tensors' dtypes.
        prune_configs_by: Triton's `early_config_prune`, `perf_model` and `top_k`.
        reset_to_zero: Tensors that are zeroed for each trial, and for a key's first real launch.
        restore_value: Needs nothing done, since trials run on copies.
        pre_hook: `pre_hook(arguments, reset_only=False)` takes the place of `reset_to_zero`.
        post_hook: `post_hook(arguments, exception)` runs after each trial.
        warmup: Ignored. The setting `preset` says how long to time.
        rep: Ignored, likewise.
        use_cuda_graph: Ignored. The host's time is kept out of every timing.
        do_bench: Ignored. Trials are timed by the device's own clock.
        cache_results: Ignored. Results are stored, unless `store="memory"`.
        reference: Takes the kernel's arguments, and writes what the kernel should. Every
            configuration must agree with it.
        version: Change it to have everything tuned afresh.
        scratch: Names of arguments whose contents may differ between configurations.
        read_only: Names of arguments that the kernel does not write. They are not copied.
        tolerance: The largest error that passes, as a share of an output's magnitude. The default
            follows the dtypes, and the precision of `tl.dot`.
        check: `check(key, got, want)` replaces the comparison. The `inputs` of both are the
            kernel's arguments, in order. `False` turns checking off.
        reset: Called before each trial and after the last, to undo writes outside the arguments.
        **settings: Defaults for its tuner, such as `mode="frozen"`.

    Returns:
        A decorator. The kernel is launched as `kernel[grid](...)`, and has `best_config`, and
        `tuner`, its `LocalTuner`.

    Raises:
        TypeError: What it decorates is no kernel.
        ValueError: A setting or a name in `scratch` or `read_only` is unknown.
    """
    return functools.partial(
        Autotuner,
        configs=configs,
        key=key,
        prune_configs_by=prune_configs_by,
        reset_to_zero=reset_to_zero,
        restore_value=restore_value,
        pre_hook=pre_hook,
        post_hook=post_hook,
        warmup=warmup,
        rep=rep,
        use_cuda_graph=use_cuda_graph,
        do_bench=do_bench,
        cache_results=cache_results,
        reference=reference,
        version=version,
        scratch=scratch,
        read_only=read_only,
        tolerance=tolerance,
        check=check,
        reset=reset,
        settings=settings,
    )


def _key_of(arguments: Arguments, scratch: Arguments, read_only: Arguments, call: Call) -> Any:
    return call.key


def _nothing() -> None:
    pass


def _check(check: Function, declared: list[str], key: Any, *outcomes: Any) -> Any:
    """The author's `check` sees the kernel's arguments in order, and not the set's inputs."""

    def in_order(outcome: Any) -> Any:
        *groups, call = outcome.inputs
        named = passed(*groups) | {n: t for n, t in (outcome.result or {}).items() if n in declared}
        names = [*call.positional, *(n for n in declared[len(call.positional) :] if n in named)]
        return Outcome(None, tuple(named[name] for name in names))

    return check(key, *map(in_order, outcomes))


def _all_but_the_reference(key: object, tunables: Sequence[Any]) -> Sequence[Any]:
    return tunables[1:]


def _storable(value: Any) -> Any:
    """A value of the key, with text for those that only Triton knows, such as `tl.float16`."""
    if isinstance(value, triton.language.constexpr):
        value = value.value
    if isinstance(value, tuple):
        return tuple(map(_storable, value))
    try:
        encode_key(value)
    except (TypeError, ValueError):
        return field_of(value) if hasattr(value, "data_ptr") else value_label(value)
    return value


def _fields_of(configs: list[Any]) -> list[dict[str, Any]]:
    """Each configuration's values. Those that differ in their `pre_hook` alone are numbered."""
    hooks: dict[object, list[object]] = collections.defaultdict(list)
    listed = []
    for config in configs:
        fields = config.all_kwargs()
        if config.pre_hook not in (alike := hooks[label_of(fields)]):
            alike.append(config.pre_hook)
        number = alike.index(config.pre_hook)
        listed.append(fields | {"pre_hook": number} if number else fields)
    return listed


def _copy_of(config: Any) -> Any:
    made = copy.copy(config)
    made.kwargs = dict(config.kwargs)
    return made

"""`autotune`: Triton's arguments and key, turned into a `TunableSet` for a `LocalTuner`."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, Unpack

import triton
from triton.runtime import autotuner
from triton.runtime.jit import TensorWrapper

from rudatune.decorator.default_key import field_of, key_class
from rudatune.decorator.first_device import device_of
from rudatune.decorator.tuned import full_name
from rudatune.settings import SettingsArguments
from rudatune.space import Space, config_label, value_label
from rudatune.store.key_format import encode_key
from rudatune.triton.launch import (
    Arguments,
    Call,
    Hooks,
    Kernel,
    Reference,
    label_of,
    launch,
    launch_as_trial,
    launcher,
    layers_of,
)
from rudatune.tunable import Tunable, check_callable
from rudatune.tunable_set import AnySet, TunableSet
from rudatune.tuner import LocalTuner
from rudatune.values.registry import register_type

Function = Callable[..., Any]

# What `triton.reinterpret` gives. Trials would otherwise write through it to the caller's tensor.
register_type(
    TensorWrapper,
    lambda wrapper: ([wrapper.base], wrapper.dtype),
    lambda dtype, parts: TensorWrapper(parts[0], dtype),
)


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
        tolerance: float | None,
        settings: SettingsArguments,
        **arguments: Any,
    ) -> None:
        if not hasattr(fn, "arg_names"):
            raise TypeError(f"autotune goes above @triton.jit, and {fn!r} is no kernel")
        super().__init__(fn, fn.arg_names, **arguments)
        self._scratch = (scratch,) if isinstance(scratch, str) else tuple(scratch)
        if unknown := set(self._scratch) - set(self.arg_names):
            raise ValueError(f"scratch names {min(unknown)!r}, which is no argument of the kernel")
        if reference is not None:
            check_callable(reference, "`reference`")
        self.tuner = LocalTuner(full_name(self.base_fn), version, **settings)
        self._reference = reference
        self._hooks = Hooks(
            tuple(self.reset_to_zero), arguments["pre_hook"], arguments["post_hook"]
        )
        # The interpreter's times say nothing about a GPU, even if the tensors are on one.
        name = "interpreted" if triton.knobs.runtime.interpret else ""
        empty: AnySet = TunableSet(_key_of, name=name, scratch=[1], tolerance=tolerance)
        self._empty = empty._with(trial_run=launch_as_trial)
        self._keys: dict[object, tuple[Any, AnySet]] = {}  # by Triton's key
        self._sets: dict[object, AnySet] = {}  # by the configurations in it

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup"):
            del kwargs["warmup"]
            return self.warmup(*args, **kwargs)
        if len(self.configs) == 1 and self._reference is None:
            return super().run(*args, **kwargs)
        positional = tuple(self.arg_names[: len(args)])
        arguments = dict(zip(positional, args, strict=False), **kwargs)
        if len(arguments) < len(args) + len(kwargs):
            raise TypeError(
                f"{self.base_fn.__name__}({', '.join(self.arg_names)}) was given too many "
                "arguments, or one of them twice"
            )
        values = [arguments[name] for name in self.keys if name in arguments]
        tensors = _tensors_in(arguments)
        tritons_key = (*values, *[str(tensor.dtype) for tensor in tensors.values()])
        if is_first := tritons_key not in self.cache or tritons_key not in self._keys:
            configs = self._pruned(dict(zip(positional, args, strict=True)), kwargs)
            self._keys[tritons_key] = self._named_key(arguments, tensors), self._set_of(configs)
        key, tunables = self._keys[tritons_key]
        bases = (t.base if isinstance(t, TensorWrapper) else t for t in tensors.values())
        device = next(filter(None, map(device_of, chain(bases, arguments.values()))), "cpu")
        scratch = {name: arguments.pop(name) for name in self._scratch if name in arguments}
        inputs = arguments, scratch, Call(key, positional, is_first)
        self.best_config, result = self.tuner.execute(device, tunables, inputs)
        self.cache[tritons_key] = self.best_config
        return result

    def _pruned(self, positional: Arguments, kwargs: Arguments) -> list[Any]:
        own = copy.copy(self)  # Triton's pruning reads the arguments from an attribute
        own.nargs = positional
        configs = list(own.prune_configs(kwargs))
        if not configs:
            raise ValueError(f"top_k={self.configs_top_k!r} leaves none of the configurations")
        given = positional.keys() | kwargs.keys()
        if both := sorted(given & {name for config in configs for name in config.all_kwargs()}):
            raise ValueError(f"{', '.join(both)}: set by the configurations, and also in the call")
        return configs

    def _named_key(self, arguments: Arguments, tensors: Arguments) -> Any:
        fields = {name: _storable(arguments[name]) for name in self.keys if name in arguments}
        for name in filter(tensors.__contains__, self.arg_names):
            fields.setdefault(name, str(tensors[name].dtype).removeprefix("torch."))
        return key_class(tuple(fields))._make(fields.values())

    def _set_of(self, configs: list[Any]) -> AnySet:
        fields = _fields_of(configs)
        identity = tuple(zip(map(label_of, fields), [c.pre_hook for c in configs], strict=True))
        if identity in self._sets:
            return self._sets[identity]
        tunables, hooks = self._empty, self._hooks
        # Copied, since a pruning function may change them in place for the next key.
        by_label = {label_of(f): _copy_of(c) for f, c in zip(fields, configs, strict=True)}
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
    tolerance: float | None = None,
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
        tolerance: The largest error that passes, as a share of an output's magnitude.
        **settings: Defaults for its tuner, such as `mode="frozen"`.

    Returns:
        A decorator. The kernel is launched as `kernel[grid](...)`, and has `best_config`, and
        `tuner`, its `LocalTuner`.

    Raises:
        TypeError: What it decorates is no kernel.
        ValueError: A setting or a name in `scratch` is unknown.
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
        reference=reference,
        version=version,
        scratch=scratch,
        tolerance=tolerance,
        settings=settings,
    )


def _key_of(arguments: Arguments, scratch: Arguments, call: Call) -> Any:
    return call.key


def _all_but_the_reference(key: object, tunables: Sequence[Any]) -> Sequence[Any]:
    return tunables[1:]


def _tensors_in(arguments: Arguments) -> Arguments:
    """A tensor descriptor counts as its tensor."""
    return {
        name: value if hasattr(value, "dtype") else value.base
        for name, value in arguments.items()
        if hasattr(value, "dtype") or hasattr(value, "block_shape")
    }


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

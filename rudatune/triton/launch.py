"""One launch of a kernel under one configuration, as a candidate of a set.

The set's inputs are three dicts of the arguments by name (those that are compared, `scratch` and
`read_only`), and a `Call`.
"""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from rudatune.errors import Unsupported

Arguments = dict[str, Any]

STORAGE = "'s storage"  # ends the name of an entry that is no argument, but all memory around one


class Call(NamedTuple):
    """What a launch needs beside the kernel's arguments."""

    key: Any
    positional: tuple[str, ...]  # the arguments that the caller passed by position
    is_first: bool  # of its key in this process: Triton resets before that launch alone


class Hooks(NamedTuple):
    """The arguments of `autotune` that act around a launch."""

    reset_to_zero: tuple[str, ...]
    pre_hook: Callable[..., object] | None
    post_hook: Callable[..., object] | None

    def reset(self, named: Arguments, **reset_only: bool) -> None:
        if self.pre_hook:
            self.pre_hook(named, **reset_only)
            return
        for name in self.reset_to_zero:
            if named.get(name) is not None:
                named[name].zero_()


def tensors_among(arguments: Arguments) -> Iterator[tuple[str, Any]]:
    """PyTorch's tensors, also in tuples and behind descriptors and `triton.reinterpret`."""
    torch = sys.modules.get("torch")
    for name, value in arguments.items() if torch else ():
        if torch and isinstance(value, torch.Tensor):
            yield name, value
        elif isinstance(value, tuple):
            yield from tensors_among({f"{name}[{at}]": part for at, part in enumerate(value)})
        elif hasattr(value, "base"):
            yield from tensors_among({name: value.base})


def grouped(
    arguments: Arguments, scratch: Collection[str], read_only: Collection[str]
) -> tuple[Arguments, Arguments, Arguments]:
    """The first three inputs. A kernel gets a view's address, and may reach all its storage."""
    compared = dict(arguments)
    loose, shared = (
        {n: compared.pop(n) for n in ns if n in compared} for ns in (scratch, read_only)
    )
    copied = dict(tensors_among(compared | loose))
    views = {
        storage.data_ptr(): (name, tensor, storage)
        for name, tensor in copied.items()
        if (storage := tensor.untyped_storage()).nbytes() != tensor.nbytes
    }
    for address, (name, view, storage) in views.items():
        dtypes = {t.dtype for t in copied.values() if t.untyped_storage().data_ptr() == address}
        has_scratch = any(
            t.untyped_storage().data_ptr() == address for _, t in tensors_among(loose)
        )
        whole = view.detach().new_empty(0).set_(storage)
        (loose if has_scratch or len(dtypes) > 1 else compared)[name + STORAGE] = whole
    return compared, loose, shared


def passed(*groups: Arguments) -> Arguments:
    """The arguments of the launch, from those inputs."""
    return {n: value for group in groups for n, value in group.items() if not n.endswith(STORAGE)}


class Kernel:
    """What `autotune` decorates. Triton's kernels do not pickle, so this one pickles by name."""

    def __init__(self, fn: Any) -> None:
        self.fn = fn

    def run(self, args: list[Any], kwargs: Arguments, config: Any) -> Any:
        try:
            return self.fn.run(*args, **kwargs, **config.all_kwargs())
        except (OutOfResources, CompileTimeAssertionFailure, PTXASError) as error:
            raise Unsupported(" ".join(str(error).split())) from error

    def __reduce__(self) -> tuple[Any, ...]:
        *_, function = layers_of(self.fn)
        return _import_kernel, (function.__module__, function.__qualname__)


def _import_kernel(module: str, name: str) -> Kernel:
    found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    return Kernel(
        next((each.fn for each in layers_of(found) if isinstance(each, Autotuner)), found)
    )


def layers_of(kernel: Any) -> Iterator[Any]:
    """A kernel and what is under each of its decorators, down to the Python function."""
    while not inspect.isfunction(kernel):
        yield kernel
        kernel = kernel.fn
    yield kernel


class Reference:
    """The author's `reference`, in a kernel's place. It is given no grid and no launch option."""

    def __init__(self, fn: Callable[..., object], arg_names: list[str]) -> None:
        self.fn, self._arg_names = fn, arg_names

    def run(self, args: list[Any], kwargs: Arguments, config: Any) -> None:
        taken = inspect.signature(self.fn).parameters
        named = {name: value for name, value in config.kwargs.items() if name in taken}
        self.fn(*args, **named, **{n: v for n, v in kwargs.items() if n in self._arg_names})


def launcher(
    kernel: Kernel, hooks: Hooks, configs: Mapping[object, Any], /, *digested: Any, **fields: Any
) -> Callable[..., Any]:
    """The `make` of a space of configurations. `digested` is here for the source digests alone."""
    return functools.partial(launch, kernel, hooks, configs[label_of(fields)])


def label_of(fields: Mapping[str, Any]) -> object:
    return tuple([(name, str(value)) for name, value in fields.items()])


def launch(
    target: Kernel | Reference,
    hooks: Hooks,
    config: Any,
    arguments: Arguments,
    scratch: Arguments,
    read_only: Arguments,
    call: Call,
    *,
    is_trial: bool = False,
) -> Any:
    """A real launch gives its configuration and Triton's result. A trial gives what to compare."""
    kwargs = passed(arguments, scratch, read_only)
    if is_trial:  # a configuration's hook may set a descriptor's block shape, which is no output
        kwargs |= {name: copy.copy(v) for name, v in kwargs.items() if hasattr(v, "block_shape")}
    is_kernel = isinstance(target, Kernel)
    config_hook = config.pre_hook if is_kernel else None
    named = kwargs | config.all_kwargs() if is_trial or call.is_first or config_hook else {}
    args = [kwargs.pop(name) for name in call.positional]
    if call.is_first and not is_trial:
        hooks.reset(named, reset_only=True)
    if config_hook:
        config_hook(named)
    if not is_trial:
        return config if is_kernel else None, target.run(args, kwargs, config)
    hooks.reset(named)
    try:
        target.run(args, kwargs, config)
    except Exception as error:
        if hooks.post_hook:
            hooks.post_hook(named, exception=error.__cause__ or error)
        raise
    if not hooks.post_hook:
        return None
    # The hook may put back what the kernel wrote, and then there would be nothing to check.
    written = {name: tensor.clone() for name, tensor in tensors_among(passed(arguments))}
    hooks.post_hook(named, exception=None)
    return written


def launch_as_trial(candidate: Callable[..., Any], *inputs: Any) -> Any:
    return candidate(*inputs, is_trial=True)

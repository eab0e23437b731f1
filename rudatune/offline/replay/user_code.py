"""Finding the tuner and the set of a recorded miss, in the modules that the user names."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import attrs

from rudatune import Device, LocalTuner, get_device
from rudatune.decorator.tuned import tuned_functions
from rudatune.offline.recording.recorder import sets_in
from rudatune.offline.replay.inputs import loaded, make_inputs
from rudatune.results.request import Request
from rudatune.results.source_text import names_in
from rudatune.store.misses import Miss
from rudatune.testing import FakeDevice
from rudatune.tunable_set import AnySet
from rudatune.tuner.hit.routes import intercept
from rudatune.tuner.local_tuner import tuners as live_tuners
from rudatune.tuning.select.catalog import run_untuned

_SET_MAKING = {"TunableSet", "with_", "with_space"}


@attrs.frozen
class Source:
    """What one `--sets MODULE[:NAME]` stands for."""

    module: ModuleType
    value: Any = None


@functools.cache
def import_source(text: str, folder: str, as_main: bool) -> Source:
    """`folder` is searched first. `as_main` is for misses that a script recorded."""
    where, _, name = text.rpartition(":")
    if not where or not name.replace(".", "_").isidentifier():
        where, name = text, ""
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            module = _import(where, Path(folder), as_main)
        return Source(module, functools.reduce(getattr, name.split("."), module) if name else None)
    except (Exception, SystemExit) as error:
        raise ValueError(f"--sets {text}: {type(error).__name__}: {error}") from None


def _import(where: str, folder: Path, as_main: bool) -> ModuleType:
    path = folder / (where if where.endswith(".py") else f"{where}.py")
    if as_main and path.is_file():
        # Keys name a script's classes under __main__, and so they do under this name, which
        # leaves the script's `if __name__ == "__main__"` alone.
        spec = importlib.util.spec_from_file_location("__mp_main__", path)
        assert spec and spec.loader
        sys.path.insert(0, str(path.parent))
        module = sys.modules["__mp_main__"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    if where.endswith(".py"):
        path.stat()
        parts, root = [path.stem] * (path.stem != "__init__"), path.resolve().parent
        while (root / "__init__.py").exists():
            parts, root = [root.name, *parts], root.parent
        sys.path.insert(0, str(root))
        where = ".".join(parts)
    return importlib.import_module(where)


def find_tuner(miss: Miss, named: Sequence[Source]) -> LocalTuner:
    """One of another version will do: it is today's version that needs results."""
    own = [value for value in _values(named) if isinstance(value, LocalTuner)]
    if tuners := [each for each in own if each.name == miss.tuner] or [
        each for each in list(live_tuners.values()) if each.name == miss.tuner and named
    ]:
        return max(tuners, key=lambda tuner: tuner.version == miss.version)
    raise ValueError(
        f"the misses of {miss.tuner!r} need its code: name the module that defines this tuner "
        "with --sets MODULE"
    )


def find_device(name: str, named: Sequence[Source]) -> Device:
    fakes = [value for value in _values(named) if isinstance(value, FakeDevice)]
    return next((fake for fake in fakes if str(fake) == name), None) or get_device(name)


def find_set(
    miss: Miss,
    named: Sequence[Source],
    tuner: LocalTuner,
    device: Device,
    inputs: tuple[Any, ...],
) -> AnySet:
    found = [each for each in _sets(miss, named, tuner, device) if each.name == miss.set_name]
    shared = {each: len(each._spec.members.keys() & set(miss.candidates)) for each in found}
    most = max(shared.values(), default=0)
    best = [each for each, count in shared.items() if count == most > 0]
    if len(best) == 1:
        return best[0]
    for function in (each.value for each in named if callable(each.value)):
        if not _takes_a_device(function) and (executed := _set_of_call(miss, function, inputs)):
            return executed
    raise ValueError(
        f"{'several sets fit' if best else 'no set fits'} it: name the set, the function that "
        "builds it from a device, or one that executes it on these inputs, with --sets MODULE:NAME"
    )


def _sets(miss: Miss, named: Sequence[Source], tuner: LocalTuner, device: Device) -> list[AnySet]:
    """Tuned functions' and those asked for by name, else the builder's, else the modules' own."""
    recorded = loaded(miss.builder) if miss.builder else None

    def built_by(build: Callable[..., Any]) -> list[AnySet]:
        args = make_inputs(miss.builder_args, str(device)) if build is recorded else ()
        return sets_in(tuner.init_for_device(device, build, *args))

    found = [each.tunables for each in list(tuned_functions) if each.tuner is tuner]
    for value in (each.value for each in named if each.value is not None):
        is_builder = value is recorded or _takes_a_device(value)
        found += built_by(value) if is_builder else sets_in(value)
    if any(each.name == miss.set_name for each in found):
        return found
    packages = {each.module.__name__.partition(".")[0] for each in named}
    if _makes_sets(recorded, packages, set()):
        return built_by(recorded)  # type: ignore[arg-type]
    return [each for value in _values(named) for each in sets_in(value)]


def _makes_sets(function: Any, packages: set[str], seen: set[object]) -> bool:
    """A file may point only at a function of the named packages, and one that builds sets."""
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType) or function in seen:
        return False
    if function.__module__.partition(".")[0] not in packages:
        return False
    seen.add(function)
    names = names_in(function.__code__)
    used = [function.__globals__.get(name) for name in names]
    used += [vars(m).get(name) for m in used if isinstance(m, ModuleType) for name in names]
    return bool(names & _SET_MAKING) or any(
        sets_in(value) or _makes_sets(value, packages, seen) for value in used
    )


def _takes_a_device(value: Any) -> bool:
    if not isinstance(value, FunctionType | functools.partial):
        return False
    first = next(iter(inspect.signature(value).parameters), "")
    return first.strip("_") in ("device", "dev")


class _Executed(BaseException):
    """Ends the author's function at the call that was looked for."""


def _set_of_call(
    miss: Miss, function: Callable[..., Any], inputs: tuple[Any, ...]
) -> AnySet | None:
    def route(request: Request) -> Any:
        if (request.address.tuner, request.address.set_name) == (miss.tuner, miss.set_name):
            raise _Executed(request.tunables)
        return run_untuned(request)

    try:
        inspect.signature(function).bind(*inputs)
    except TypeError:
        return None
    try:
        with intercept(route):
            function(*inputs)
    except _Executed as executed:
        return sets_in(executed.args[0])[0]
    return None


def _values(named: Sequence[Source]) -> list[Any]:
    """What was named, and the globals of the named modules and of their loaded submodules."""
    prefixes = tuple(f"{each.module.__name__}." for each in named)
    modules = [each.module for each in named]
    modules += [module for name, module in list(sys.modules.items()) if name.startswith(prefixes)]
    values = [v for m in modules for name, v in vars(m).items() if not name.startswith("__")]
    return [each.value for each in named] + values

"""Pickling functions for a child process, closures and lambdas included."""

from __future__ import annotations

import functools
import io
import marshal
import sys
import threading
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

_registry_lock = threading.RLock()


def pickle_for_child(value: object, stand_in: Callable[[Any], Any] | None = None) -> bytes:
    """Code that a child could not import travels whole. May raise anything, as pickling does.

    `stand_in(part)` gives a persistent id for a part that is sent in another way, else `None`.
    """
    import cloudpickle

    registered: list[ModuleType] = []
    seen = set(cloudpickle.list_registry_pickle_by_value())

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: Any) -> Any:
            return stand_in(part) if stand_in else None

        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, FunctionType | type) and (name := part.__module__) not in seen:
                seen.add(name)
                if (module := sys.modules.get(name)) and not _is_importable(module):
                    cloudpickle.register_pickle_by_value(module)
                    registered.append(module)
            if _is_wrapper_in_a_script(part):
                if hasattr(part, "cache_parameters"):
                    return _rebuild_cached, (part.__wrapped__, part.cache_parameters())
                return _itself, (part.__wrapped__,)  # such as a tuned function's reference
            if isinstance(part, CodeType):
                # cloudpickle drops the file's name, by which Numba finds a function's cache.
                return marshal.loads, (marshal.dumps(part),)
            if _caches_on_disk(part):
                return _rebuild_caching, part.__reduce__()[:2]
            return super().reducer_override(part)

    with _registry_lock, io.BytesIO() as file:
        try:
            Pickler(file).dump(value)
        finally:
            for module in registered:
                cloudpickle.unregister_pickle_by_value(module)
        return file.getvalue()


def _is_wrapper_in_a_script(part: Any) -> bool:
    """One that pickles by a name which a child cannot look up, as `functools.cache`'s does."""
    if isinstance(part, FunctionType | type) or not callable(part):
        return False
    if "__wrapped__" not in getattr(part, "__dict__", ()) or not hasattr(part, "__qualname__"):
        return False
    module = sys.modules.get(part.__module__)
    is_imported = module is not None and module.__name__ != "__main__" and _is_importable(module)
    if is_imported and "<" not in part.__qualname__:
        return False
    kind: Any = type(part)
    return kind.__reduce__ is not object.__reduce__ and isinstance(part.__reduce__(), str)


def _rebuild_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _itself(value: object) -> object:
    return value


def _caches_on_disk(part: object) -> bool:
    """Numba's pickles forget `cache=True`, and a worker's compile would then serve nobody."""
    if not hasattr(type(part), "enable_caching") or isinstance(part, type):
        return False
    return type(getattr(part, "_cache", None)).__name__ not in ("NullCache", "NoneType")


def _rebuild_caching(rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    dispatcher = rebuild(*arguments)
    dispatcher.enable_caching()
    return dispatcher


def _is_importable(module: ModuleType) -> bool:
    """Not so for one that was loaded from a path, as plug-ins and test files are."""
    top = module.__name__.partition(".")[0]
    if top == "__main__" or top in sys.stdlib_module_names or top not in sys.modules:
        return top in sys.modules  # cloudpickle sees to __main__ itself
    origin = getattr(getattr(sys.modules[top], "__spec__", None), "origin", None)
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(top, None)) is not None:
            return bool(spec.origin == origin)
    return False

"""A tuned function as a method of an instance."""

from __future__ import annotations

import inspect
from types import MethodType
from typing import Any


class BoundMethod:
    """Unlike Python's own bound method, it passes the instance to `tune` and `lookup` too."""

    def __init__(self, function: Any, instance: object) -> None:
        self.__func__, self.__self__ = function, instance
        # For Dynamo in PyTorch 2.9, which takes an attribute with a `__get__` for a descriptor.
        self._both = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, instance = self._both
        return function(instance, *args, **kwargs)

    def tune(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__.tune(self.__self__, *args, **kwargs)

    def lookup(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__.lookup(self.__self__, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.__func__.__wrapped__, self.__self__))

    def __getattr__(self, name: str) -> Any:
        if name in ("tuner", "tunables", "candidate", "__name__", "__qualname__"):
            return getattr(self.__func__, name)
        if name == "__code__":  # `torch.export` reads that of a module's `forward`
            return self.__func__.__wrapped__.__code__
        raise AttributeError(f"a tuned method has no attribute {name!r}")

    __doc__ = property(lambda self: self.__func__.__doc__)

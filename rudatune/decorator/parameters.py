"""A function's parameters, and small functions compiled to take exactly those.

Python binds arguments to a real signature in a few nanoseconds, where `Signature.bind` takes
microseconds. So the functions of the hit path are written out for each signature, as `dataclasses`
writes an `__init__`. Their own names start with `_rt_`, so that no parameter hides one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any

from rudatune.generated_code import compile_function

_PASSED_AS: dict[object, str] = {
    Parameter.VAR_POSITIONAL: "*{0}",
    Parameter.KEYWORD_ONLY: "{0}={0}",
    Parameter.VAR_KEYWORD: "**{0}",
}


class Parameters:
    """Maps a call's arguments to a set's inputs and back.

    There is one input per parameter, in order, with defaults filled in. `*args` is one tuple, and
    `**kwargs` one dict.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        try:
            signature = inspect.signature(fn)
        except ValueError:  # some built-in functions have none
            signature = inspect.signature(lambda *args, **kwargs: None)
        self.all = list(signature.parameters.values())
        self.names = tuple(signature.parameters)
        self.inputs = self.each("{0}, ")
        self.arguments = ", ".join(_PASSED_AS.get(p.kind, "{0}").format(p.name) for p in self.all)
        self.are_positional = not any(p.kind in _PASSED_AS for p in self.all)

    def each(self, template: str, for_keywords: str | None = None) -> str:
        """`template` once per parameter, with its name for `{0}`. `**kwargs` may have its own."""
        own: dict[object, str] = {Parameter.VAR_KEYWORD: for_keywords or template}
        return "".join(own.get(p.kind, template).format(p.name) for p in self.all)

    def method(self, name: str, body: str, /, **values: Any) -> Any:
        """A method of `_rt_self` with these parameters. A wrong call's error calls it `name`."""
        first = Parameter("_rt_self", Parameter.POSITIONAL_ONLY)
        bare = inspect.Signature([first, *(Parameter(p.name, p.kind) for p in self.all)])
        made: Any = compile_function(str(bare)[1:-1], body, values)
        defaults = [p for p in self.all if p.default is not p.empty]
        made.__defaults__ = tuple(p.default for p in defaults if p.kind is not p.KEYWORD_ONLY)
        made.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind is p.KEYWORD_ONLY}
        made.__qualname__ = name
        return made

    def gathered(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """Positional arguments as inputs: those that go to `*args` become one tuple."""
        for position, parameter in enumerate(self.all[: len(values)]):
            if parameter.kind is parameter.VAR_POSITIONAL:
                return (*values[:position], values[position:])
        return values

    def positions(self, names: Iterable[str], what: str) -> list[int]:
        """Where the inputs of these parameters are."""
        listed = [names] if isinstance(names, str) else list(names)
        for name in listed:
            if name not in self.names:
                raise ValueError(
                    f"{what} lists parameters by name, and {name!r} is none of {self.names}"
                )
        return [self.names.index(name) for name in listed]

    def check_fits(self, fn: Callable[..., Any], what: str, extra: Iterable[str] = ()) -> None:
        """Raises `TypeError` unless `fn` can be given these arguments, and the keywords `extra`."""
        try:
            signature = inspect.signature(fn, follow_wrapped=False)
        except ValueError:
            return
        positional = [p.name for p in self.all if p.kind not in _PASSED_AS]
        keywords = [*(p.name for p in self.all if p.kind is p.KEYWORD_ONLY), *extra]
        is_open = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in self.all)
        try:
            bind = signature.bind_partial if is_open else signature.bind
            bind(*positional, **dict.fromkeys(keywords))
        except TypeError as error:
            wanted = ", ".join(filter(None, [self.arguments, *(f"{k}={k}" for k in extra)]))
            raise TypeError(
                f"{what} is called with ({wanted}), but takes ({', '.join(signature.parameters)}): "
                f"{error}"
            ) from None

"""Compiling the small functions that are written out for one signature, as `dataclasses` does."""

from __future__ import annotations

import linecache
import zlib
from collections.abc import Callable
from typing import Any


def compile_function(parameters: str, body: str, values: dict[str, Any]) -> Callable[..., Any]:
    """`body` sees each of `values` as a global, with `_rt_` before its name."""
    namespace = {f"_rt_{name}": value for name, value in values.items()}
    source = f"def call({parameters}):\n    " + body.strip().replace("\n", "\n    ") + "\n"
    filename = f"<rudatune generated {zlib.crc32(source.encode()):08x}>"
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename  # tracebacks
    exec(compile(source, filename, "exec"), namespace)
    made: Callable[..., Any] = namespace.pop("call")
    made.__module__ = __name__
    return made

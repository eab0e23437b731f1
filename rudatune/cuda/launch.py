"""One launch of a kernel under one configuration, as a candidate of a set."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from numba import cuda

from rudatune.cuda.variants import Variants
from rudatune.errors import Unsupported
from rudatune.generated_code import compile_function

Function = Callable[..., Any]

# The set's inputs are the kernel's arguments, and then these: the stream, the count that `forall`
# was given, and a bit for each argument that the caller passed as a host array.
EXTRAS = ("launch_stream", "launch_tasks", "launch_host_arrays")

# Written out for each configuration, since it runs on every launch.
_LAUNCH = """
_rt_block = {block}
_rt_extent, _rt_shared = launch_tasks or {extent}, {shared_bytes}
if type(_rt_extent) is list:
    _rt_extent = tuple(_rt_extent)
try:
    _rt_configured(_rt_block, _rt_extent, {counts_blocks}, _rt_shared, launch_stream)({arguments})
except Exception as _rt_error:
    _rt_refuse_if_too_large(_rt_error, _rt_block, _rt_shared)
    raise
"""


def names_taken(fn: object, known: Collection[str], what: str) -> list[str]:
    """Raises `TypeError` if `fn` needs anything else."""
    parameters = inspect.signature(fn).parameters.values() if callable(fn) else ()
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return list(known)
    for each in parameters:
        if each.name not in known and each.default is each.empty:
            raise TypeError(f"`{what}` takes {each.name!r}, which is none of {', '.join(known)}")
    return [each.name for each in parameters if each.name in known]


def launcher(
    variants: Variants, names: Sequence[str], geometry: Any, /, *digested: Any, **config: Any
) -> Function:
    """The `make` of the space. `digested` is for source digests, and the watch on captures."""
    geometry = geometry | {"block": config.get("block", geometry["block"])}
    sources = {name: f"_rt_axes[{name!r}]" for name in config} | {name: name for name in names}

    def value_of(what: str) -> str:
        known = sources if what == "block" else sources | {"block": "_rt_block"}
        taken = [f"{name}={known[name]}" for name in names_taken(geometry[what], known, what)]
        return f"_rt_{what}_of" + f"({', '.join(taken)})" * callable(geometry[what])

    arguments, has_grid = "".join(f"{name}, " for name in names), geometry["grid"] is not None
    body = _LAUNCH.format(
        block=value_of("block"),
        extent=value_of("grid" if has_grid else "size"),
        counts_blocks=f"{has_grid} and not launch_tasks",
        shared_bytes=value_of("shared_bytes"),
        arguments=arguments,
    )
    values = {f"{what}_of": value for what, value in geometry.items()} | {
        "axes": config,
        "configured": functools.lru_cache(128)(functools.partial(_configured, variants, config)),
        "refuse_if_too_large": functools.partial(_refuse_if_too_large, variants, config),
    }
    launch = compile_function(f"_rt_watched, {arguments}{', '.join(EXTRAS)}", body, values)
    return functools.partial(launch, digested)


def reference_launch(reference: Function, config: Mapping[str, Any], *inputs: Any) -> None:
    """The author's `reference`, on the arguments as they were passed."""
    *arguments, stream, _, host_arrays = inputs
    offered = {**config, "stream": stream}
    taken = offered.keys() & list(inspect.signature(reference).parameters)[len(arguments) :]
    on_host = {at: x.copy_to_host() for at, x in enumerate(arguments) if host_arrays >> at & 1}
    passed = [on_host.get(at, each) for at, each in enumerate(arguments)]
    reference(*passed, **{name: offered[name] for name in taken})
    for at, values in on_host.items():
        arguments[at].copy_to_device(values)


def _configured(variants: Variants, config: Mapping[str, Any], *launch: Any) -> Any:
    block, extent, counts_blocks, shared_bytes, stream = launch
    block, grid = _three(block), _three(extent)
    if not counts_blocks:
        grid = tuple(-(-threads // each) for threads, each in zip(grid, block, strict=True))
    wanted = {"THREADS_PER_BLOCK": math.prod(block), "SHARED_MEMORY_PER_BLOCK": shared_bytes}
    for axis, threads, blocks in zip("XYZ", block, grid, strict=True):
        wanted |= {f"BLOCK_DIM_{axis}": threads, f"GRID_DIM_{axis}": blocks}
    for name, amount in wanted.items() if not cuda.config.ENABLE_CUDASIM else ():
        _check_limit(amount, f"MAX_{name}")
    return variants.get(config)[grid, block, stream, shared_bytes] if all(grid) else lambda *_: None


def _refuse_if_too_large(
    variants: Variants, config: Mapping[str, Any], error: Exception, block: Any, shared_bytes: int
) -> None:
    """Only the compiler knows these limits. A launch beyond one has written nothing."""
    if "too much shared data" in str(error):
        raise Unsupported("its shared arrays exceed the limit MAX_SHARED_MEMORY_PER_BLOCK")
    is_refused = "INVALID_VALUE" in str(error) or "OUT_OF_RESOURCES" in str(error)
    for compiled in reversed(variants.get(config).overloads.values()) if is_refused else ():
        limit = f"of threads for this kernel, at {compiled.regs_per_thread} registers each,"
        _check_limit(math.prod(_three(block)), limit, compiled.max_threads_per_block)
        _check_limit(compiled.shared_mem_per_block + shared_bytes, "MAX_SHARED_MEMORY_PER_BLOCK")


def _check_limit(amount: int, limit: str, most: int | None = None) -> None:
    if amount > (most := most or getattr(cuda.get_current_device(), limit)):
        raise Unsupported(f"it needs {amount}, and the limit {limit} is {most}")


def _three(sizes: Any) -> tuple[int, ...]:
    listed = [math.ceil(each) for each in (sizes if isinstance(sizes, tuple) else [sizes])]
    if not 0 < len(listed) <= 3 or min(listed) < 0:
        raise ValueError(f"a block, size or grid has 1 to 3 numbers of 0 or more, not {sizes!r}")
    return (*listed, 1, 1)[:3]

"""The candidates of the three convolution passes on the CPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rudatune import Space, Tunable, TunableSet
from rudatune.kernels.cpu.host import Planner
from rudatune.kernels.cpu.limits import (
    MAX_DOT_PRODUCTS,
    MAX_GROUP,
    MAX_MULTIPLIER,
    MAX_NARROW_CHANNELS,
    MAX_NARROW_TERMS,
)
from rudatune.kernels.cpu.staging import compute_type, plan_staged_conv
from rudatune.kernels.tasks import ITEMSIZE, ConvPass, ConvProblem, ConvTask, dense
from rudatune.ops.cpu.candidates import compile_ahead, plan_named, run_kernel
from rudatune.ops.cpu.tiles import Candidate, rank_tiles, tile_configs
from rudatune.ops.cpu.trial_values import with_ordinary_values
from rudatune.ops.keys import ConvKey, conv_key, is_packed


@functools.cache
def conv_tunables(conv_pass: ConvPass) -> TunableSet[Any, Any, *tuple[Any, ...]]:
    families: list[tuple[str, str, list[dict[str, int]]]] = [
        ("implicit_gemm", "gemm.implicit_gemm:plan_implicit_gemm", tile_configs()),
        ("depthwise", "depthwise.plans:plan_depthwise", []),
        ("winograd", "winograd.plans:plan_winograd", [{"tile": 4}, {"tile": 2}]),
    ]
    wide_tile = {"rows": 2 if conv_pass == "wgrad" else 3, "vectors": 4}
    few_channels = [{"rows": 6, "vectors": 2}, wide_tile]
    families.append(("few_channels", "few_channels.lines:plan_few_channels", few_channels))
    if conv_pass == "forward":
        heights = [{"rows": 6}, {"rows": 2}]
        families.append(("dot_products", "few_channels.dot_products:plan_dot_products", heights))
    if conv_pass == "dgrad":
        families.append(("gemm_col2im", "gemm.col2im:plan_gemm_col2im", []))
        families.append(("blas_col2im", "gemm.col2im:plan_blas_col2im", []))

    fallback = functools.partial(plan_named, "fallback:plan_conv_fallback")
    tunables: TunableSet[Any, Any, *tuple[Any, ...]] = TunableSet(
        conv_key, _trial_inputs, name=f"cpu.{conv_pass}", read_only=(0, 1, 2)
    ).with_(Tunable("fallback", functools.partial(run_kernel, fallback)))
    for name, plan, configs in families:
        make, prepare = functools.partial(_make, plan), functools.partial(_prepare, plan, conv_pass)
        if configs:
            tunables = tunables.with_space(name, Space.of(configs), make, prepare=prepare)
        else:
            tunables = tunables.with_(Tunable(name, make(), prepare=prepare))
    return tunables.with_heuristic(functools.partial(_heuristic, conv_pass))


def _trial_inputs(key: ConvKey, a: Any, b: Any, *rest: Any) -> tuple[Any, ...]:
    if _winograd_applies(key, min(key.in_channels, key.out_channels) // key.groups):
        a, b = with_ordinary_values(a, b, rest[-2])
    return a, b, *rest


def _planner(plan: str, config: dict[str, Any]) -> Planner:
    staged = functools.partial(plan_staged_conv, functools.partial(plan_named, plan, **config))
    if plan.endswith("implicit_gemm"):
        return functools.partial(plan_named, "gemm.planes:plan_by_planes_or", staged, **config)
    return staged


def _make(plan: str, **config: Any) -> Callable[..., Any]:
    return functools.partial(run_kernel, _planner(plan, config))


def _prepare(plan: str, conv_pass: ConvPass, key: ConvKey, **config: Any) -> None:
    """Compiles the kernel, by planning one problem that has this key."""
    problem = ConvProblem(
        batch=1,
        in_channels=key.in_channels // key.groups * key.groups,
        out_channels=key.out_channels // key.groups * key.groups,
        in_spatial=key.in_spatial,
        kernel=key.kernel,
        stride=key.stride,
        padding=key.padding,
        dilation=key.dilation,
        groups=key.groups,
    )
    dtype = compute_type(key.dtype)
    shapes = problem.input_shape, problem.weight_shape, problem.output_shape
    x, weights, y = (dense(shape, ITEMSIZE[dtype]) for shape in shapes)
    by_pass = {"forward": (x, weights, y), "dgrad": (y, weights, x), "wgrad": (x, y, weights)}
    a, b, out = by_pass[conv_pass]
    task = ConvTask(
        conv_pass=conv_pass, problem=problem, dtype=dtype, tf32=False, a=a, b=b, out=out
    )
    compile_ahead(_planner(plan, config), task)


def _heuristic(
    conv_pass: ConvPass, key: ConvKey, tunables: Sequence[Candidate]
) -> Iterator[Candidate]:
    def family(name: str) -> list[Candidate]:
        return [each for each in tunables if each.name.partition("[")[0] == name]

    c_in, c_out = key.in_channels // key.groups, key.out_channels // key.groups
    taps = math.prod(key.kernel)
    columns = {"forward": c_out, "dgrad": c_in, "wgrad": taps * c_in}[conv_pass]
    # Packed weights get one tile, so that one form of them serves every size of input.
    implicit = rank_tiles(family("implicit_gemm"), columns, key.dtype)[: 1 if is_packed(key) else 2]
    col2im = [*family("gemm_col2im"), *family("blas_col2im")] if taps > 1 and c_in <= 16 else []
    winograd = family("winograd") if _winograd_applies(key, min(c_in, c_out)) else []

    # Anchoring can nearly double a multiplier.
    if key.groups > 1 and (
        c_in == c_out <= MAX_GROUP or (c_in == 1 and c_out < 2 * MAX_MULTIPLIER)
    ):
        yield from family("depthwise")
    if _has_few_channels(conv_pass, key):
        yield from family("few_channels")
    if c_out <= MAX_DOT_PRODUCTS + 1 and c_in >= 8:
        dot_products = family("dot_products")[:: -1 if taps == 1 else 1]
        yield from dot_products if c_out <= 4 else [*implicit, *dot_products]
    if c_in <= 4 and c_out >= 16:
        yield from col2im
    if _winograd_should_win(key, min(c_in, c_out)):
        yield from winograd[::-1] if key.batch * math.prod(key.in_spatial) < 256 else winograd
    yield from implicit
    yield from winograd
    yield from col2im


def _has_few_channels(conv_pass: ConvPass, key: ConvKey) -> bool:
    sides = [(key.in_channels, key.out_channels)] * (conv_pass != "dgrad")
    if conv_pass != "forward" and max(key.stride) == 1:
        sides.append((key.out_channels, key.in_channels))
    limit = min(MAX_NARROW_CHANNELS, MAX_NARROW_TERMS // math.prod(key.kernel))
    return key.groups == 1 and any(narrow <= limit and wide >= 8 for narrow, wide in sides)


def _winograd_applies(key: ConvKey, channels: int) -> bool:
    # Of three axes it transforms the last two, unless the kernel lies along the first alone.
    axes = slice(0, 2) if key.kernel[1:] == (1, 1) else slice(-2, None)
    kernel, stride = key.kernel[axes], key.stride[axes]
    overlaps = any(size > step for size, step in zip(kernel, stride, strict=True))
    is_small = max(kernel) <= 5 and max(stride) <= 2
    return overlaps and is_small and max(key.dilation[axes]) == 1 and channels >= 8


def _winograd_should_win(key: ConvKey, channels: int) -> bool:
    """With few pixels, transforming the weights costs more than the products save."""
    pixels = key.batch * math.prod(key.in_spatial)
    if len(key.kernel) == 3:  # the weights are transformed for each image
        pixels //= key.batch * 4
    if max(key.stride) > 1:  # it saves less there, and ragged tiles soon waste that
        return channels >= 64 and min(key.in_spatial) >= 64 and max(key.kernel) == 3
    return channels >= 16 and pixels >= 64

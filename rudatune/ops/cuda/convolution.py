"""The candidates of a convolution pass on CUDA."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from rudatune import Device, Space, Tunable, TunableSet, Unsupported, anchor
from rudatune.kernels.cuda.compiler import Variant
from rudatune.kernels.cuda.depthwise import STRIPS, depthwise_variant, plan_depthwise
from rudatune.kernels.cuda.elements import Element, chunk_length
from rudatune.kernels.cuda.fallback import Fallback, plan_conv_fallback
from rudatune.kernels.cuda.gemm.catalog import TILES, gemm_config
from rudatune.kernels.cuda.gemm.conv_plans import conv_variant, plan_conv
from rudatune.kernels.cuda.gemm.cost_model import GemmShape
from rudatune.kernels.cuda.gemm.kernel import Gemm
from rudatune.kernels.cuda.gemm.tiling import Tile
from rudatune.kernels.cuda.parameters import ceil_div, round_up
from rudatune.kernels.cuda.plans import Gpu
from rudatune.kernels.tasks import ConvPass
from rudatune.ops.cuda import candidates
from rudatune.ops.cuda.candidates import Candidate, compile_ahead, gpu_of, set_tolerance
from rudatune.ops.cuda.ranking import shortlist
from rudatune.ops.keys import ConvKey, conv_key

_SHORTLIST = 7  # with the reference, a first tuning compiles eight candidates
# A key's image size is rounded up to a power of two, so its calls are of about these eighths of it.
_EIGHTHS = (8, 7, 6, 5)


def conv_tunables(
    device: Device, conv_pass: ConvPass, tf32: bool = False
) -> TunableSet[Any, Any, *tuple[Any, ...]]:
    gpu = gpu_of(device)
    spaces = {name: Space.of(map(attrs.asdict, tiles)) for name, tiles in TILES.items()}
    spaces["depthwise"] = Space({"strip": STRIPS})
    reference = Tunable(
        "fallback",
        conv_candidate(device, "fallback"),
        prepare=functools.partial(prepare_conv, gpu, conv_pass, "fallback"),
    )
    tunables: TunableSet[Any, Any, *tuple[Any, ...]] = TunableSet(
        conv_key,
        name=f"cuda.{conv_pass}{'.tf32' * tf32}",
        read_only=(0, 1, 2),
        tolerance=set_tolerance(tf32),
    ).with_(reference)
    for name, space in spaces.items():
        make = functools.partial(conv_candidate, device, name)
        prepare = functools.partial(prepare_conv, gpu, conv_pass, name)
        tunables = tunables.with_space(name, space, make, prepare=prepare)
    return tunables.with_heuristic(functools.partial(_heuristic, gpu, conv_pass))


def conv_candidate(device: Device, name: str, /, **config: int) -> Candidate:
    """The candidate `name[config]`. It runs whichever pass its task names."""
    gpu = gpu_of(device)
    if name == "fallback":
        planner = functools.partial(plan_conv_fallback, gpu)
    elif name == "depthwise":
        planner = functools.partial(plan_depthwise, gpu, config["strip"])
    else:
        planner = functools.partial(plan_conv, gpu, gemm_config(name, Tile(**config)))
    return functools.partial(candidates.run_kernel, device.index, planner)


def prepare_conv(gpu: Gpu, conv_pass: ConvPass, name: str, key: ConvKey, /, **config: int) -> None:
    def variant() -> Variant:
        if name == "fallback":
            return Fallback(conv_pass, Element(key.dtype, gpu.arch))
        if name == "depthwise":
            return depthwise_variant(gpu, config["strip"], conv_pass, len(key.kernel), key.dtype)
        return _gemm(gpu, conv_pass, name, Tile(**config), key)

    compile_ahead(variant)


def _gemm(gpu: Gpu, conv_pass: ConvPass, name: str, tile: Tile, key: ConvKey) -> Gemm:
    config = gemm_config(name, tile)
    return conv_variant(gpu, config, conv_pass, len(key.kernel), key.dtype, key.tf32)


def _heuristic(
    gpu: Gpu, conv_pass: ConvPass, key: ConvKey, tunables: Sequence[Tunable[Any]]
) -> list[Tunable[Any]]:
    direct = []
    if key.in_channels == anchor(key.groups):  # true just when each group has one channel
        direct = [each for each in tunables if "strip" in each.meta][::-1]
        if key.groups >= chunk_length(key.dtype):
            return direct  # a GEMM would pad each group to a whole chunk
    entries = list(_runnable_gemms(gpu, conv_pass, key, tunables))
    entries = [entry for entry in entries if not _wastes_tma(conv_pass, key, entry[1])] or entries
    shapes = [_gemm_shape(conv_pass, key, eighths) for eighths in _EIGHTHS]
    return shortlist(gpu, shapes, entries, _SHORTLIST - len(direct)) + direct


def _runnable_gemms(
    gpu: Gpu, conv_pass: ConvPass, key: ConvKey, tunables: Sequence[Tunable[Any]]
) -> Iterator[tuple[Tunable[Any], Gemm]]:
    for tunable in tunables:
        name = tunable.name.partition("[")[0]
        if name not in TILES:
            continue
        try:
            yield tunable, _gemm(gpu, conv_pass, name, Tile(**tunable.meta), key)
        except Unsupported:
            continue


def _wastes_tma(conv_pass: ConvPass, key: ConvKey, gemm: Gemm) -> bool:
    """A TMA copy takes a step's worth of one tap's channels, however few there are.

    The key's channels are rounded up, and groups that do not fill a copy are refused.
    """
    channels = key.out_channels if conv_pass == "dgrad" else key.in_channels
    least = gemm.k if key.groups == 1 else 2 * gemm.k * key.groups
    return gemm.loader == "tma" and channels < least


def _gemm_shape(conv_pass: ConvPass, key: ConvKey, eighths: int) -> GemmShape:
    in_channels, out_channels = (
        round_up(ceil_div(channels, key.groups), chunk_length(key.dtype))
        for channels in (key.in_channels, key.out_channels)
    )
    sizes = (ceil_div(size * eighths, 8) for size in key.in_spatial)
    pixels = key.batch * math.prod(map(ceil_div, sizes, key.stride))
    taps, phases = math.prod(key.kernel), math.prod(key.stride)
    if conv_pass == "forward":
        return GemmShape(key.groups, pixels, out_channels, taps * in_channels)
    if conv_pass == "wgrad":
        return GemmShape(key.groups, out_channels, taps * in_channels, pixels)
    return GemmShape(
        key.groups * phases, pixels, in_channels, ceil_div(taps * out_channels, phases)
    )

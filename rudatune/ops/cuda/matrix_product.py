"""The candidates of a matrix product on CUDA: cuBLAS, and a pool of kernels with metadata."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import attrs

from rudatune import Device, Tunable, TunableSet, Unsupported
from rudatune.kernels.cuda.compiler import Variant
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.fallback import Fallback, plan_matmul_fallback
from rudatune.kernels.cuda.gemm.catalog import TILES, gemm_config
from rudatune.kernels.cuda.gemm.cost_model import GemmShape
from rudatune.kernels.cuda.gemm.kernel import Gemm
from rudatune.kernels.cuda.gemm.matmul_plans import matmul_variant, plan_matmul
from rudatune.kernels.cuda.gemm.tiling import Tile
from rudatune.kernels.cuda.plans import Gpu
from rudatune.kernels.cuda.skinny import ROWS, Skinny, plan_skinny
from rudatune.kernels.tasks import DType
from rudatune.ops.cuda import candidates
from rudatune.ops.cuda.candidates import Candidate, compile_ahead, gpu_of, set_tolerance
from rudatune.ops.cuda.cublas import cublas
from rudatune.ops.cuda.ranking import shortlist
from rudatune.ops.keys import MatmulKey, matmul_key

_SHORTLIST = 7  # with the reference, a first tuning compiles eight candidates
_SKINNY_PASSES = 4  # over the wide operand; beyond that a tile reads less
_MOST_BLOCKS = 8  # per multiprocessor; beyond that a larger tile fills the device as well
_PRECISIONS = ("float16", "bfloat16", "tf32", "float32", "float64")


def matmul_tunables(
    device: Device, tf32: bool = False, *, with_cublas: bool = True
) -> TunableSet[Any, None, *tuple[Any, ...]]:
    gpu = gpu_of(device)
    tunables: TunableSet[Any, None, *tuple[Any, ...]] = TunableSet(
        matmul_key,
        name=f"cuda.matmul{'.tf32' * tf32}",
        read_only=(0, 1),
        tolerance=set_tolerance(tf32),
    ).with_(_tunable(device, "fallback", {}, {}))
    if with_cublas:
        tunables = tunables.with_(Tunable("cublas", cublas))
    for rows in ROWS:
        tunables = tunables.with_(_tunable(device, "skinny", {"rows": rows}, {}))
    for tunable in gemm_pool(device):
        tunables = tunables.with_(tunable)
    return tunables.with_heuristic(functools.partial(_heuristic, gpu))


def gemm_pool(device: Device) -> list[Tunable[Candidate]]:
    """Every tile and pipeline of the main loop. Beside the tile's fields, each `meta` holds:

    - `loader` and `multiplier`;
    - `category`: `compute`, `balanced`, `memory` or `latency`;
    - `min_size` and `max_size`: the numbers of results for which it suits this device;
    - `precisions`: the dtypes, and `tf32`, in which it runs on this device.
    """
    gpu = gpu_of(device)
    return [
        _tunable(device, name, attrs.asdict(tile), _describe(gpu, name, tile))
        for name, tiles in TILES.items()
        for tile in tiles
    ]


def prepare_matmul(gpu: Gpu, name: str, key: MatmulKey, /, **config: int) -> None:
    def variant() -> Variant:
        element = Element(key.dtype, gpu.arch)
        if name == "fallback":
            return Fallback("matmul", element)
        if name == "skinny":
            a_k_major, b_k_major = _k_major(key)
            wide_k_major = a_k_major if key.n < key.m else b_k_major
            return Skinny(rows=config["rows"], k_major=wide_k_major, element=element)
        return _gemm(gpu, name, Tile(**config), key)

    compile_ahead(variant)


def _tunable(
    device: Device, name: str, config: dict[str, int], notes: dict[str, Any]
) -> Tunable[Candidate]:
    """Named like a member of a `Space`, which could not carry the extra `notes` in `meta`."""
    gpu = gpu_of(device)
    if name == "fallback":
        planner = functools.partial(plan_matmul_fallback, gpu)
    elif name == "skinny":
        planner = functools.partial(plan_skinny, gpu, config["rows"])
    else:
        planner = functools.partial(plan_matmul, gpu, gemm_config(name, Tile(**config)))
    label = ",".join(f"{field}={value}" for field, value in config.items())
    return Tunable(
        f"{name}[{label}]" if config else name,
        functools.partial(candidates.run_kernel, device.index, planner),
        meta=config | notes,
        prepare=functools.partial(prepare_matmul, gpu, name, **config),
    )


def _describe(gpu: Gpu, name: str, tile: Tile) -> dict[str, Any]:
    config, area = gemm_config(name, tile), tile.m * tile.n
    if area >= 128 * 128:
        category = "compute"
    elif max(tile.m, tile.n) >= 4 * min(tile.m, tile.n):
        category = "memory"
    else:
        category = "balanced" if area > 64 * 64 else "latency"
    one_wave = area * gpu.multiprocessors
    return {
        "loader": config.loader,
        "multiplier": config.multiplier,
        "category": category,
        "min_size": 0 if category == "latency" else one_wave // 2,
        "max_size": math.inf if category == "compute" else one_wave * _MOST_BLOCKS,
        "precisions": tuple(each for each in _PRECISIONS if _runs_in(gpu, name, tile, each)),
    }


def _runs_in(gpu: Gpu, name: str, tile: Tile, precision: str) -> bool:
    config, dtype = (
        gemm_config(name, tile),
        cast(DType, "float32" if precision == "tf32" else precision),
    )
    try:
        for k_major in (True, False):  # padding, and so shared memory, differs between them
            matmul_variant(gpu, config, (k_major, k_major), dtype, precision == "tf32")
    except Unsupported:
        return False
    return True


def _k_major(key: MatmulKey) -> tuple[bool, bool]:
    """How the plans will read `a` and `b`. For a strided operand it is a guess."""
    return key.a_order != "column" or key.m == 1, key.b_order == "column" or key.n == 1


def _gemm(gpu: Gpu, name: str, tile: Tile, key: MatmulKey) -> Gemm:
    return matmul_variant(gpu, gemm_config(name, tile), _k_major(key), key.dtype, key.tf32)


def _heuristic(gpu: Gpu, key: MatmulKey, tunables: Sequence[Tunable[Any]]) -> list[Tunable[Any]]:
    narrow = min(key.m, key.n)
    vendor = [each for each in tunables if each.name == "cublas"]
    rows = min((rows for rows in ROWS if rows >= narrow), default=max(ROWS))
    is_skinny = narrow <= rows * _SKINNY_PASSES
    skinny = [each for each in tunables if is_skinny and each.name == f"skinny[rows={rows}]"]
    shape = GemmShape(key.batch, key.m, key.n, key.k)
    gemms = shortlist(gpu, [shape], _runnable_gemms(gpu, key, tunables), _SHORTLIST - len(skinny))
    return [*vendor, *(skinny + gemms if narrow <= rows else gemms + skinny)]


def _runnable_gemms(
    gpu: Gpu, key: MatmulKey, tunables: Sequence[Tunable[Any]]
) -> Iterator[tuple[Tunable[Any], Gemm]]:
    for tunable in tunables:
        if "category" in tunable.meta:
            tile = Tile(**{field: tunable.meta[field] for field in attrs.fields_dict(Tile)})
            try:
                yield tunable, _gemm(gpu, tunable.name.partition("[")[0], tile, key)
            except Unsupported:
                continue

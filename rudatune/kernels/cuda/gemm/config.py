"""A GEMM candidate's choices, what it refuses, and how its blocks cover a problem."""

from __future__ import annotations

import attrs

from rudatune.errors import Unsupported
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.gemm.index_map import Grid, IndexMap
from rudatune.kernels.cuda.gemm.main_loop import Gemm
from rudatune.kernels.cuda.gemm.tiling import Tile
from rudatune.kernels.cuda.parameters import ceil_div, divisor
from rudatune.kernels.cuda.plans import Gpu, View
from rudatune.kernels.cuda.repack import plan_split_k
from rudatune.kernels.tasks import DType

_LOADER_NEEDS = {"async": ("cp.async", 80), "tma": ("TMA", 90)}
_MAX_DATA_REGISTERS = 204  # of 255; addresses need the rest
_MAX_BAND_TILES = 8
_MIN_SPLIT_STEPS = 8  # a shorter split would mostly fill and drain its pipeline
# Rounding errors grow with the length of a running sum, so long ones are always cut.
_LONGEST_STRICT_SUM = 2**13
_LONGEST_SUM = 2**16


@attrs.frozen(kw_only=True)
class GemmConfig:
    """One candidate: a loader, a multiplier and a tile, for any operation and dtype."""

    loader: str  # sync, async or tma
    multiplier: str  # fma, cmma or mma
    tile: Tile

    def variant(self, gpu: Gpu, index_map: IndexMap, dtype: DType, tf32: bool) -> Gemm:
        """The kernel, or `Unsupported` if this device or dtype rules it out."""
        feature, arch = _LOADER_NEEDS.get(self.loader, ("this kernel", 75))
        if gpu.arch < arch:
            raise Unsupported(f"{feature} needs sm_{arch}, and the device is sm_{gpu.arch}")
        if self.multiplier != "fma":
            _require_tensor_cores(gpu, dtype, tf32)
        gemm = Gemm(
            index_map=index_map,
            loader=self.loader,
            multiplier=self.multiplier,
            tile=self.tile,
            element=Element(dtype, gpu.arch),
        )
        if gemm.data_registers > _MAX_DATA_REGISTERS:
            raise Unsupported(f"in {dtype} this tile does not fit a thread's registers")
        if gemm.shared_bytes > gpu.shared_bytes:
            raise Unsupported(
                f"it needs {gemm.shared_bytes} bytes of shared memory, "
                f"and the device gives a block {gpu.shared_bytes}"
            )
        return gemm

    def split(self, gpu: Gpu, gemm: Gemm, out: View, tiles: int, k: int) -> tuple[int, int]:
        """The number of splits for split-K, and the k of each."""
        steps = ceil_div(k, gemm.k)
        strict = self.multiplier == "fma" and out.dtype == "float32"
        least = ceil_div(k, _LONGEST_STRICT_SUM if strict else _LONGEST_SUM)
        splits, steps_each = plan_split_k(
            out, steps, max(least, splits_to_fill(gpu, gemm, tiles, k))
        )
        return splits, steps_each * gemm.k


def resident_blocks(gpu: Gpu, gemm: Gemm) -> int:
    return max(1, min(gemm.resident_blocks, gpu.shared_bytes // gemm.shared_bytes))


def splits_to_fill(gpu: Gpu, gemm: Gemm, tiles: int, k: int) -> int:
    """How many splits of the sum fill the device, where the tiles alone would not."""
    room = gpu.multiprocessors * resident_blocks(gpu, gemm) // tiles
    return max(1, min(room, ceil_div(k, gemm.k) // _MIN_SPLIT_STEPS))


def _require_tensor_cores(gpu: Gpu, dtype: DType, tf32: bool) -> None:
    if dtype == "float64":
        raise Unsupported("its tensor-core instructions do not take float64")
    if dtype == "float32" and not tf32:
        raise Unsupported("tensor cores round float32 to tf32, and the call has tf32=False")
    if dtype != "float16" and gpu.arch < 80:
        kind = "tf32" if dtype == "float32" else dtype
        raise Unsupported(f"tensor cores take {kind} from sm_80, and the device is sm_{gpu.arch}")


def tile_count(tile: Tile, m: int, n: int) -> int:
    return ceil_div(m, tile.m) * ceil_div(n, tile.n)


def plan_grid(tile: Tile, m: int, n: int, splits: int = 1) -> Grid:
    row_tiles = ceil_div(m, tile.m)
    band = max(size for size in range(1, _MAX_BAND_TILES + 1) if row_tiles % size == 0)
    bands, columns = divisor(row_tiles // band), divisor(ceil_div(n, tile.n))
    return Grid(m, n, bands, columns, divisor(band), is_split=splits > 1)

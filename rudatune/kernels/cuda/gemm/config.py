"""A GEMM candidate's choices, what it refuses, and how its blocks cover a problem."""

from __future__ import annotations

import attrs

from rudatune.errors import Unsupported
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.gemm.index_map import Grid, IndexMap
from rudatune.kernels.cuda.gemm.kernel import Gemm
from rudatune.kernels.cuda.gemm.tiling import Tile
from rudatune.kernels.cuda.parameters import ceil_div, divisor
from rudatune.kernels.cuda.plans import Gpu, View
from rudatune.kernels.tasks import DType

_LOADER_NEEDS = {"async": ("cp.async", 80), "tma": ("TMA", 90)}
_MAX_DATA_REGISTERS = 204  # of 255; addresses need the rest
_MAX_BAND_TILES = 8

# Rounding errors grow with the length of a running sum, so matmul and wgrad always cut long ones.
_LONGEST_STRICT_SUM = 2**13
_LONGEST_SUM = 2**16


@attrs.frozen(kw_only=True)
class GemmConfig:
    """One candidate: a loader, a multiplier and a tile, for any operation and dtype."""

    loader: str  # sync, async or tma
    multiplier: str  # fma, cmma, mma or wgmma
    tile: Tile

    def variant(self, gpu: Gpu, index_map: IndexMap, dtype: DType, tf32: bool) -> Gemm:
        """The kernel, or `Unsupported` if this device or dtype rules it out."""
        if self.multiplier == "wgmma":
            _require_wgmma(gpu, dtype)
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


def splits_for_accuracy(gemm: Gemm, k: int) -> int:
    """The fewest splits that keep each running sum short enough."""
    strict = gemm.multiplier == "fma" and gemm.element.dtype == "float32"
    return ceil_div(k, _LONGEST_STRICT_SUM if strict else _LONGEST_SUM)


def _require_wgmma(gpu: Gpu, dtype: DType) -> None:
    if gpu.arch != 90:  # later architectures have other instructions in its place
        raise Unsupported(f"wgmma runs only on sm_90, and the device is sm_{gpu.arch}")
    if dtype not in ("float16", "bfloat16"):
        raise Unsupported(f"the wgmma kernels take float16 and bfloat16, not {dtype}")


def _require_tensor_cores(gpu: Gpu, dtype: DType, tf32: bool) -> None:
    if dtype == "float64":
        raise Unsupported("its tensor-core instructions do not take float64")
    if dtype == "float32" and not tf32:
        raise Unsupported("tensor cores round float32 to tf32, and the call has tf32=False")
    if dtype != "float16" and gpu.arch < 80:
        kind = "tf32" if dtype == "float32" else dtype
        raise Unsupported(f"tensor cores take {kind} from sm_80, and the device is sm_{gpu.arch}")


def plan_grid(tile: Tile, m: int, n: int, output: View, phases: int = 1) -> Grid:
    """`output` is a `kernel_output`, whose first axis is the split."""
    row_tiles = ceil_div(m, tile.m)
    band = max(size for size in range(1, _MAX_BAND_TILES + 1) if row_tiles % size == 0)
    return Grid(
        m=m,
        n=n,
        splits=divisor(output.shape[0]),
        bands=divisor(row_tiles // band),
        phases=divisor(phases),
        column_tiles=divisor(ceil_div(n, tile.n)),
        band_tiles=divisor(band),
        split_stride=output.chunk_strides[0],
    )

"""The tile shapes of each GEMM candidate, and the names that candidates go by."""

from __future__ import annotations

from rudatune.kernels.cuda.gemm.config import GemmConfig
from rudatune.kernels.cuda.gemm.tiling import Tile


def _tiles(*rows: tuple[int, int, int, int, int]) -> tuple[Tile, ...]:
    return tuple(
        Tile(m=m, n=n, k_bytes=k_bytes, warps=warps, stages=stages)
        for m, n, k_bytes, warps, stages in rows
    )


# Each row: m, n, bytes of k, warps, stages. The tiles 16 wide are for layers with few channels.
TILES: dict[str, tuple[Tile, ...]] = {
    "simple_sync_fma": _tiles(
        (128, 128, 32, 8, 2),
        (128, 64, 32, 4, 2),
        (64, 64, 64, 4, 2),
        (128, 16, 128, 4, 2),
        (32, 32, 64, 4, 2),
    ),
    "simple_sync_cmma": _tiles(
        (128, 128, 64, 8, 2),
        (64, 64, 64, 4, 2),
    ),
    "simple_sync_mma": _tiles(
        (128, 128, 64, 8, 2),
        (128, 64, 64, 4, 2),
        (64, 64, 64, 4, 2),
        (128, 16, 128, 4, 2),
        (32, 32, 128, 4, 2),
    ),
    "simple_async_fma": _tiles(
        (128, 128, 64, 8, 3),
        (128, 64, 64, 4, 3),
        (64, 64, 64, 4, 3),
        (128, 16, 128, 4, 2),
        (32, 32, 64, 4, 4),
    ),
    "simple_async_cmma": _tiles(
        (128, 128, 64, 4, 3),
        (64, 64, 64, 4, 4),
    ),
    "simple_async_mma": _tiles(
        (256, 128, 64, 8, 3),
        (128, 256, 64, 8, 3),
        (128, 128, 64, 4, 4),
        (128, 128, 64, 4, 3),
        (128, 64, 128, 4, 3),
        (128, 64, 64, 4, 4),
        (64, 128, 64, 4, 4),
        (64, 64, 128, 4, 4),
        (128, 32, 64, 4, 4),
        (32, 128, 64, 4, 4),
        (128, 16, 128, 4, 3),
        (32, 32, 128, 4, 5),
    ),
    "simple_tma_mma": _tiles(
        (128, 256, 128, 8, 3),
        (128, 128, 128, 4, 3),
        (128, 64, 128, 4, 4),
        (64, 64, 128, 4, 4),
        (128, 32, 64, 4, 4),
    ),
    "simple_tma_wgmma": _tiles(
        (128, 256, 128, 8, 4),
        (128, 128, 128, 4, 3),
        (128, 64, 128, 4, 4),
        (64, 128, 128, 4, 4),
        (64, 64, 128, 4, 4),
    ),
}


def gemm_config(name: str, tile: Tile) -> GemmConfig:
    _, loader, multiplier = name.split("_")
    return GemmConfig(loader=loader, multiplier=multiplier, tile=tile)

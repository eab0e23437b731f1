"""The CUDA GEMM kernels as a pool of candidates, for those who write their own heuristic."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rudatune import Device, Tunable, get_device
from rudatune.fork_guard import imported
from rudatune.ops.matrix_product import matmul

Heuristic = Callable[[Any, Sequence[Tunable[Any]]], list[Tunable[Any]]]


def gemm_pool(device: Device | str, *, tf32: bool = False) -> list[Tunable[Callable[..., Any]]]:
    """Every tile and pipeline of the CUDA GEMM, as candidates that take `(a, b)` like `matmul`.

    Args:
        device: A CUDA `Device`, or its name.
        tf32: Passed on to `matmul`.

    Returns:
        One candidate for each. Beside the tile's sizes, its `meta` holds `loader` and
        `multiplier`; `category` (`compute`, `balanced`, `memory` or `latency`); `min_size` and
        `max_size`, the numbers of results that it suits; and the `precisions` that it runs in.

    Raises:
        ValueError: The device is not a CUDA device.
    """
    if (found := get_device(device)).kind != "cuda":
        raise ValueError(f"these kernels run on a CUDA device, not on {found}")
    return [
        Tunable(
            each.name, functools.partial(matmul, algorithm=each.name, tf32=tf32), meta=each.meta
        )
        for each in imported("rudatune.ops.cuda.matrix_product").gemm_pool(found)
    ]


def gemm_heuristics() -> dict[str, Heuristic]:
    """Ready heuristics over `gemm_pool`, for `TunableSet.with_heuristic`.

    Returns:
        The heuristics `size`, `compute`, `memory` and `latency`, by name. Each reads the fields
        `batch`, `m`, `n`, `k`, `dtype` (a name, as in `"float16"`) and `tf32` of the set's key.
    """
    return dict(imported("rudatune.ops.cuda.heuristics").HEURISTICS)

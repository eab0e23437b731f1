"""The candidates of `matmul` on the CPU: BLAS, and our own kernels in either orientation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rudatune import Device, Space, Tunable, TunableSet
from rudatune.kernels.cpu.blas import blas_matmul
from rudatune.kernels.cpu.fallback import plan_matmul_fallback
from rudatune.kernels.cpu.gemm.implicit_gemm import register_tiles
from rudatune.kernels.cpu.gemm.matmul import (
    MAX_STREAMED_ROWS,
    plan_blas,
    plan_gemm,
    plan_staged_matmul,
    plan_streamed,
)
from rudatune.kernels.cpu.host import Planner
from rudatune.kernels.cpu.staging import compute_type
from rudatune.kernels.tasks import ITEMSIZE, Layout, MatmulTask, dense
from rudatune.ops.cpu.candidates import compile_ahead, current_host, run_matmul
from rudatune.ops.cpu.tiles import Candidate, rank_tiles
from rudatune.ops.keys import MatmulKey, Order, matmul_key
from rudatune.settings import on_change

SKINNY = 256  # beyond this many rows and columns, swapping the operands gains nothing


def matmul_tunables(device: Device) -> TunableSet[Any, None, *tuple[Any, ...]]:
    tiles = [{"rows": rows, "vectors": count} for rows, count in register_tiles(current_host())]
    gemms = [{**tile, "swap": swap} for swap in (False, True) for tile in tiles]
    streams = [
        {"rows": rows, "depth": depth, "prefetch": prefetch, "swap": swap}
        for swap in (False, True)
        for rows in (1, 2, 4)
        for depth, prefetch in ((8, False), (8, True), (32, False))
    ]
    tunables: TunableSet[Any, None, *tuple[Any, ...]] = (
        TunableSet(matmul_key, name="cpu.matmul", read_only=(0, 1))
        .with_(Tunable("fallback", functools.partial(run_matmul, plan_matmul_fallback)))
        .with_(Tunable("blas", _blas))
    )
    for name, plan, configs in (("gemm", plan_gemm, gemms), ("streamed", plan_streamed, streams)):
        make, prepare = functools.partial(_make, plan), functools.partial(_prepare, plan)
        tunables = tunables.with_space(name, Space.of(configs), make, prepare=prepare)
    return tunables.with_heuristic(_heuristic)


def _planner(plan: Callable[..., Any], swap: bool = False, **config: Any) -> Planner:
    return functools.partial(plan_staged_matmul, functools.partial(plan, **config), swaps=swap)


_STAGED_BLAS = _planner(plan_blas)


@functools.cache
def _numpy_matmul() -> Callable[[Any, Any, Any], object]:
    return blas_matmul(current_host().threads)


on_change(_numpy_matmul.cache_clear)


def _blas(a: Any, b: Any, out: Any, task: MatmulTask, stream: int) -> None:
    if type(a) is type(b) is type(out) is np.ndarray and out.itemsize >= 4:
        _numpy_matmul()(a, b, out)  # new views would double the time of a small call
    else:
        run_matmul(_STAGED_BLAS, a, b, out, task, stream)


def _make(plan: Callable[..., Any], **config: Any) -> Callable[..., None]:
    return functools.partial(run_matmul, _planner(plan, **config))


def _prepare(plan: Callable[..., Any], key: MatmulKey, **config: Any) -> None:
    """Compiles by planning a small product with the key's layouts."""
    dtype, (m, n, k) = compute_type(key.dtype), (min(size, 64) for size in (key.m, key.n, key.k))

    def matrix(shape: tuple[int, int], order: Order) -> Layout:
        if order == "column" and dtype == key.dtype:
            return Layout(shape, (ITEMSIZE[dtype], shape[0] * ITEMSIZE[dtype]), 4)
        return dense(shape, ITEMSIZE[dtype])

    a, b, out = map(matrix, ((m, k), (k, n), (m, n)), (key.a_order, key.b_order, key.out_order))
    task = MatmulTask(batch=(), m=m, n=n, k=k, dtype=dtype, tf32=False, a=a, b=b, out=out)
    compile_ahead(_planner(plan, **config), task)


def _heuristic(key: MatmulKey, tunables: Sequence[Candidate]) -> Iterator[Candidate]:
    def family(name: str, swap: bool) -> list[Candidate]:
        return [t for t in tunables if t.name.startswith(f"{name}[") and t.meta["swap"] == swap]

    # BLAS is never far from the best, and has nothing to compile.
    yield from (each for each in tunables if each.name == "blas")
    sides = (
        (False, key.m, key.n, key.b_order == "row"),
        (True, key.n, key.m, key.a_order == "column"),
    )
    for swap, rows, columns, has_contiguous_rows in sides:
        if rows <= MAX_STREAMED_ROWS and rows < columns and has_contiguous_rows:
            fitting = [t for t in family("streamed", swap) if t.meta["rows"] >= min(rows, 4)]
            yield from fitting[:3]
        if swap == (key.out_order == "column") or min(rows, columns) <= SKINNY:
            yield from rank_tiles(family("gemm", swap), columns, key.dtype)[:2]

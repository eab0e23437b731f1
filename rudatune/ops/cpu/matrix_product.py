"""The candidates of `matmul` on the CPU: BLAS, and our own kernels in either orientation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rudatune import Space, Tunable, TunableSet
from rudatune.fork_guard import imported
from rudatune.kernels.cpu.host import Planner
from rudatune.kernels.cpu.limits import MAX_STREAMED_ROWS
from rudatune.kernels.cpu.staging import compute_type
from rudatune.kernels.tasks import ITEMSIZE, Layout, MatmulTask, dense
from rudatune.ops.cpu.candidates import compile_ahead, current_host, plan_named, run_kernel
from rudatune.ops.cpu.tiles import Candidate, rank_tiles, tile_configs
from rudatune.ops.keys import MatmulKey, Order, is_packed, matmul_key
from rudatune.settings import on_change

SKINNY = 256  # beyond this many rows and columns, swapping the operands gains nothing

_FALLBACK = functools.partial(plan_named, "fallback:plan_matmul_fallback")
_BLAS = functools.partial(plan_named, "blas:plan_blas")


@functools.cache
def matmul_tunables() -> TunableSet[Any, None, *tuple[Any, ...]]:
    gemms = [{**tile, "swap": swap} for swap in (False, True) for tile in tile_configs()]
    streams = [
        {"rows": rows, "depth": depth, "prefetch": prefetch, "swap": swap}
        for swap in (False, True)
        for rows in (1, 2, 4)
        for depth, prefetch in ((8, False), (8, True), (32, False))
    ]
    tunables: TunableSet[Any, None, *tuple[Any, ...]] = (
        TunableSet(matmul_key, name="cpu.matmul", read_only=(0, 1))
        .with_(Tunable("fallback", functools.partial(run_kernel, _FALLBACK)))
        .with_(Tunable("blas", _blas))
    )
    for name, configs in (("gemm", gemms), ("streamed", streams)):
        plan = f"gemm.matmul:plan_{name}"
        make, prepare = functools.partial(_make, plan), functools.partial(_prepare, plan)
        tunables = tunables.with_space(name, Space.of(configs), make, prepare=prepare)
    return tunables.with_heuristic(_heuristic)


def _planner(plan: str, swap: bool = False, **config: Any) -> Planner:
    inner = functools.partial(plan_named, plan, **config)
    return functools.partial(plan_named, "gemm.matmul:plan_staged_matmul", inner, swaps=swap)


_STAGED_BLAS = _planner("blas:plan_blas")


@functools.cache
def _numpy_matmul() -> Callable[[Any, Any, Any], object]:
    return imported("rudatune.kernels.cpu.blas").blas_matmul(current_host().threads)  # type: ignore[no-any-return]


on_change(_numpy_matmul.cache_clear)


def _blas(a: Any, b: Any, epilogue: Any, out: Any, task: MatmulTask, stream: int) -> None:
    if (
        type(a) is type(b) is type(out) is np.ndarray
        and out.itemsize >= 4
        and not task.has_epilogue
    ):
        _numpy_matmul()(a, b, out)  # new views would double the time of a small call
    else:
        run_kernel(
            _BLAS if ITEMSIZE[task.dtype] >= 4 else _STAGED_BLAS, a, b, epilogue, out, task, stream
        )


def _make(plan: str, **config: Any) -> Callable[..., None]:
    return functools.partial(run_kernel, _planner(plan, **config))


def _prepare(plan: str, key: MatmulKey, **config: Any) -> None:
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
            # Packed weights get one tile, so that one form of them serves every number of rows.
            count = 1 if is_packed(key) and not swap else 2
            yield from rank_tiles(family("gemm", swap), columns, key.dtype)[:count]

"""Which register tile suits a result of some width."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from rudatune import Tunable
from rudatune.kernels.cpu.host import ceil_div, register_tiles
from rudatune.kernels.cpu.staging import compute_type
from rudatune.kernels.tasks import ITEMSIZE, DType
from rudatune.ops.cpu.candidates import vector_unit

Candidate = Tunable[Callable[..., None]]

_MIN_ACCUMULATORS = 10  # with fewer, a multiply-add waits for the one before it


def tile_configs() -> list[dict[str, int]]:
    return [{"rows": rows, "vectors": count} for rows, count in register_tiles(vector_unit()[1])]


def rank_tiles(candidates: Iterable[Candidate], columns: int, dtype: DType) -> list[Candidate]:
    """Best first. Tiles with enough accumulators to hide the latency of an FMA keep their order."""
    needed = ceil_div(columns * ITEMSIZE[compute_type(dtype)], vector_unit()[0])

    def accumulators(candidate: Candidate) -> int:
        rows, vectors = candidate.meta["rows"], candidate.meta["vectors"]
        return int(min(rows * min(vectors, needed), _MIN_ACCUMULATORS))

    return sorted(candidates, key=accumulators, reverse=True)

"""A problem as a list gives it, before a device, dtype or batch size is chosen for it."""

from __future__ import annotations

import attrs

from rudatune.kernels.tasks import ConvProblem, DType
from rudatune.ops.dispatch import Operation

MAX_PROBLEMS = 100_000  # in one file
MAX_FIELDS = 256  # of one problem


@attrs.frozen(kw_only=True)
class GemmProblem:
    """`C[m, n] = op(A)[m, k] op(B)[k, n]` on column-major matrices, as cuBLAS has it."""

    m: int
    n: int
    k: int
    trans_a: bool = False
    trans_b: bool = False
    batch: int | None = None
    leading: tuple[int, int, int] | None = None  # of A, B and C, in elements


@attrs.frozen(kw_only=True)
class Entry:
    """One row of a list. It becomes one job per operation."""

    name: str
    problem: ConvProblem | GemmProblem
    operations: tuple[Operation, ...] = ()  # none named means every one that fits
    dtype: DType | None = None
    tf32: bool = False


class BadLine(ValueError):
    """What is wrong with one line of a file."""

    def __init__(self, line: int, reason: object) -> None:
        super().__init__(f"line {line}: {reason}")

"""What an operation tells the main loop: where its GEMM's elements are.

An operation is a number of jobs (groups, phases, batch entries, parts of the sum), each a GEMM
`out[m, n] = a[m, k] @ b[k, n]`. Rows, columns and k count elements; offsets count chunks.
The functions are pure. The compiler moves what does not depend on k out of the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from rudatune.kernels.cuda.parameters import Divisor, Int32
from rudatune.kernels.cuda.staging import Value


class Grid(NamedTuple):
    """How blocks cover the jobs. They go down a band of tiles first, which L2 then holds."""

    m: Int32
    n: Int32
    bands: Divisor
    column_tiles: Divisor
    band_tiles: Divisor
    in_parts: Int32  # whether the jobs write unrounded parts of a sum


class Job(NamedTuple):
    k_begin: Value
    k_end: Value
    a_offset: Value
    b_offset: Value
    out_offset: Value
    details: Any  # the index map's own


class Block(NamedTuple):
    """One block's work: a tile of one job."""

    job: Job
    row: Value
    column: Value
    steps: Value


class Call(NamedTuple):
    """A kernel's parameters. `a` and `b` are addresses, or those of tensor maps."""

    a: Value
    b: Value
    bias: Value
    out: Value
    grid: Grid
    shape: Any  # the index map's own


class Box(NamedTuple):
    """The coordinates of a TMA copy, innermost first."""

    corner: Sequence[Value]
    tap: Sequence[Value] = ()


class IndexMap(Protocol):
    @property
    def k_major(self) -> tuple[bool, bool]:
        """For A and for B, whether its chunks run along k."""

    @property
    def b_in_runs(self) -> bool:
        """Whether consecutive k of B share so much index arithmetic that one thread takes them."""

    @property
    def has_bias(self) -> bool: ...

    @property
    def splits_k(self) -> bool: ...

    def shape_type(self) -> Any:
        """The Numba type of `Call.shape`."""

    def job(self, shape: Any, index: Value) -> Job: ...

    def a_chunk(self, call: Call, job: Job, row: Value, k: Value) -> tuple[Value, Value]:
        """The offset of the chunk that starts at `a[row, k]`, and whether it is not just zeros."""

    def b_chunk(
        self, call: Call, job: Job, column: Value, k: Value, further: int = 0
    ) -> tuple[Value, Value]:
        """The same for `b[k + further, column]`. Only a map that takes B in runs gets `further`."""

    def out_row(self, call: Call, job: Job, row: Value) -> tuple[Value, Value]:
        """The offset of `out[row, 0]`, and whether there is such a row."""


class BiasMap(Protocol):
    def bias_offset(self, call: Call, job: Job) -> Value: ...


class BoxMap(Protocol):
    """An index map that TMA can follow."""

    def a_box(self, call: Call, job: Job, row: Value, k: Value) -> Box: ...

    def b_box(self, call: Call, job: Job, column: Value, k: Value) -> Box: ...

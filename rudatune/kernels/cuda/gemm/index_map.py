"""What an operation tells the main loop: where its GEMM's elements are.

An operation is a batch of GEMM problems (groups, phases, batch entries), each of the form
`out[m, n] = a[m, k] @ b[k, n]`. Rows, columns and k count elements; offsets count chunks.
The functions are pure. The compiler moves what does not depend on k out of the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from rudatune.kernels.cuda.activation import Epilogue
from rudatune.kernels.cuda.parameters import Divisor, Int32, divide
from rudatune.kernels.cuda.tracing import Value, constant, minimum, select

Access = tuple[Value, Value]  # a chunk's offset or address, and whether it is in bounds


class Grid(NamedTuple):
    """How blocks map to tiles: a block's index is `[problem, split, band, phase, column, row]`.

    In this order, blocks that run together share their operands in L2. A band is a few row tiles,
    and all phases of a strided dgrad read the same rows of the gradient.
    """

    m: Int32
    n: Int32
    splits: Divisor
    bands: Divisor
    phases: Divisor
    column_tiles: Divisor
    band_tiles: Divisor
    split_stride: Int32  # of the output


class GemmProblem(NamedTuple):
    """One GEMM of the batch: its range of k, and where its operands start."""

    k_begin: Value
    k_end: Value
    a_offset: Value
    b_offset: Value
    out_offset: Value
    details: Any  # specific to the index map


def take_split(
    problem: GemmProblem, split: Value, splits: Divisor, out_stride: Value, step: int
) -> GemmProblem:
    """One split of a problem whose k starts at 0. Splits differ in length by at most one `step`."""
    each, longer = divide((problem.k_end + (step - 1)) // step, splits)
    first = split * each + minimum(split, longer)
    end = first + each + select(split < longer, constant(1), 0)
    return problem._replace(
        k_begin=minimum(first * step, problem.k_end),
        k_end=minimum(end * step, problem.k_end),
        out_offset=problem.out_offset + split * out_stride,
    )


class WorkTile(NamedTuple):
    """One block's work: an output tile of one problem, and the steps of its main loop."""

    problem: GemmProblem
    row: Value
    column: Value
    steps: Value


class Params(NamedTuple):
    """A kernel's parameters. `a` and `b` are addresses, or those of tensor maps."""

    a: Value
    b: Value
    out: Value
    epilogue: Epilogue
    grid: Grid
    shape: Any  # specific to the index map


class Box(NamedTuple):
    """The coordinates of a TMA copy, innermost first."""

    corner: Sequence[Value]
    tap: Sequence[Value] = ()


class IndexMap(Protocol):
    """Maps an operation's GEMM coordinates to addresses in its arrays."""

    @property
    def k_major(self) -> tuple[bool, bool]:
        """For A and for B, whether its chunks run along k."""

    @property
    def b_consecutive_k(self) -> bool:
        """Whether a thread loads consecutive k of B, which then share their index arithmetic."""

    @property
    def has_epilogue(self) -> bool: ...

    @property
    def shape_type(self) -> type:
        """The class of `Params.shape`."""

    @property
    def rank(self) -> int:
        """The length of the shape's per-axis fields."""

    def problem(self, shape: Any, index: Value) -> GemmProblem: ...

    def a_chunk(self, params: Params, problem: GemmProblem, row: Value, k: Value) -> Access:
        """The chunk that starts at `a[row, k]`."""

    def b_chunk(
        self, params: Params, problem: GemmProblem, column: Value, k: Value, extra: int = 0
    ) -> Access:
        """The same for `b[k + extra, column]`. `extra` is 0 unless `b_consecutive_k`."""

    def out_row(self, params: Params, problem: GemmProblem, row: Value) -> Access:
        """The offset of `out[row, 0]`, and whether there is such a row."""

    def out_column(self, params: Params, column: Value) -> tuple[Value, Value]:
        """Where in a row of the output this column lies, and whether there is such a column."""

    def a_box(self, params: Params, problem: GemmProblem, row: Value, k: Value) -> Box:
        """The TMA copy that starts at `a[row, k]`."""

    def b_box(self, params: Params, problem: GemmProblem, column: Value, k: Value) -> Box:
        """The TMA copy that starts at `b[k, column]`."""


class BiasMap(Protocol):
    """An index map that `has_epilogue`."""

    def bias_offset(self, params: Params, problem: GemmProblem) -> Value: ...

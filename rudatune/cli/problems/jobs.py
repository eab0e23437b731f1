"""One call of a built-in operation, described well enough to make it anywhere."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import attrs

from rudatune import Device, LocalTuner, get_device, ops
from rudatune.cli.arrays import default_library, dense_strides, made_up
from rudatune.cli.problems.entries import GemmProblem
from rudatune.kernels.tasks import ITEMSIZE, ConvPass, ConvProblem, DType, Layout
from rudatune.ops.convolution import conv_call
from rudatune.ops.dispatch import TUNER, Operation
from rudatune.ops.matrix_product import matmul_call
from rudatune.tunable_set import AnySet


@attrs.frozen(eq=False)
class Work:
    """A job with its inputs made."""

    tuner: LocalTuner
    device: Device
    tunables: AnySet
    inputs: tuple[Any, ...]
    call: Callable[[], Any]  # as a user would make it


class Job(Protocol):
    """Can be pickled, so that another machine can do it."""

    @property
    def name(self) -> str: ...
    @property
    def operation(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def threads(self) -> int | None: ...
    @property
    def multiply_adds(self) -> int | None: ...

    def fields(self) -> dict[str, Any]:
        """What it is, for JSON."""

    def summary(self) -> str:
        """What it is, for a table."""

    def tuner(self) -> LocalTuner: ...

    def target(self) -> Device: ...

    def work(self) -> Work: ...


@attrs.frozen(kw_only=True)
class OperationJob:
    name: str
    operation: Operation
    problem: ConvProblem | GemmProblem
    dtype: DType
    a: Layout
    b: Layout
    bias: Layout | None = None
    out: Layout | None = None  # None lets the operation allocate it
    tf32: bool = False
    device: str = "cpu"
    threads: int | None = None
    library: str | None = None

    @property
    def multiply_adds(self) -> int:
        if isinstance(problem := self.problem, ConvProblem):
            return problem.multiply_adds
        return math.prod((problem.batch or 1, problem.m, problem.n, problem.k))

    def fields(self) -> dict[str, Any]:
        sizes = attrs.asdict(self.problem)
        return {"name": self.name, "op": self.operation, "dtype": self.dtype, **sizes}

    def summary(self) -> str:
        if isinstance(problem := self.problem, GemmProblem):
            transposes = "nt"[problem.trans_a] + "nt"[problem.trans_b]
            batch = f" batch={problem.batch}" if problem.batch else ""
            return f"{transposes} m={problem.m} n={problem.n} k={problem.k}{batch}"
        words = [_crossed(problem.input_shape), f"to {problem.out_channels}"]
        words.append(f"k{_crossed(problem.kernel)}")
        for letter, values in ("s", problem.stride), ("d", problem.dilation):
            if max(values) > 1:
                words.append(letter + _crossed(values[: 1 if len(set(values)) == 1 else None]))
        return " ".join(words + [f"g{problem.groups}"] * (problem.groups > 1))

    def tuner(self) -> LocalTuner:
        return TUNER

    def target(self) -> Device:
        return get_device(self.device)

    def work(self) -> Work:
        place = str(self.target())
        library = self.library or default_library(place, self.dtype)
        a, b, bias, out = (
            layout and made_up(library, place, self.dtype, layout, seed)
            for seed, layout in enumerate((self.a, self.b, self.bias, self.out))
        )
        named: dict[str, Any] = {"out": out, "tf32": self.tf32}
        if self.operation == "matmul":
            call = functools.partial(ops.matmul, a, b, **named)
            return Work(TUNER, *matmul_call(a, b, **named), call)
        problem = self.problem
        assert isinstance(problem, ConvProblem)
        options = ops.ConvOptions(problem.stride, problem.padding, problem.dilation, problem.groups)
        shape: tuple[int, ...] = ()
        if self.operation == "forward":
            call = functools.partial(ops.conv_forward, a, b, options, bias=bias, **named)
        elif self.operation == "dgrad":
            shape = problem.input_shape
            call = functools.partial(ops.conv_dgrad, a, b, shape, options, **named)
        else:
            shape = problem.weight_shape
            call = functools.partial(ops.conv_wgrad, a, b, shape, options, **named)
        tuned = conv_call(self.operation, a, b, shape, options, bias=bias, **named)
        return Work(TUNER, *tuned, call)


def conv_job(name: str, problem: ConvProblem, conv_pass: ConvPass, dtype: DType) -> OperationJob:
    shapes = {
        "forward": (problem.input_shape, problem.weight_shape),
        "dgrad": (problem.output_shape, problem.weight_shape),
        "wgrad": (problem.input_shape, problem.output_shape),
    }[conv_pass]
    a, b = (Layout(shape, dense_strides(shape, ITEMSIZE[dtype]), 4) for shape in shapes)
    return OperationJob(name=name, operation=conv_pass, problem=problem, dtype=dtype, a=a, b=b)


def gemm_job(name: str, problem: GemmProblem, dtype: DType) -> OperationJob:
    """A column-major `C = op(A) op(B)` is, in the same memory, the row-major `[n, k] @ [k, m]`."""
    itemsize, batch = ITEMSIZE[dtype], problem.batch

    def matrix(rows: int, columns: int, is_transposed: bool, leading: int) -> Layout:
        lines, length = (columns, rows) if is_transposed else (rows, columns)
        step = max(leading, length) * itemsize
        strides = (itemsize, step) if is_transposed else (step, itemsize)
        if batch is None:
            return Layout((rows, columns), strides, 4)
        return Layout((batch, rows, columns), (lines * step, *strides), 4)

    lda, ldb, ldc = problem.leading or (0, 0, 0)
    return OperationJob(
        name=name,
        operation="matmul",
        problem=problem,
        dtype=dtype,
        a=matrix(problem.n, problem.k, problem.trans_b, ldb),
        b=matrix(problem.k, problem.m, problem.trans_a, lda),
        out=matrix(problem.n, problem.m, False, ldc) if ldc > problem.m else None,
    )


def _crossed(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))

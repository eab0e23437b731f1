"""Jobs: calls to tune or time, described well enough to make them on any machine."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import attrs

from rudatune import Device, LocalTuner, get_device, ops
from rudatune.kernels.tasks import ITEMSIZE, Activation, ConvPass, ConvProblem, DType, Layout
from rudatune.offline.arrays import default_library, dense_strides, made_up
from rudatune.offline.problems.entries import GemmProblem
from rudatune.offline.replay import user_code
from rudatune.offline.replay.inputs import make_inputs
from rudatune.ops.convolution import conv_call
from rudatune.ops.dispatch import TUNER, Operation
from rudatune.ops.matrix_product import matmul_call
from rudatune.results.request import Request
from rudatune.store.key_format import key_forms
from rudatune.store.misses import Miss
from rudatune.tunable_set import AnySet


@attrs.frozen(eq=False)
class PreparedJob:
    """A job with its inputs made."""

    tuner: LocalTuner
    device: Device
    tunables: AnySet
    inputs: tuple[Any, ...]
    call: Callable[[], Any]  # as a user would make it

    def request(self) -> Request:
        return self.tuner._request(self.device, self.tunables, self.inputs)


@attrs.frozen(kw_only=True)
class OperationJob:
    """A `Job` for a convolution pass or a matrix product of `rudatune.ops`."""

    name: str
    operation: Operation
    problem: ConvProblem | GemmProblem
    dtype: DType
    a: Layout
    b: Layout
    bias: Layout | None = None
    residual: Layout | None = None
    activation: Activation | None = None
    packed: bool = False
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
        """What it is, for JSON."""
        sizes = attrs.asdict(self.problem)
        return {"name": self.name, "op": self.operation, "dtype": self.dtype, **sizes}

    def summary(self) -> str:
        """What it is, for a table."""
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

    def prepare(self) -> PreparedJob:
        place = str(self.target())
        library = self.library or default_library(place, self.dtype)
        a, b, bias, out, residual = (
            layout and made_up(library, place, self.dtype, layout, seed)
            for seed, layout in enumerate((self.a, self.b, self.bias, self.out, self.residual))
        )
        named: dict[str, Any] = {"out": out, "tf32": self.tf32}
        if self.operation in ("forward", "matmul"):
            named |= {"bias": bias, "residual": residual, "activation": self.activation}
            b = ops.pack(b) if self.packed else b
        if self.operation == "matmul":
            call = functools.partial(ops.matmul, a, b, **named)
            return PreparedJob(TUNER, *matmul_call(a, b, **named), call)
        problem = self.problem
        assert isinstance(problem, ConvProblem)
        options = ops.ConvOptions(problem.stride, problem.padding, problem.dilation, problem.groups)
        shape: tuple[int, ...] = ()
        if self.operation == "forward":
            call = functools.partial(ops.conv_forward, a, b, options, **named)
        else:
            shape = problem.input_shape if self.operation == "dgrad" else problem.weight_shape
            backward = ops.conv_dgrad if self.operation == "dgrad" else ops.conv_wgrad
            call = functools.partial(backward, a, b, shape, options, **named)
        tuned = conv_call(self.operation, a, b, shape, options, **named)
        return PreparedJob(TUNER, *tuned, call)


@attrs.frozen(kw_only=True)
class UserSetJob:
    """A `Job` for a recorded miss of a user's own set, whose code is imported to run it."""

    name: str
    miss: Miss
    device: str
    sets: tuple[str, ...] = ()  # each MODULE[:NAME]
    folder: str = ""
    multiply_adds = None

    @property
    def operation(self) -> str:
        return "/".join(filter(None, [self.miss.tuner, self.miss.set_name]))

    @property
    def threads(self) -> int | None:
        return self.miss.threads

    def fields(self) -> dict[str, Any]:
        return {"name": self.name, "op": self.operation, "key": self.miss.key_text}

    def summary(self) -> str:
        return self.miss.key_text

    def tuner(self) -> LocalTuner:
        return user_code.find_tuner(self.miss, self._named())

    def target(self) -> Device:
        return user_code.find_device(self.device, self._named())

    def prepare(self) -> PreparedJob:
        named, tuner, miss = self._named(), self.tuner(), self.miss
        device = self.target()
        inputs = make_inputs(miss.inputs, str(device))
        tunables = user_code.find_set(miss, named, tuner, device, inputs)
        key = tunables._spec.key_fn(*inputs)
        if tuner.version == miss.version and miss.key not in key_forms(key):
            raise ValueError(
                f"made-up inputs give the key {key!r:.200}, not {miss.key_text:.200}: key_fn has "
                "changed, or reads the inputs' values"
            )
        call = functools.partial(tuner.execute, device, tunables, inputs)
        return PreparedJob(tuner, device, tunables, inputs, call)

    def _named(self) -> list[user_code.Source]:
        miss = self.miss
        as_main = "__main__" in f"{self.operation}{miss.builder}{miss.key}{miss.inputs}"
        return [user_code.import_source(text, self.folder, as_main) for text in self.sets]


# A call to tune, described without its data. It pickles, so another machine can run it.
Job = OperationJob | UserSetJob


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

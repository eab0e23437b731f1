"""The sides of a comparison, and whether they agree."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import numpy as np

from rudatune import TuningError, Unsupported
from rudatune.offline.arrays import to_host
from rudatune.offline.jobs import OperationJob, PreparedJob
from rudatune.tunable import AnyTunable

# Of the largest value. Both sides round, and a peer's long sums may be less exact than ours.
TOLERANCES = {"float64": 1e-10, "float32": 5e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 6e-2}


@attrs.frozen
class Side:
    """One way to run the job, ready to be timed."""

    call: Callable[[], Any]
    result: Callable[[Any], Any] = lambda returned: returned  # as an array laid out like ours


def numpy_side(prepared: PreparedJob) -> Side:
    return Side(functools.partial(np.matmul, *prepared.inputs[:2]))


def first_to_accept(prepared: PreparedJob, tunables: Iterable[AnyTunable]) -> tuple[str, Side]:
    for tunable in tunables:
        try:
            tunable.fn(*prepared.inputs)
        except Unsupported:
            continue
        call = functools.partial(tunable.fn, *prepared.inputs)
        return tunable.name, Side(call, lambda _: prepared.inputs[-3])  # an operation's `out`
    raise TuningError("the candidate to compare with refuses these inputs")


def largest_error(job: OperationJob, ours: Side, others: Iterable[Side]) -> float:
    """As a share of the largest value. Raises `ValueError` if the sides disagree."""
    got = to_host(ours.result(ours.call()))
    tolerance = TOLERANCES["tf32" if job.tf32 and job.dtype == "float32" else job.dtype]
    largest = 0.0
    for other in others:
        want = to_host(other.result(other.call()))
        if got.shape != want.shape:
            raise ValueError(f"the results differ in shape: {got.shape} and {want.shape}")
        scale = float(np.abs(want).max()) or 1.0
        error = float(np.abs(np.subtract(want, got, out=want), out=want).max()) / scale
        if not error <= tolerance:
            raise ValueError(f"the results differ by {error:.2g} of the largest value")
        largest = max(largest, error)
    return largest

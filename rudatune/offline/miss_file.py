"""Reading a file of recorded misses as jobs."""

from __future__ import annotations

import importlib.util
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from rudatune import pow2_factor
from rudatune.kernels.tasks import ITEMSIZE, ConvProblem, Layout
from rudatune.log import log
from rudatune.offline.jobs import Job, OperationJob, UserSetJob
from rudatune.offline.problems.entries import GemmProblem
from rudatune.offline.problems.json_list import json_values
from rudatune.offline.problems.spelling import PASSES, dtype_named
from rudatune.offline.replay.inputs import ArrayDescription, make_inputs, malformed_is_an_error
from rudatune.ops import ConvOptions
from rudatune.ops.dispatch import TUNER
from rudatune.settings import validate
from rudatune.store.misses import Miss, is_cut_short, miss_in


def read_misses(text: str, unit: str = "line") -> list[Job]:
    """Each once, so that several machines' files can simply be joined."""
    jobs: dict[object, Job] = {}
    lines = text.encode(errors="replace").split(b"\n")
    for number, line in enumerate(lines, start=1):
        if number == len(lines) > 1 and is_cut_short(line):
            log.warning("line %d is cut short, and is left out", number)
        elif line.strip():
            try:
                miss = miss_in(line)
                jobs.setdefault(miss.identity, _job_of(miss, f"{unit} {number}"))
            except ValueError as error:
                raise ValueError(f"{unit} {number}: {error}") from None
    return list(jobs.values())


def is_reformatted_recording(text: str) -> bool:
    """Whether this JSON holds misses that a tool has indented, or put into an array."""
    return '"builder_args"' in text and '"key_text"' in text


def read_reformatted_misses(text: str) -> list[Job]:
    misses = []
    for value, _ in json_values(text, json.JSONDecoder()):
        misses += value if isinstance(value, list) else [value]
    return read_misses("".join(f"{json.dumps(miss)}\n" for miss in misses), "miss")


def with_target(job: Job, device: str | None, sets: Sequence[str]) -> Job:
    """The job, moved to `device` if one is given, and told where the user's sets are."""
    if isinstance(job, UserSetJob):
        job = attrs.evolve(job, sets=tuple(sets), folder=str(Path.cwd()))
    elif device and not device.startswith(job.device):
        job = attrs.evolve(job, library=None)
    return attrs.evolve(job, device=device or job.device)


def _job_of(miss: Miss, name: str) -> Job:
    validate({"threads": miss.threads})
    if miss.tuner != TUNER.name:
        return UserSetJob(name=name, miss=miss, device=miss.device)
    with malformed_is_an_error():
        return _operation_job(miss, name)


def _operation_job(miss: Miss, name: str) -> OperationJob:
    """Only layouts and options are read. The operation checks them as it does any call's."""
    first, fields = ArrayDescription.of(miss.inputs[0]), miss.inputs[-2]["fields"]
    dtype = dtype_named(first.dtype)
    arrays = {"a": miss.inputs[0], "b": miss.inputs[1], "out": miss.inputs[-3]}
    # Packed weights and a new result are no arrays, and a layer's have their axes in another order.
    a, b, out = (
        _array_layout(each)
        if each and "array" in each and not fields.get("channels_first")
        else _layout(fields[role])
        for role, each in arrays.items()
    )
    bias, residual = (fields.get(role) and _layout(fields[role]) for role in ("bias", "residual"))
    problem: ConvProblem | GemmProblem
    if (operation := fields.get("conv_pass", "matmul")) in PASSES:
        problem = _conv_problem(fields["problem"]["fields"])
    elif operation == "matmul":
        problem = GemmProblem(  # the column-major product that lies in the same memory
            m=b.shape[-1],
            n=a.shape[-2],
            k=a.shape[-1],
            trans_a=b.strides[-1] != b.strides[-2] == ITEMSIZE[dtype],
            trans_b=a.strides[-1] != a.strides[-2] == ITEMSIZE[dtype],
            batch=math.prod(out.shape[:-2]) if out.shape[:-2] else None,
        )
        bias = bias and Layout(bias.shape[-1:], bias.strides[-1:], bias.pointer_align)
    else:
        raise ValueError(f"{operation!r:.60} is no operation")
    # The library decides whether cuBLAS can run, or the layer as PyTorch would run it.
    keeps_library = first.device == "cuda" or fields.get("channels_first")
    return OperationJob(
        name=name,
        operation=operation,
        problem=problem,
        dtype=dtype,
        a=a,
        b=b,
        bias=bias,
        residual=residual,
        activation=fields.get("activation"),
        packed=fields.get("packed") is True,
        out=out,
        tf32=fields["tf32"] is True,
        device=miss.device,
        threads=miss.threads,
        library=first.library
        if keeps_library and importlib.util.find_spec(first.library)
        else None,
    )


def _conv_problem(fields: dict[str, Any]) -> ConvProblem:
    problem = ConvProblem(**dict(zip(fields, make_inputs([*fields.values()], "cpu"), strict=True)))
    ConvOptions(problem.stride, problem.padding, problem.dilation, problem.groups)
    sizes = (*problem.input_shape, problem.out_channels, *problem.kernel, *problem.out_spatial)
    if not all(type(size) is int and 1 <= size < 2**62 for size in sizes):
        raise ValueError("no convolution has these sizes")
    return problem


def _array_layout(described: dict[str, Any]) -> Layout:
    array = ArrayDescription.of(described)
    return Layout(array.shape, array.strides, pow2_factor(array.offset))


def _layout(described: dict[str, Any]) -> Layout:
    layout = Layout(*make_inputs([described["fields"][name] for name in Layout._fields], "cpu"))
    is_whole = all(type(n) is int and abs(n) < 2**62 for n in (*layout.shape, *layout.strides))
    fits = is_whole and len(layout.shape) == len(layout.strides) and min(layout.shape) >= 0
    if not fits or layout.pointer_align not in range(5):
        raise TypeError("no array has this shape, strides and alignment")
    return layout

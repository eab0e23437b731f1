"""One job, tuned and then timed beside a peer."""

from __future__ import annotations

import statistics
from typing import Any

import attrs
from threadpoolctl import threadpool_limits

from rudatune import get_device
from rudatune.offline.bench.sides import (
    Side,
    first_to_accept,
    largest_error,
    numpy_side,
)
from rudatune.offline.bench.timing import time_in_turns
from rudatune.offline.jobs import Job, OperationJob, PreparedJob
from rudatune.offline.tuning import describe, settings_for, tune_prepared
from rudatune.settings import resolve
from rudatune.tuning.select.catalog import guesses

LIBRARIES = ("torch", "numpy")
OWN_CANDIDATES = ("untuned", "reference")

_OURS = ""  # no candidate or memory format has this name


def check_peer(job: Job, peer: str | None) -> None:
    """Raises `ValueError` if `peer` cannot do this job."""
    if peer not in LIBRARIES:
        return
    if not isinstance(job, OperationJob):
        raise ValueError(f"{peer} cannot run {job.name}: use --against untuned or reference")
    if peer == "numpy" and (job.operation != "matmul" or job.device != "cpu"):
        raise ValueError("NumPy has only matrix products, on the CPU: use --against torch")
    if peer == "torch":
        try:
            import torch
        except ImportError as error:
            raise ValueError(
                f"--against torch needs PyTorch: pip install torch ({error})"
            ) from None
        if job.device != "cpu" and not _is_emulated(job) and not torch.cuda.is_available():
            raise ValueError("this build of PyTorch cannot use the GPU: install one for CUDA")


def compare(job: Job, peer: str | None = None, rounds: int = 7) -> dict[str, Any]:
    """Tune the job if it is not stored, and time it beside a peer.

    On the emulator the results are compared, and nothing is timed.

    Args:
        job: From `select_jobs`, and accepted by `check_peer`.
        peer: One of `LIBRARIES` or `OWN_CANDIDATES`, or `None` to time the job alone.
        rounds: How many times each side is measured.

    Returns:
        The job's fields with its `winner`, `seconds` and `ratio`, or else with an `error`.

    Raises:
        DeviceLost: A kernel faulted, and the CUDA context is lost.
    """
    try:
        with settings_for(job), threadpool_limits(resolve().thread_count, user_api="blas"):
            return job.fields() | _measure(job, peer, rounds)
    except Exception as error:
        return job.fields() | {"error": describe(error)}


def summarize(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The geometric mean and the minimum of the ratios from `compare`, overall and `by_op`."""
    timed = [row for row in rows if row.get("ratio")]
    operations = dict.fromkeys(row["op"] for row in timed)
    spreads = {op: _spread([row for row in timed if row["op"] == op]) for op in operations}
    return {**_spread(timed), "by_op": spreads} if timed else {}


def _spread(rows: list[dict[str, Any]]) -> dict[str, Any]:
    worst = min(rows, key=lambda row: row["ratio"])
    return {
        "problems": len(rows),
        "geometric_mean": statistics.geometric_mean(row["ratio"] for row in rows),
        "minimum": worst["ratio"],
        "worst": worst["name"],
    }


def _measure(job: Job, peer: str | None, rounds: int) -> dict[str, Any]:
    is_emulated = isinstance(job, OperationJob) and _is_emulated(job)
    if isinstance(job, OperationJob) and peer in LIBRARIES:
        on_gpu = job.device != "cpu" and not is_emulated  # there, both use PyTorch's allocator
        job = attrs.evolve(job, out=None, library="torch" if on_gpu else None)
        if peer == "torch":
            from rudatune.offline.bench.torch_peer import set_up

            # Before tuning, since our `cublas` and `torch` candidates run under these flags too.
            set_up(resolve().thread_count, tf32=job.tf32)
    prepared = job.prepare()
    result = tune_prepared(prepared)
    assert result and result.decision and result.address
    winner = result.decision.winner
    ours, theirs = _sides(job, prepared, peer, winner)
    row: dict[str, Any] = {"hardware": result.address.hardware, "winner": winner}
    if isinstance(job, OperationJob) and theirs:
        row["difference"] = largest_error(job, ours, theirs.values())
    else:
        ours.call()
    if is_emulated:
        return row
    calls = {_OURS: ours.call} | {name: side.call for name, side in theirs.items()}
    stopwatch, cold_cache = prepared.device._backend.stopwatch, resolve().cold_cache
    times = time_in_turns(calls, lambda: stopwatch(None, prepared.inputs, cold_cache), rounds)
    row["seconds"] = seconds = max(times.pop(_OURS), 1e-12)
    row["gflops"] = 2e-9 * job.multiply_adds / seconds if job.multiply_adds else None
    if times:
        fastest = min(times, key=times.__getitem__)
        row |= {"peer": fastest, "peer_seconds": times[fastest], "ratio": times[fastest] / seconds}
    return row


def _sides(
    job: Job, prepared: PreparedJob, peer: str | None, winner: str
) -> tuple[Side, dict[str, Side]]:
    spec = prepared.tunables._spec
    if peer in OWN_CANDIDATES:  # both are called bare, with no look-up and no allocation
        _, ours = first_to_accept(prepared, filter(None, [spec.find(winner), spec.reference]))
        guessed = guesses(spec, spec.key_fn(*prepared.inputs)) if peer == "untuned" else ()
        name, side = first_to_accept(prepared, [*guessed, spec.reference])
        return ours, {name: side}
    if peer == "torch":
        from rudatune.offline.bench.torch_peer import torch_sides

        assert isinstance(job, OperationJob)
        place = "cpu" if _is_emulated(job) else str(prepared.device)
        return Side(prepared.call), torch_sides(job, prepared, place)
    return Side(prepared.call), {"matmul": numpy_side(prepared)} if peer else {}


def _is_emulated(job: OperationJob) -> bool:
    return "emulated" in get_device(job.device).name.lower()

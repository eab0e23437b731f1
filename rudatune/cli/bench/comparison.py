"""One job, tuned and then timed beside a peer."""

from __future__ import annotations

import functools
from typing import Any

import attrs

from rudatune import get_device
from rudatune.cli.bench.sides import Side, first_to_accept, largest_error, numpy_side, untuned_side
from rudatune.cli.bench.timing import time_in_turns
from rudatune.cli.problems.jobs import Job, OperationJob, Work
from rudatune.cli.tuning import tune_work
from rudatune.settings import resolve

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


def compare(job: Job, peer: str | None, rounds: int) -> dict[str, Any]:
    """The job's row of the results. On the emulator the results are compared, and nothing timed."""
    is_emulated = isinstance(job, OperationJob) and _is_emulated(job)
    if isinstance(job, OperationJob) and peer in LIBRARIES:
        on_gpu = job.device != "cpu" and not is_emulated  # there, both use PyTorch's allocator
        job = attrs.evolve(job, out=None, library="torch" if on_gpu else None)
    work = job.work()
    outcome = tune_work(work)
    assert outcome and outcome.decision and outcome.address
    winner = outcome.decision.winner
    ours, theirs = _sides(job, work, peer, winner)
    row: dict[str, Any] = {"hardware": outcome.address.hardware, "winner": winner}
    if isinstance(job, OperationJob) and theirs:
        row["difference"] = largest_error(job, ours, theirs.values())
    else:
        ours.call()
    if is_emulated:
        return row
    calls = {_OURS: ours.call} | {name: side.call for name, side in theirs.items()}
    stopwatch = work.device._backend.stopwatch
    cold_cache = resolve().cold_cache
    times = time_in_turns(
        calls, functools.partial(stopwatch, None, work.inputs, cold_cache), rounds
    )
    row["seconds"] = seconds = max(times.pop(_OURS), 1e-12)
    row["gflops"] = 2e-9 * job.multiply_adds / seconds if job.multiply_adds else None
    if times:
        fastest = min(times, key=times.__getitem__)
        row |= {"peer": fastest, "peer_seconds": times[fastest], "ratio": times[fastest] / seconds}
    return row


def _sides(job: Job, work: Work, peer: str | None, winner: str) -> tuple[Side, dict[str, Side]]:
    spec = work.tunables._spec
    if peer in OWN_CANDIDATES:  # both are called bare, with no look-up and no allocation
        _, ours = first_to_accept(work, filter(None, [spec.find(winner), spec.reference]))
        name, side = (
            untuned_side(work) if peer == "untuned" else first_to_accept(work, [spec.reference])
        )
        return ours, {name: side}
    if peer == "torch":
        from rudatune.cli.bench.torch_peer import set_up, torch_sides

        assert isinstance(job, OperationJob)
        set_up(resolve().thread_count, tf32=job.tf32)
        place = "cpu" if _is_emulated(job) else str(work.device)
        return Side(work.call), torch_sides(job, work, place)
    return Side(work.call), {"matmul": numpy_side(work)} if peer else {}


def _is_emulated(job: OperationJob) -> bool:
    return "emulated" in get_device(job.device).name.lower()

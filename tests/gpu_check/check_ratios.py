"""Our own kernels beside cuDNN and cuBLAS, in float16. A ratio above 1 means that ours is faster.

This is `rudatune bench --against torch`, except that the tuning is done on Numba's arrays, where
the vendors' kernels are no candidates. A low ratio fails nothing. A rehearsal times nothing.
"""

import functools

import attrs
import pytest

from rudatune import configure
from rudatune.offline.bench.sides import Side, largest_error
from rudatune.offline.bench.timing import time_in_turns
from rudatune.offline.jobs import conv_job, gemm_job
from rudatune.offline.problems.entries import GemmProblem
from rudatune.offline.problems.networks import resnet50
from rudatune.offline.tuning import tune_prepared
from tests.gpu_check.cases import IS_REHEARSAL, OPERATIONS, SMALL_CONVS, gpu_library

pytestmark = pytest.mark.usefixtures("warm_kernels")

BATCH, ROUNDS = 32, 3
GEMMS = [(4096, 4096, 4096), (1024, 1024, 1024), (4096, 16, 4096), (512, 8192, 512)]


def jobs():
    gemms = [(64, 72, 64)] if IS_REHEARSAL else GEMMS
    for m, n, k in gemms:
        yield gemm_job(f"{m}x{n}x{k}", GemmProblem(m=m, n=n, k=k), "float16")
    for name, layer in ({"3x3": SMALL_CONVS["3x3"]} if IS_REHEARSAL else resnet50(BATCH)).items():
        yield from (conv_job(name, layer, conv_pass, "float16") for conv_pass in OPERATIONS[:3])


@pytest.mark.parametrize("job", list(jobs()), ids=lambda job: f"{job.operation}-{job.name}")
def test_our_winner_agrees_with_the_vendors_kernel_and_is_timed_beside_it(job, record_property):
    pytest.importorskip("torch") if IS_REHEARSAL else gpu_library("torch")
    from rudatune.offline.bench.torch_peer import set_up, torch_sides

    set_up(threads=1, tf32=False)
    job = attrs.evolve(job, device="cuda", library="numba")
    with configure(**{"max_trials": 2, "workers": 1} if IS_REHEARSAL else {}):
        decision = tune_prepared(job.prepare()).decision
    record_property("winner", decision.winner)
    record_property("trials", {x.name: x.seconds or x.reason or x.status for x in decision.trials})

    prepared = attrs.evolve(job, library="numba" if IS_REHEARSAL else "torch").prepare()
    ours = Side(functools.partial(prepared.call, algorithm=decision.winner))
    theirs = torch_sides(job, prepared, "cpu" if IS_REHEARSAL else "cuda")
    record_property("difference", largest_error(job, ours, theirs.values()))
    calls = {"ours": ours.call} | {name: side.call for name, side in theirs.items()}
    stopwatch = functools.partial(prepared.device._backend.stopwatch, None, prepared.inputs, None)
    if not IS_REHEARSAL:
        seconds = time_in_turns(calls, stopwatch, ROUNDS)
        record_property("operation", job.operation)
        record_property("seconds", seconds)
        record_property("ratio", min(seconds[name] for name in theirs) / seconds["ours"])
    assert not [trial for trial in decision.trials if trial.status in ("wrong", "failed")]

"""`algorithm=` on CUDA. That every candidate is right is tested in test_candidates.py."""

import pytest

from rudatune import Unsupported, configure, ops
from rudatune.ops.matrix_product import matmul_call
from rudatune.ops.sets import tunables_for
from tests.answers import assert_close, conv_operands, convolve, problem, random
from tests.cuda.ops.arrays import run_pass, to_device, to_host

SMALL = problem((4, 3), (16, 64), (2, 1), padding=(1, 0), batch=1)
A, B = random((4, 72), "float16"), random((72, 40), "float16")
ALGORITHMS = ["fallback", pytest.param("simple_sync_mma", marks=pytest.mark.slow)]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("conv_pass", ["forward", "dgrad", "wgrad"])
def test_a_pass_runs_a_family_with_no_tuner(conv_pass, algorithm):
    host = conv_operands(conv_pass, SMALL, "float16")
    assert algorithm in ops.algorithms(conv_pass, "cuda")
    with configure(mode="strict"):  # the tuner would raise
        got = run_pass(conv_pass, SMALL, *map(to_device, host), algorithm=algorithm)
    assert_close(to_host(got), convolve(conv_pass, SMALL, *host), "float16")


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "skinny[rows=4]"])
def test_matmul_runs_a_family_or_one_candidate_with_no_tuner(algorithm):
    with configure(mode="strict"):
        got = ops.matmul(to_device(A), to_device(B), algorithm=algorithm)
    assert_close(to_host(got), A.astype(float) @ B.astype(float), "float16")


def test_a_family_that_cannot_run_says_why():
    a, b = (to_device(each.astype("float32")) for each in (A, B))
    with pytest.raises(Unsupported, match="tf32=False"):
        ops.matmul(a, b, algorithm="simple_sync_mma")


def test_arrays_with_no_cublas_share_their_results_but_give_no_verdict_on_it():
    device, tunables, _ = matmul_call(to_device(A), to_device(B))
    with_cublas = tunables_for(device, "matmul")
    assert tunables.name == with_cublas.name
    assert with_cublas._spec.members.keys() - tunables._spec.members.keys() == {"cublas"}

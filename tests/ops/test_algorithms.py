"""`algorithm=` runs one candidate, with no tuner."""

import numpy as np
import pytest

from rudatune import Unsupported, configure, ops
from rudatune.testing import each_candidate
from tests.answers import convolve, operand_shapes, problem, random
from tests.ops.passes import PASSES, assert_close, run_pass

DENSE = problem((9, 8), (16, 32), 3, padding=1)
DEPTHWISE = problem((9, 12), (75, 75), 3, padding=1, groups=75)
A, B = random((3, 40), "float32", 1), random((40, 32), "float32", 2)


def operands(conv_pass, conv):
    return [random(shape, "float32") for shape in operand_shapes(conv_pass, conv)[:2]]


@pytest.mark.parametrize("conv_pass", PASSES)
def test_every_family_of_a_pass_runs_with_no_tuner(conv_pass):
    names, ran = ops.algorithms(conv_pass, "cpu"), set()
    with configure(mode="strict"):  # the tuner would raise
        for conv in (DENSE, DEPTHWISE, problem((9, 8), (2, 32), 3), problem((9, 8), (32, 2), 3)):
            a, b = operands(conv_pass, conv)
            for name in names:
                try:
                    got = run_pass(conv_pass, conv, a, b, algorithm=name)
                except Unsupported:
                    continue
                assert_close(got, convolve(conv_pass, conv, a, b), "float32", name)
                ran.add(name)
    assert names[0] == "fallback"
    assert ran == set(names) - {"torch"}


def test_every_family_of_matmul_runs_with_no_tuner():
    with configure(mode="strict"):
        for name in ops.algorithms("matmul", "cpu"):
            assert_close(ops.matmul(A, B, algorithm=name), A.astype(float) @ B, "float32", name)


def test_a_full_name_is_exactly_that_candidate():
    a, b = operands("forward", DENSE)
    results = dict(each_candidate(lambda: run_pass("forward", DENSE, a, b)))
    assert not np.array_equal(results["winograd[tile=4]"], results["winograd[tile=2]"])
    for name, want in results.items():
        assert np.array_equal(run_pass("forward", DENSE, a, b, algorithm=name), want), name


@pytest.mark.parametrize(
    ("algorithm", "reason"),
    [
        ("depthwise", "a group needs"),
        ("torch", "takes PyTorch's tensors"),
        ("simple_sync_mma", "no algorithm 'simple_sync_mma'; it has fallback, implicit_gemm"),
        ("winograd[tile=3]", "no algorithm"),
    ],
)
def test_an_algorithm_that_cannot_run_says_why_and_writes_nothing(algorithm, reason):
    out = np.zeros(DENSE.output_shape, np.float32)
    with pytest.raises(Unsupported, match=reason):
        run_pass("forward", DENSE, *operands("forward", DENSE), out=out, algorithm=algorithm)
    assert not out.any()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="one of 'forward', 'dgrad', 'wgrad', 'matmul', not 'c'"):
        ops.algorithms("c", "cpu")
    with pytest.raises(TypeError, match="algorithm must be a name, not int"):
        ops.matmul(A, B, algorithm=1)


def test_the_tuner_counts_and_clears_the_operations_results():
    before = ops.TUNER.stats.tunings
    with configure(budget=0):
        for _ in range(2):
            ops.matmul(A, B)
            ops.matmul(A, B)
            ops.TUNER.clear()
    assert ops.TUNER.stats.tunings == before + 2

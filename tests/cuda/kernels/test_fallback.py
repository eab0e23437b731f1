"""How the reference kernels divide their work. Their results are tested with the others'."""

import pytest

from rudatune.kernels.cuda import fallback
from tests.answers import SCENARIOS, problem
from tests.cuda.kernels.machine_code import gpu
from tests.cuda.kernels.running import PASSES, conv_task, plan_for
from tests.cuda.kernels.test_convolutions import check as check_conv
from tests.cuda.kernels.test_matmuls import check as check_matmul
from tests.cuda.kernels.test_matmuls import matrices


def layouts(conv_pass, conv):
    launches = plan_for("fallback", conv_task(conv_pass, conv, "float32"), gpu(90)).launches
    fields = len(fallback.ThreadLayout._fields)
    return [fallback.ThreadLayout(*map(int, launch.scalars[-fields:])) for launch in launches]


@pytest.mark.parametrize("conv_pass", PASSES)
def test_no_launch_and_no_thread_of_a_large_problem_has_too_much_to_do(conv_pass):
    conv = problem((112, 112), (64, 64), 3, padding=1, batch=256)
    launches = layouts(conv_pass, conv)
    terms = conv.multiply_adds // launches[-1].end
    assert [each.first for each in launches] == [0] + [each.end for each in launches[:-1]]
    for each in launches:
        assert (each.end - each.first) * terms <= fallback.MAX_LAUNCH_TERMS
        assert terms <= fallback.MAX_THREAD_TERMS * each.outer * each.inner


def test_adjacent_threads_read_adjacent_weights():
    conv = problem((8, 8), (256, 256), 3)
    assert layouts("forward", conv)[0].inner == 32  # along the summed input channels
    assert layouts("dgrad", conv)[0].inner == 1  # adjacent results are adjacent input channels


def test_results_are_right_when_cut_into_launches_and_shared_between_threads(monkeypatch):
    monkeypatch.setattr(fallback, "MAX_LAUNCH_TERMS", 2**14)
    monkeypatch.setattr(fallback, "MAX_THREAD_TERMS", 4)
    conv = SCENARIOS["two groups"]
    for conv_pass in PASSES:
        first, *others = layouts(conv_pass, conv)
        assert others
        assert first.outer > 1
        check_conv("fallback", conv_pass, "float32", {"two groups": conv})
    check_matmul("fallback", "float32", *matrices(9, 13, 300, "float32"))

import ctypes

import pytest

from rudatune.errors import Unsupported
from rudatune.kernels.cuda.tensor_maps import encoder
from tests.answers import SCENARIOS, problem
from tests.cuda.kernels.machine_code import gpu
from tests.cuda.kernels.running import PASSES, conv_task, plan_for, require_arch
from tests.cuda.ops.arrays import nans

NAME = "simple_tma_mma"


def test_the_host_holds_each_tensor_map_at_a_multiple_of_64_bytes():
    require_arch(NAME, "float16")
    memory = nans((2**18,), "float16")
    start = memory.__cuda_array_interface__["data"][0]
    (launch, *_) = plan_for(
        NAME, conv_task("forward", SCENARIOS["ragged tiles"], "float16")
    ).launches
    encoded = [encoder(each)(start + 16 * i) for each in launch.tensor_maps for i in range(8)]
    assert [ctypes.addressof(each) % 64 for each in encoded] == [0] * 16


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize(("axes", "limit"), [(2, 256), (3, 32)])
def test_tma_takes_kernels_up_to_the_length_that_cutlass_allows(conv_pass, axes, limit):
    def plan(length):
        ones = (1,) * (axes - 1)
        conv = problem(
            (*ones, 300), (8, 8), (*ones, length), padding=(*[0] * (axes - 1), limit // 2 - 1)
        )
        return plan_for(NAME, conv_task(conv_pass, conv, "float16"), gpu(90))

    assert plan(limit - 1).launches
    with pytest.raises(Unsupported, match="the dilated kernel is larger"):
        plan(limit)

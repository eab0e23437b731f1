"""Drivers up to CUDA 13.1 encode a small tensor's map wrongly, and our kernels must patch it."""

import pytest

MULTIPLY = """
    import numpy as np
    from cuda.bindings import driver
    from rudatune import emulator
    from rudatune.kernels.cuda import tensor_maps
    from tests.cuda.kernels.running import run_matmul

    def multiply(m):
        a, b = np.ones((m, 64), np.float16), np.ones((64, m), np.float16)
        try:
            return set(run_matmul("simple_tma_mma", "float16", a, b).ravel().tolist())
        except RuntimeError:
            return [(fault.kind, "bit 85" in fault.detail) for fault in emulator.recover()]

    print(driver.cuDriverGetVersion()[1], multiply(64))
    tensor_maps._LAST_DRIVER_WITH_SMALL_TENSOR_BUG = 0
    print(multiply(64))
"""


@pytest.mark.usefixtures("warm_kernels")
@pytest.mark.parametrize(
    ("driver", "patched", "unpatched"),
    [
        ("13.0", "13000 {64.0}", "[('out of bounds', True)]"),
        ("13.1", "13010 {64.0}", "[('out of bounds', True)]"),
        ("13.2", "13020 {64.0}", "{64.0}"),
    ],
)
@pytest.mark.slow
def test_tma_on_a_small_tensor_faults_without_the_patch(run_emulated, driver, patched, unpatched):
    assert run_emulated(MULTIPLY, driver=driver).stdout.splitlines() == [patched, unpatched]

import pytest


@pytest.fixture(autouse=True)
def compile_each_kernel_once(warm_kernels):
    pass

import pytest


@pytest.fixture(autouse=True)
def _share_compiled_kernels(warm_kernels):
    """Compiling is most of these tests' time."""

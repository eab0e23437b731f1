import pytest


@pytest.fixture(autouse=True)
def compile_each_kernel_once(warm_kernels, monkeypatch):
    monkeypatch.setenv("RUDATUNE_WORKERS", "1")  # with most cubins on disk, a worker would not pay

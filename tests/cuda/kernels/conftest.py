import gc

import pytest


@pytest.fixture(autouse=True)
def compile_cheaply(warm_kernels, monkeypatch):
    """Each kernel once, in this process, with no collection of all that earlier tests keep."""
    monkeypatch.setenv("RUDATUNE_WORKERS", "1")
    gc.freeze()
    yield
    gc.unfreeze()

import os

import pytest
from hypothesis import HealthCheck, settings

import rudatune

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def compiled_kernels(tmp_path_factory):
    """One folder of compiled kernels for the whole run, and for all of its processes."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "kernels"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """Each test, with its child processes, has default settings and an empty cache folder."""
    for name in [name for name in os.environ if name.startswith("RUDATUNE_")]:
        if not name.startswith(("RUDATUNE_EMULAT", "RUDATUNE_TEST")):
            monkeypatch.delenv(name)
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RUDATUNE_CACHE_DIR", str(folder))
    with rudatune.configure():  # also makes every tuner drop the routes of earlier tests
        yield folder


@pytest.fixture
def warm_kernels(cache_dir, compiled_kernels):
    """For tests that run the operations: no stored decisions, but no compiling twice."""
    (cache_dir / "kernels").symlink_to(compiled_kernels)

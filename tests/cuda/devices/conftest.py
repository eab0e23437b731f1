import warnings

import pytest

from rudatune import LocalTuner


@pytest.fixture(autouse=True)
def small_grids_are_expected():
    warnings.filterwarnings("ignore", "Grid size")


@pytest.fixture
def tuner():
    return LocalTuner("tests.cuda")

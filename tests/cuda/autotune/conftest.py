import warnings

import pytest

from rudatune import configure


@pytest.fixture(autouse=True)
def quick_tunings():
    warnings.filterwarnings("ignore", "Grid size")
    with configure(preset="fast", workers=1):
        yield

import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(working_folder):
    """The commands and the toy library write files where they run."""

import sys

import pytest

from rudatune.cli import main
from tests.cli.running import Ran


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # --sets adds to it


@pytest.fixture
def cli(capsys):
    """Runs the command in this process."""

    def run(*words):
        capsys.readouterr()
        try:
            status = main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        return Ran(status, *capsys.readouterr())

    return run

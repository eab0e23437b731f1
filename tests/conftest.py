import logging
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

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

# Triton reads this as it is imported, and PyTorch may import it at any time.
# Only `tests.gpu_check` on a real GPU, which is no rehearsal, runs Triton's compiled kernels.
if "RUDATUNE_TEST_EVENTS" not in os.environ or "RUDATUNE_TEST_REHEARSAL" in os.environ:
    os.environ["TRITON_INTERPRET"] = "1"

# A shell's background job ignores Ctrl-C, and so would the scripts that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).parents[1]

MISSING_PACKAGE = re.compile(r"could not import|is not installed|no .* is installed|needs .*extra")


def pytest_addoption(parser):
    parser.addoption(
        "--require-packages",
        action="store_true",
        help="fail a test that would be skipped for a missing package or program",
    )


def fail_if_a_package_is_missing(report, config):
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    is_required = config.getoption("--require-packages", False)
    if is_skip and is_required and MISSING_PACKAGE.search(reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", reason
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_if_a_package_is_missing((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_a_package_is_missing((yield), collector.config)


@pytest.fixture(scope="session")
def compiled_kernels(tmp_path_factory):
    """One folder of compiled kernels for the whole run, and for all of its processes."""
    if given := os.environ.get("RUDATUNE_TEST_KERNELS"):
        return Path(given)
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


@pytest.fixture
def warned(caplog):
    """`warned()` lists the warnings that the `rudatune` logger has had."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "rudatune" and record.levelno >= logging.WARNING
    ]


@pytest.fixture
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # --sets adds to it


@pytest.fixture
def cli(capsys, working_folder):
    """Runs the command in this process."""

    from rudatune.cli import main
    from tests.cli.running import Ran

    def run(*words):
        capsys.readouterr()
        try:
            status = main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        return Ran(status, *capsys.readouterr())

    return run


class Scripts:
    """Runs source text as a script, in a process of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def start(self, source, *arguments, env=None):
        path = self.folder / "script.py"
        text = textwrap.dedent(source)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
        search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        process = subprocess.Popen(
            [sys.executable, "-B", path, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": search_path} | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.started.append(process)
        return process

    def finish(self, process):
        """What it printed. It must end well."""
        out, errors = process.communicate(timeout=300)
        assert process.returncode == 0, out + errors
        return out.strip()

    def run(self, source, *arguments, env=None):
        return self.finish(self.start(source, *arguments, env=env))


@pytest.fixture
def scripts(tmp_path):
    runner = Scripts(tmp_path)
    yield runner
    for process in runner.started:
        with process:
            process.kill()

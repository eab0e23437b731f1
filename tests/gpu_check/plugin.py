"""A pytest plugin that writes each result down at once, and keeps one bad kernel to its own test.

A kernel that faults takes its process's CUDA context with it, and one that hangs never returns.
Either ends the worker process here, and pytest-xdist starts a new one for the remaining tests.
"""

import faulthandler
import json
import os
import sys
from pathlib import Path

import pytest

from rudatune import emulator

IS_REHEARSAL = "RUDATUNE_TEST_REHEARSAL" in os.environ
TEST_SECONDS = float(os.environ.get("RUDATUNE_TEST_SECONDS", 1800 if IS_REHEARSAL else 150))
_MESSAGE_TAIL = 3000


def _write(name, outcome, **details):
    if "PYTEST_XDIST_WORKER" not in os.environ:  # the main process hears from every worker
        with Path(os.environ["RUDATUNE_TEST_EVENTS"]).open("a", encoding="utf-8") as events:
            print(json.dumps({"name": name, "outcome": outcome, **details}), file=events)


def _write_report(report, **details):
    if report.skipped and isinstance(report.longrepr, tuple):
        details["message"] = report.longrepr[2].removeprefix("Skipped: ")
    elif not report.passed:
        details["message"] = report.longreprtext[-_MESSAGE_TAIL:]
    _write(report.nodeid, report.outcome, **details)


def pytest_xdist_node_collection_finished(ids):
    for name in ids:
        _write(name, "not run")


def pytest_collectreport(report):
    if not report.passed:
        _write_report(report)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        figures = {"figures": dict(report.user_properties)} if report.user_properties else {}
        _write_report(report, seconds=round(report.duration, 2), **figures)


def pytest_runtest_setup():
    if emulator.is_installed() and not IS_REHEARSAL:
        pytest.fail("the GPU has gone, and the tests fell back on the emulator", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    faulthandler.dump_traceback_later(TEST_SECONDS, exit=True, file=sys.__stderr__)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


def pytest_runtest_logfinish():
    driver = sys.modules.get("cuda.bindings.driver")
    if driver is not None and "PYTEST_XDIST_WORKER" in os.environ:
        from rudatune.devices.cuda_driver import primary_context

        try:
            with primary_context(0):
                is_lost = bool(driver.cuCtxSynchronize()[0])
        except RuntimeError:
            is_lost = True
        if is_lost:
            os._exit(1)

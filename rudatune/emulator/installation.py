"""Put the emulator in place, for this process and its children, and read what it saw."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rudatune.emulator.architectures import ARCHITECTURES
from rudatune.emulator.driver import library
from rudatune.emulator.driver.state import Driver
from rudatune.emulator.numba_hook import hook_numba
from rudatune.emulator.reports import Counters, Fault

MAX_DEVICES = 8
_VARIABLE = "_RUDATUNE_EMULATOR"  # read by startup/sitecustomize.py
_STARTUP = str(Path(__file__).resolve().parent / "startup")

_driver: Driver | None = None


def install(arch: str = "sm_90", devices: int = 1, check_races: bool = True) -> None:
    """Stand in for the CUDA driver from now on, here and in child Python processes.

    Call it before anything has used CUDA. It cannot be undone, and a second call must ask for
    the same devices.
    """
    variables = child_environment(arch, devices, check_races)
    _load(arch, devices, check_races)
    os.environ.update(variables)


def install_inherited(arch: str, devices: int, check_races: bool) -> None:
    """In a child, on its first import of CUDA. Its own call of `install` comes first."""
    if _driver is None:
        _load(arch, devices, check_races)


def child_environment(
    arch: str = "sm_90", devices: int = 1, check_races: bool = True
) -> dict[str, str]:
    """The variables that make a Python process emulated, to add to `os.environ`'s."""
    if arch not in ARCHITECTURES:
        raise ValueError(f"arch must be one of {', '.join(ARCHITECTURES)}, not {arch!r}")
    if not isinstance(devices, int) or not 1 <= devices <= MAX_DEVICES:
        raise ValueError(f"devices must be a number from 1 to {MAX_DEVICES}, not {devices!r}")
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return {
        _VARIABLE: f"{arch},{devices},{int(check_races)}",
        "PYTHONPATH": os.pathsep.join([_STARTUP, *(x for x in paths if x and x != _STARTUP)]),
    }


def is_installed() -> bool:
    """Whether CUDA is emulated in this process, by `install` or because its parent was."""
    if _driver is None and _VARIABLE in os.environ:
        arch, devices, check_races = os.environ[_VARIABLE].split(",")
        install_inherited(arch, int(devices), check_races == "1")
    return _driver is not None


def faults() -> list[Fault]:
    """Every kernel that faulted or was refused in this process, oldest first."""
    return list(_installed().faults)


def recover() -> list[Fault]:
    """Bring lost contexts back, as no hardware can, and return the faults that are forgotten."""
    driver = _installed()
    for context in driver.contexts:
        context.lost = None
    forgotten, driver.faults = driver.faults, []
    return forgotten


@contextmanager
def counting() -> Iterator[Counters]:
    """Count the launches and the driver calls of every thread, while the block runs."""
    driver, counters = _installed(), Counters()
    driver.counters = [*driver.counters, counters]
    try:
        yield counters
    finally:
        driver.counters = [x for x in driver.counters if x is not counters]


def _installed() -> Driver:
    if not is_installed() or _driver is None:
        raise RuntimeError("the emulator is not installed: call rudatune.emulator.install() first")
    return _driver


def _load(arch: str, devices: int, check_races: bool) -> None:
    global _driver
    if _driver is not None:
        present = _driver.arch.name, len(_driver.contexts)
        if present != (arch, devices):
            raise RuntimeError(
                f"this process already emulates {present[1]} x {present[0]}; "
                f"{devices} x {arch} needs a process of its own"
            )
        _driver.check_races = check_races
        return
    if sys.platform != "linux" or platform.machine() not in library.MACHINES:
        raise RuntimeError("the emulator runs only on Linux, on x86-64 or AArch64")
    if library.is_loaded():
        raise RuntimeError(
            "the real CUDA driver is already loaded: install the emulator before importing "
            "numba.cuda or cuda.core"
        )
    driver = Driver(ARCHITECTURES[arch], devices, check_races)
    library.load(driver)
    _driver = driver
    hook_numba()

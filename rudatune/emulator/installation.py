"""Install the emulator, for this process and its children, and read its reports."""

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
NEWEST_DRIVER = "13.5"
DRIVERS = {f"12.{minor}": 12000 + 10 * minor for minor in range(10)}
DRIVERS |= {f"13.{minor}": 13000 + 10 * minor for minor in range(6)}
_VARIABLE = "_RUDATUNE_EMULATOR"  # read by startup/sitecustomize.py
_STARTUP = str(Path(__file__).resolve().parent / "startup")

_driver: Driver | None = None


def install(
    arch: str = "sm_90", devices: int = 1, check_races: bool = True, *, driver: str = NEWEST_DRIVER
) -> None:
    """Stand in for the CUDA driver from now on, here and in child Python processes.

    Call it before anything has used CUDA. It cannot be undone, and a second call must ask for
    the same devices and driver.

    Args:
        arch: `"sm_75"`, `"sm_80"` or `"sm_90"`.
        devices: How many GPUs, from 1 to 8.
        check_races: Whether to look for races in shared memory, which takes longer.
        driver: The CUDA version of the driver, from `"12.0"` to `"13.5"`. NVIDIA's driver 580 is
            `"13.0"`.

    Raises:
        ValueError: An argument is not one of those values.
        RuntimeError: The real driver is loaded, other devices are already emulated, or this is
            not Linux on x86-64 or AArch64.
    """
    variables = child_environment(arch, devices, check_races, driver=driver)
    _load(variables[_VARIABLE])
    os.environ.update(variables)


def install_inherited(setting: str) -> None:
    """Install in a child process at its first import of CUDA, unless it has called `install`."""
    if _driver is None:
        _load(setting)


def child_environment(
    arch: str = "sm_90", devices: int = 1, check_races: bool = True, *, driver: str = NEWEST_DRIVER
) -> dict[str, str]:
    """The environment variables that make a child Python process emulated, and not this one.

    Args:
        arch: As for `install`.
        devices: As for `install`.
        check_races: As for `install`.
        driver: As for `install`.

    Returns:
        The variables, to add to those of `os.environ`.

    Raises:
        ValueError: An argument is not a value that `install` takes.

    Example:
        >>> environment = os.environ | child_environment("sm_80", devices=2)
        >>> "PYTHONPATH" in environment
        True
    """
    if arch not in ARCHITECTURES:
        raise ValueError(f"arch must be one of {', '.join(ARCHITECTURES)}, not {arch!r}")
    if not isinstance(devices, int) or not 1 <= devices <= MAX_DEVICES:
        raise ValueError(f"devices must be a number from 1 to {MAX_DEVICES}, not {devices!r}")
    if driver not in DRIVERS:
        raise ValueError(
            f"driver must be a CUDA version from '12.0' to {NEWEST_DRIVER!r}, not {driver!r}"
        )
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return {
        _VARIABLE: f"{arch},{devices},{int(check_races)},{driver}",
        "PYTHONPATH": os.pathsep.join([_STARTUP, *(x for x in paths if x and x != _STARTUP)]),
    }


def is_installed() -> bool:
    """Tell whether CUDA is emulated in this process.

    Returns:
        True after `install`, and in a child of an emulated process.
    """
    if _driver is None and _VARIABLE in os.environ:
        _load(os.environ[_VARIABLE])
    return _driver is not None


def faults() -> list[Fault]:
    """List the kernels that faulted or were refused in this process.

    Returns:
        The faults since the last `recover`, oldest first.

    Raises:
        RuntimeError: The emulator is not installed.
    """
    return list(_installed().faults)


def recover() -> list[Fault]:
    """Make lost contexts usable again, which a real GPU cannot, and clear the list of faults.

    Returns:
        The faults that were cleared, oldest first.

    Raises:
        RuntimeError: The emulator is not installed.
    """
    driver = _installed()
    for context in driver.contexts:
        context.lost = None
    cleared, driver.faults = driver.faults, []
    return cleared


@contextmanager
def counting() -> Iterator[Counters]:
    """Count the launches, instructions and driver calls of every thread, inside a `with`.

    Returns:
        A context manager that gives `Counters`. They grow until the `with` ends.

    Raises:
        RuntimeError: The emulator is not installed.
    """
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


def _load(setting: str) -> None:
    global _driver
    arch, devices, check_races, version = setting.split(",")
    if _driver is not None:
        present = len(_driver.contexts), _driver.arch.name, _driver.version
        if present != (int(devices), arch, DRIVERS[version]):
            raise RuntimeError(
                f"this process already emulates {present[0]} x {present[1]}; "
                f"{devices} x {arch} with driver {version} needs a process of its own"
            )
        _driver.check_races = check_races == "1"
        return
    if sys.platform != "linux" or platform.machine() not in library.MACHINES:
        raise RuntimeError("the emulator runs only on Linux, on x86-64 or AArch64")
    if library.is_loaded():
        raise RuntimeError(
            "the real CUDA driver is already loaded: install the emulator before importing "
            "numba.cuda or cuda.core"
        )
    driver = Driver(ARCHITECTURES[arch], int(devices), check_races == "1", DRIVERS[version])
    library.load(driver)
    _driver = driver
    hook_numba()

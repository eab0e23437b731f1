"""Run CUDA programs with no GPU: a stand-in for the driver, and an interpreter of PTX."""

from rudatune.emulator.installation import (
    child_environment,
    counting,
    faults,
    install,
    is_installed,
    recover,
)
from rudatune.emulator.reports import Counters, Fault

__all__ = [
    "Counters",
    "Fault",
    "child_environment",
    "counting",
    "faults",
    "install",
    "is_installed",
    "recover",
]

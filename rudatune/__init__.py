"""A typed autotuner: it finds the fastest right candidate for each key, and remembers it."""

import importlib
from typing import TYPE_CHECKING, Any

from rudatune.decision import Decision, Trial
from rudatune.decorator import Tuned, tuned
from rudatune.devices import Device, get_device
from rudatune.errors import DeviceLost, NotTuned, TuningError, Unsupported
from rudatune.keys import anchor, pointer_align, pow2_factor, stride_align
from rudatune.settings import configure
from rudatune.space import Space
from rudatune.tunable import Tunable
from rudatune.tunable_set import Outcome, TunableSet
from rudatune.tuner import LocalTuner, Stats
from rudatune.values.registry import register_type

if TYPE_CHECKING:
    from rudatune import cuda as cuda
else:

    def __getattr__(name: str) -> Any:
        """`rudatune.cuda` needs Numba, so it is imported only when it is named."""
        if name != "cuda":
            raise AttributeError(f"module 'rudatune' has no attribute {name!r}")
        return importlib.import_module("rudatune.cuda")


__version__ = "0.2.0"

__all__ = [
    "Decision",
    "Device",
    "DeviceLost",
    "LocalTuner",
    "NotTuned",
    "Outcome",
    "Space",
    "Stats",
    "Trial",
    "Tunable",
    "TunableSet",
    "Tuned",
    "TuningError",
    "Unsupported",
    "anchor",
    "configure",
    "get_device",
    "pointer_align",
    "pow2_factor",
    "register_type",
    "stride_align",
    "tuned",
]

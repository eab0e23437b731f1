"""An author's library on a scripted clock. Files in the working folder steer and watch it."""

import os
import signal
import time
from pathlib import Path

import numpy as np

from rudatune import LocalTuner, Tunable, TunableSet
from rudatune.testing import FakeDevice

DEVICE = FakeDevice("toy")
TUNER = LocalTuner("toylib", version="v1")

if "TOYLIB_FOLDER" in os.environ:  # on Ray, where a worker's parent is its node
    Path(os.environ["TOYLIB_FOLDER"], f"parent_{os.getppid()}").touch()


def trial_inputs(key, x):
    """Runs once per tuning."""
    folder = Path(os.environ.get("TOYLIB_FOLDER", "."))
    with (folder / "tunings.log").open("a") as log:
        log.write(f"{key} {os.getpid()}\n")
    if (folder / f"always_kill_at_{key}").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    for name, number in ("kill", signal.SIGKILL), ("interrupt", signal.SIGINT):
        if (order := folder / f"{name}_at_{key}").exists():
            order.unlink()
            os.kill(os.getpid(), number)
    deadline = time.monotonic() + 120
    while (folder / f"hold_{key}").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    return (x,)


def by_adding(x):
    DEVICE.spend(2e-3)
    return x + x


def by_scaling(x):
    # With BIAS set, processes that tuned for themselves would disagree.
    DEVICE.spend(1e-3 if (len(x) + int(os.environ.get("BIAS", 0))) % 2 else 4e-3)
    return 2 * x


def doubling_tunables(device):
    return (
        TunableSet(len, trial_inputs)
        .with_(Tunable("adding", by_adding))
        .with_(Tunable("scaling", by_scaling))
    )


def tunables():
    return TUNER.init_for_device(DEVICE, doubling_tunables)


def double(x):
    return TUNER.execute(DEVICE, tunables(), (x,))


def winner(length):
    decision = TUNER.lookup(DEVICE, tunables(), (np.ones(length),))
    return decision and decision.winner

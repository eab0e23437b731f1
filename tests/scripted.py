"""Candidates with literal timings, on a FakeDevice."""

import time
from pathlib import Path

import numpy as np

from rudatune import LocalTuner, Tunable, TunableSet, Unsupported
from rudatune.testing import FakeDevice

MS = 1e-3


def one_key(*inputs):
    return 0


def double(x):
    return x * 2


def refuse(*inputs):
    raise Unsupported("not these inputs")


def fail(*inputs):
    raise RuntimeError("it broke")


class Unwatched(FakeDevice):
    """A test's own notes. A reference may write to them, since trials do not watch a device."""

    def __init__(self, **notes):
        super().__init__()
        vars(self).update(notes)


class Lab:
    """A device, a tuner, and `calls`: the name of every candidate that ran, in order.

    A second `Lab` on the same cache folder knows only what the store tells it, like a restart.
    """

    def __init__(self, name="lab", version="", *, device=None, **settings):
        self.device = device or FakeDevice()
        self.tuner = LocalTuner(name, version, **settings)
        self.calls = []
        self.unwatched = Unwatched(lab=self)

    def candidate(self, name, ms, fn=double, **options):
        """It takes `ms` milliseconds, or `ms()`, and then does what `fn` does."""
        notes, cost = self.unwatched, Unwatched(ms=ms) if callable(ms) else ms

        def run(*inputs):
            notes.lab.calls.append(name)
            notes.lab.device.spend((cost.ms() if isinstance(cost, Unwatched) else cost) * MS)
            return fn(*inputs)

        return Tunable(name, run, **options)

    def set_of(self, base=None, /, **candidates):
        """Each candidate is given as `ms` or `(ms, fn)`."""
        tunables = base or TunableSet(one_key)
        for name, how in candidates.items():
            how = how if isinstance(how, tuple) else (how,)
            tunables = tunables.with_(self.candidate(name, *how))
        return tunables

    def execute(self, tunables, *inputs):
        return self.tuner.execute(self.device, tunables, inputs or (ramp(),))

    def tune(self, tunables, *inputs, **settings):
        return self.tuner.tune(self.device, tunables, inputs or (ramp(),), **settings)

    def lookup(self, tunables, *inputs):
        return self.tuner.lookup(self.device, tunables, inputs or (ramp(),))

    def runs(self, tunables, *inputs):
        """Who ran during one `execute`."""
        start = len(self.calls)
        self.execute(tunables, *inputs)
        return self.calls[start:]


def ramp(size=8, dtype=np.float32):
    return np.arange(1, size + 1, dtype=dtype)


def statuses(decision):
    return {trial.name: trial.status for trial in decision.trials}


def trial_of(decision, name):
    return next(trial for trial in decision.trials if trial.name == name)


def stored_files(cache_dir):
    return sorted(Path(cache_dir).rglob("*.json"))


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False

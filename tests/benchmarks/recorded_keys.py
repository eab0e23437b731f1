"""Recorded GPU timings of many candidates on many keys, replayed on a FakeDevice."""

import functools
import gzip
import json
from pathlib import Path

import numpy as np

from rudatune import LocalTuner, Tunable, TunableSet, Unsupported
from rudatune.testing import FakeDevice


class RecordedKeys:
    """`seconds[key, candidate]` is NaN where the candidate refuses. A call's input is a key's row.

    The default is the first candidate that does not refuse, as in an untuned call.
    """

    def __init__(self, name, keys, names, seconds):
        self.name, self.keys, self.names, self.seconds = name, keys, names, seconds
        self.best = np.nanmin(seconds, axis=1)
        self.default = seconds[np.arange(len(keys)), np.isfinite(seconds).argmax(axis=1)]

    @classmethod
    def load(cls, path):
        document = json.loads(gzip.decompress(Path(path).read_bytes()))
        names = [candidate["name"] for candidate in document["candidates"]]
        keys = [tuple(key) for key in document["keys"]]
        name = Path(path).name.removesuffix(".json.gz")
        return cls(name, keys, names, np.array(document["seconds"], float))

    def with_the_default_best(self):
        """The same times, with the best of each key moved to the first candidate."""
        seconds, rows = self.seconds.copy(), np.arange(len(self.keys))
        seconds[rows, np.nanargmin(self.seconds, axis=1)] = self.seconds[:, 0]
        seconds[:, 0] = self.best
        return RecordedKeys(f"{self.name}, default best", self.keys, self.names, seconds)


def load_keys(folder):
    found = [RecordedKeys.load(path) for path in sorted(Path(folder).glob("*.json.gz"))]
    if not found:
        raise SystemExit(f"{folder} holds no *.json.gz")
    return found


class Replay:
    """A tuner with an empty store, and a set whose candidates spend the recorded times."""

    def __init__(self, recorded, **settings):
        self.recorded, self.device = recorded, FakeDevice()
        self.device.slowdowns = [1] * len(recorded.names)
        self.tuner = LocalTuner("replay", store="memory", **settings)
        self.tunables = TunableSet(recorded.keys.__getitem__)
        for column, name in enumerate(recorded.names):
            seconds = tuple(recorded.seconds[:, column].tolist())  # a list would be watched
            run = functools.partial(_spend, self.device, column, seconds)
            self.tunables = self.tunables.with_(Tunable(name, run))

    def call(self, row):
        """The device's time for one call, with any tuning that it does."""
        before = self.device.now
        self.tuner.execute(self.device, self.tunables, (int(row),))
        return self.device.now - before

    def tune(self, row):
        return self.tuner.tune(self.device, self.tunables, (int(row),))


def _spend(device, column, seconds, row):
    if seconds[row] != seconds[row]:
        raise Unsupported("it has no recorded time")
    device.spend(seconds[row] * device.slowdowns[column])


def geometric_mean(values, axis=None):
    return np.exp(np.log(values).mean(axis=axis))

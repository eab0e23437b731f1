"""Recorded GPU timings of whole spaces, replayed on a FakeDevice."""

import gzip
import json
import math
from pathlib import Path

import numpy as np

DRIFT_PERIOD_SECONDS = 2.0


class RecordedSpace:
    """`runs[i]` holds configuration i's recorded seconds, or None if it failed."""

    def __init__(self, path):
        document = json.loads(gzip.decompress(Path(path).read_bytes()))
        self.name = Path(path).name.removesuffix(".json.gz")
        entries = document["configs"]
        self.configs = [dict(zip(document["params"], e["values"], strict=True)) for e in entries]
        self.runs = [np.array(e["times_ms"]) / 1e3 if "times_ms" in e else None for e in entries]
        self.truth = np.array([math.inf if r is None else np.median(r) for r in self.runs])


def load_spaces(folder):
    spaces = [RecordedSpace(path) for path in sorted(Path(folder).glob("*.json.gz"))]
    if not spaces:
        raise SystemExit(f"{folder} holds no *.json.gz")
    return spaces


class Replay:
    """A run is one of the recorded ones. Noise adds 5% scatter, 5% of 3x spikes and a 10% drift."""

    def __init__(self, device, rng, noisy):
        self.device, self.rng, self.noisy = device, rng, noisy
        self.phase = rng.uniform(0, 2 * math.pi)

    def run(self, recorded):
        if recorded is None:
            raise RuntimeError("this configuration failed when it was recorded")
        seconds = recorded[self.rng.integers(len(recorded))]
        if self.noisy:
            seconds *= math.exp(0.05 * self.rng.standard_normal())
            seconds *= 3 if self.rng.random() < 0.05 else 1
            angle = 2 * math.pi * (self.device.now + seconds / 2) / DRIFT_PERIOD_SECONDS
            seconds *= 1 + 0.1 * math.sin(angle + self.phase)
        self.device.spend(seconds)

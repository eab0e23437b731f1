"""Sends signals at random moments into tunings and threaded kernels, and checks what they leave.

    python tests/benchmarks/signal_storm.py [--signals 2000] [--seed N]

The handler raises KeyboardInterrupt, TimeoutError or SystemExit in turn. Half of the signals go
into convolutions on four threads, and half into tunings, of a convolution or of two small
functions. After each, the output must stay untouched, no lock may be held, and the same call must
give the right answer. It measures no time, and exits with 1 if any check fails. POSIX only.
No other process should be tuning in the same cache folder.
"""

import argparse
import collections
import fcntl
import itertools
import logging
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np

import rudatune
from rudatune import LocalTuner, Tunable, TunableSet, ops
from rudatune.locking import device_lock, tuning_lock
from rudatune.settings import resolve

ERRORS = (KeyboardInterrupt, TimeoutError, SystemExit)


class Alarm:
    def __init__(self):
        self.fired, self._is_armed, self.last_error = 0, False, None
        signal.signal(signal.SIGALRM, self._handle)

    def _handle(self, *_):
        if self._is_armed:
            self.fired += 1
            raise ERRORS[self.fired % len(ERRORS)]

    def interrupts(self, call, delay):
        """Whether the call ended in an error. The error is kept, as a notebook keeps it."""
        try:
            try:
                self._is_armed = True
                signal.setitimer(signal.ITIMER_REAL, max(delay, 1e-6))
                call()
            finally:
                self._is_armed = False
        except ERRORS as error:
            self.last_error = error
            return True
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return False


def is_any_lock_held(folder):
    if tuning_lock._held or any(device_lock._holders.values()):
        return True
    for path in Path(folder, "locks").glob("*.lock"):
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


def workloads():
    """Each is a call that writes `out`, its right answer, and what makes it tune again."""
    generator = np.random.default_rng(0)
    x, w = (generator.integers(-2, 3, s).astype("f") for s in [(2, 32, 32, 64), (64, 1, 1, 64)])
    want, out = x @ w[:, 0, 0].T, np.empty((2, 32, 32, 64), "f")

    def convolve(x, out):
        ops.conv_forward(x, w, out=out, algorithm="implicit_gemm")

    kernels = TunableSet(lambda x, out: 0, name="kernels")
    kernels = kernels.with_(Tunable("first", convolve)).with_(Tunable("second", convolve))
    small = TunableSet(lambda x, out: 0, name="small")
    small = small.with_(Tunable("add", lambda x, out: np.add(x, x, out=out)))
    small = small.with_(Tunable("scale", lambda x, out: np.multiply(x, 2, out=out)))
    tuner, few, few_out = LocalTuner("storm", preset="fast"), x[0, 0], np.empty_like(x[0, 0])
    kernel = lambda: convolve(x, out), out, want, lambda: None
    return [
        kernel,
        (lambda: tuner.execute("cpu", kernels, (x, out)), out, want, tuner.clear),
        kernel,
        (lambda: tuner.execute("cpu", small, (few, few_out)), few_out, 2 * few, tuner.clear),
    ]


def storm(count, generator, folder):
    alarm, failures, loads, lengths = Alarm(), collections.Counter(), workloads(), {}
    for call, _, _, reset in loads * 2:  # the second run has nothing to compile
        reset()
        started = time.perf_counter()
        call()
        lengths[call] = time.perf_counter() - started
    for call, out, want, reset in itertools.cycle(loads):
        if alarm.fired >= count:
            break
        if (before := alarm.fired) % 100 == 0:
            print(f"{before} signals sent", file=sys.stderr)
        while alarm.fired == before:  # until a signal has landed inside the call
            reset()
            out[...] = np.nan
            if not alarm.interrupts(call, generator.uniform(0, 1.05) * lengths[call]):
                failures["wrong results"] += not np.array_equal(out, want)
        out[...] = np.nan
        time.sleep(0.003)
        failures["writes after return"] += not np.isnan(out).all()
        failures["locks left"] += is_any_lock_held(folder)
        call()
        failures["wrong results"] += not np.array_equal(out, want)
    return alarm.fired, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("rudatune").setLevel(logging.ERROR)
    with rudatune.configure(threads=4, store=None):
        fired, failures = storm(args.signals, random.Random(args.seed), resolve().cache_folder)
    print(f"{fired} signals, no crash:", ", ".join(f"{n} {what}" for what, n in failures.items()))
    return int(any(failures.values()))


if __name__ == "__main__":
    sys.exit(main())

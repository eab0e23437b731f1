"""What a hit adds to a call, as a share of what Triton's autotuner adds.

python -m tests.benchmarks.hit_cost                  by the clock
python -m tests.benchmarks.hit_cost --instructions   as valgrind counts them, on a busy machine too
"""

import argparse
import math
import os
import re
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
from triton import Config
from triton.runtime.autotuner import Autotuner

from rudatune import LocalTuner, Tunable, TunableSet, get_device, tuned

BURSTS, CALLS_PER_BURST = 200, 1000

STATEMENTS = {
    "direct": "kernel(a, b, c, m, n, k)",
    "Triton": "triton.run(x, y, z, m, n, k)",
    "execute": "tuner.execute(device, tunables, (a, b, c, m, n, k))",
    "execute, verify=False": "trusting.execute(device, tunables, (a, b, c, m, n, k))",
    "the same, once settled": "trusting.execute(device, settled, (a, b, c, m, n, k))",
    "execute, reference wins": "tuner.execute(device, reference_wins, (a, b, c, m, n, k))",
    "only the arrays' layouts": "; ".join(f"{x}.shape; {x}.strides; {x}.dtype" for x in "abc")
    + "; kernel(a, b, c, m, n, k)",
    "tuned, tuple key": "with_key(a, b, c, m, n, k)",
    "tuned, default key": "with_default_key(a, b, c, m, n, k)",
}


class Tensor:
    """Triton puts `str(dtype)` in its key. Here that costs it nothing."""

    dtype = "float32"


def kernel(a, b, c, m, n, k, block=0, num_warps=0, num_ctas=0, num_stages=0):
    pass


def plain(a, b, c, m, n, k):
    pass


def reference(a, b, c, m, n, k):
    """Slower, but a close rival: so each call reads its signature, and counts to the next race."""
    for _ in range(60):
        pass


def no_rival(a, b, c, m, n, k):
    """Too slow to be raced again, which leaves the route of any decision that has settled."""
    for _ in range(6000):
        pass


def key(a, b, c, m, n, k):
    return m, n, k


class TritonKernel:
    fn = run = staticmethod(kernel)


def triton_autotuner():
    return Autotuner(
        TritonKernel(),
        list("abcmnk"),
        [Config({"block": 32}), Config({"block": 64})],
        key=list("mnk"),
        reset_to_zero=None,
        restore_value=None,
        do_bench=lambda call, quantiles: [1.0] * len(quantiles),  # so that it needs no GPU
    )


def decorated(**options):
    function = tuned(reference, store="memory", **options)
    function.candidate(plain)
    return function


def warm_timers():
    names = {
        **{name: np.random.default_rng(0).random((300, 400), np.float32) for name in "abc"},
        **{name: Tensor() for name in "xyz"},
        **{"m": 1000, "n": 2000, "k": 3000},
        "kernel": plain,
        "triton": triton_autotuner(),
        "tuner": LocalTuner("hit", store="memory"),
        "trusting": LocalTuner("hit", store="memory", verify=False),
        "device": get_device("cpu"),
        "tunables": TunableSet(key).with_(Tunable("a", reference)).with_(Tunable("b", plain)),
        "reference_wins": TunableSet(key, name="other")
        .with_(Tunable("a", plain))
        .with_(Tunable("b", reference)),
        "settled": TunableSet(key, name="settled")
        .with_(Tunable("a", no_rival))
        .with_(Tunable("b", plain)),
        "with_key": decorated(key=key),
        "with_default_key": decorated(),
    }
    timers = {label: timeit.Timer(text, globals=names) for label, text in STATEMENTS.items()}
    for timer in timers.values():
        timer.timeit(100)
    inputs = tuple(names[name] for name in "abcmnk")
    assert names["tuner"].lookup("cpu", names["tunables"], inputs).winner == "b"
    assert names["with_default_key"].lookup(*inputs).winner == "plain"
    return timers


def nanoseconds():
    timers = warm_timers()
    best = dict.fromkeys(timers, math.inf)
    for _ in range(BURSTS):  # interleaved, and the least of each
        for label, timer in timers.items():
            best[label] = min(best[label], 1e9 * timer.timeit(CALLS_PER_BURST) / CALLS_PER_BURST)
    return best


def instructions():
    """Callgrind writes a count each time the child enters `getppid`, which nothing else calls."""
    with tempfile.TemporaryDirectory() as folder:
        valgrind = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no"]
        valgrind += ["--dump-before=getppid", f"--callgrind-out-file={folder}/count"]
        subprocess.run([*valgrind, sys.executable, "-m", __spec__.name, "--counted"], check=True)
        files = sorted(Path(folder).glob("count.*"), key=lambda path: int(path.suffix[1:]))
        counts = [int(re.search(r"^totals: (\d+)", f.read_text(), re.M)[1]) for f in files]
    return dict(zip(STATEMENTS, (count / CALLS_PER_BURST for count in counts[1:]), strict=True))


def run_counted():
    timers = warm_timers()
    subprocess.run(["callgrind_control", "--instr=on", str(os.getpid())], capture_output=True)
    os.getppid()
    for timer in timers.values():
        timer.timeit(CALLS_PER_BURST)
        os.getppid()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instructions", action="store_true")
    parser.add_argument("--counted", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.counted:
        return run_counted()
    costs, unit = (instructions(), "instructions") if args.instructions else (nanoseconds(), "ns")
    direct = costs.pop("direct")
    for label, cost in costs.items():
        share = (cost - direct) / (costs["Triton"] - direct)
        print(f"{label:24} adds {cost - direct:6.0f} {unit}: {share:.3f}")
    return None


if __name__ == "__main__":
    main()

"""A converted MobileNet that was tuned beside busy processes, against one tuned on a quiet machine.

python -m tests.benchmarks.bad_moment

Each figure is the model's time over eager PyTorch's, in turns, in a process that tunes nothing.
"""

import argparse
import copy
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rudatune.cores import usable_cores


def child(seconds, is_measured):
    import torch

    import rudatune.torch
    from tests.benchmarks.whole_models import prepared, seconds_of

    eager, images = prepared("mobilenet_v2", 1, 0)
    ours = rudatune.torch.convert(copy.deepcopy(eager.eval()))
    with torch.inference_mode():
        ours(images)
        end, ratios = time.monotonic() + seconds, []
        while time.monotonic() < end:
            own = statistics.median(seconds_of(lambda: ours(images)) for _ in range(5))
            if is_measured:
                time.sleep(0.15)  # for threads that the model left spinning
                ratios.append(
                    own / statistics.median(seconds_of(lambda: eager(images)) for _ in range(5))
                )
    print(statistics.median(ratios or [0]))


def run(cache, seconds, *, is_measured=False):
    settings = {
        "RUDATUNE_CACHE_DIR": str(cache),
        "RUDATUNE_MODE": "strict" if is_measured else "tune",
    }
    command = [sys.executable, "-m", __spec__.name, "--child", str(seconds)]
    return float(
        subprocess.check_output(command + ["--measure"] * is_measured, env=os.environ | settings)
    )


def tune_beside_busy_processes(cache):
    busy = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(usable_cores())
    ]
    try:
        run(cache, 0)
    finally:
        for process in busy:
            process.kill()
            process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", type=float, help=argparse.SUPPRESS)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child is not None:
        return child(args.child, args.measure)
    with tempfile.TemporaryDirectory() as folder:
        quiet, busy, short = (Path(folder, name) for name in ("quiet", "busy", "short"))
        run(quiet, 0)
        shutil.copytree(quiet / "kernels", busy / "kernels")
        tune_beside_busy_processes(busy)
        shutil.copytree(busy, short)
        best = run(quiet, 5, is_measured=True)
        print(f"tuned on a quiet machine: {best:.2f} of eager PyTorch's time", flush=True)
        for title, cache, seconds in [
            ("tuned beside busy processes", busy, []),
            ("after one process of a minute", busy, [60]),
            ("after twelve processes of five seconds", short, [5] * 12),
        ]:
            for each in seconds:
                run(cache, each)
            print(f"{title}: {run(cache, 5, is_measured=True) / best:.2f} times that", flush=True)
    return None


if __name__ == "__main__":
    main()

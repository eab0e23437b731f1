"""Converted models against eager channels-last PyTorch, with ONNX Runtime beside them.

python -m tests.benchmarks.whole_models [NETWORK ...] [--only inference training first-call]

Inference is at batch 1, and a training step at batch 8. ONNX Runtime, which folds the batch norms
and fuses the activations, is timed if `onnxruntime` and `onnx` are installed. The first call is in
the mode `adaptive`, in a new process with empty caches.
"""

import argparse
import collections
import copy
import importlib.util
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import torch

import rudatune.torch
from tests.benchmarks.networks import NETWORKS

PARTS = ["inference", "training", "first-call"]


def prepared(name, batch, side):
    torch.manual_seed(0)
    make, default_side = NETWORKS[name]
    images = torch.randn(batch, 3, side or default_side, side or default_side)
    return (each.to(memory_format=torch.channels_last) for each in (make(), images))


def seconds_of(run):
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def compare(title, sides, rounds, calls):
    """The sides take turns. Before each, the last one's threads get time to stop spinning."""
    times = collections.defaultdict(list)
    for _ in range(rounds):
        for name, run in sides.items():
            time.sleep(0.05)
            run()
            times[name].append(statistics.median(seconds_of(run) for _ in range(calls)))
    print(f"{title}: rudatune {statistics.median(times['rudatune']) * 1e3:.1f} ms", end="")
    for name in list(sides)[1:]:
        ratios = (peer / own for peer, own in zip(times[name], times["rudatune"], strict=True))
        print(f", {statistics.median(ratios):.2f} times {name}", end="")
    print(flush=True)


def onnx_side(model, images):
    import onnxruntime

    file, options = io.BytesIO(), onnxruntime.SessionOptions()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (images,), file, input_names=["x"], dynamo=False)
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    feed = {"x": images.contiguous().numpy()}
    return lambda: session.run(None, feed)


def inference(name, arguments):
    eager, images = prepared(name, 1, arguments.side)
    ours = rudatune.torch.convert(copy.deepcopy(eager.eval()))
    sides = {"rudatune": lambda: ours(images), "PyTorch": lambda: eager(images)}
    if all(map(importlib.util.find_spec, ["onnx", "onnxruntime"])):
        sides["ONNX Runtime"] = onnx_side(eager, images)
    with torch.inference_mode():
        got, want = ours(images), eager(images)
        assert (got - want).abs().max() <= 1e-3 * want.abs().max()
        compare(f"{name}, inference", sides, arguments.rounds, calls=5)


def training(name, arguments):
    eager, images = prepared(name, 8, arguments.side)

    def stepper(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

        def step():
            optimizer.zero_grad()
            loss = model(images).square().mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    ours = rudatune.torch.convert(copy.deepcopy(eager))
    sides = {"rudatune": stepper(ours), "PyTorch": stepper(eager)}
    got, want = (step() for step in sides.values())
    assert abs(got - want) <= 1e-3 * want
    compare(f"{name}, training step", sides, arguments.rounds, calls=1)


def first_call(name, arguments):
    def in_a_new_process(side):
        with tempfile.TemporaryDirectory() as folder:
            options = ["--first-call-of", side, "--side", str(arguments.side)]
            env = os.environ | {"RUDATUNE_CACHE_DIR": folder, "RUDATUNE_MODE": "adaptive"}
            command = [sys.executable, "-m", __spec__.name, name, *options]
            return float(subprocess.check_output(command, env=env))

    rounds = range(min(arguments.rounds, 3))
    pairs = [[in_a_new_process(side) for side in ("rudatune", "PyTorch")] for _ in rounds]
    ours, eager = map(statistics.median, zip(*pairs, strict=True))
    print(f"{name}, first call: rudatune {ours * 1e3:.0f} ms, {ours / eager:.2f} of PyTorch's time")


def time_first_call(name, arguments):
    model, images = prepared(name, 1, arguments.side)
    if arguments.first_call_of == "rudatune":
        rudatune.torch.convert(model)
    model.eval()
    with torch.inference_mode():
        print(seconds_of(lambda: model(images)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", default=list(NETWORKS), help=", ".join(NETWORKS))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--side", type=int, default=0, help="of the images, in pixels")
    parser.add_argument("--first-call-of", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    parts = dict(zip(PARTS, [inference, training, first_call], strict=True))
    for name in arguments.networks:
        for run in [time_first_call] if arguments.first_call_of else map(parts.get, arguments.only):
            run(name, arguments)


if __name__ == "__main__":
    main()

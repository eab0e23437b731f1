"""Converted and frozen models, against eager PyTorch and ONNX Runtime.

python -m tests.benchmarks.whole_models [NETWORK ...] [--only inference training frozen first-call]
    [--formats default channels-last] [--dtypes float32 bfloat16] [--batches 1 8]

inference, training: a converted model against eager PyTorch, in each format and dtype. Inference
is at batch 1, and a training step at batch 8.

frozen: from the default format and in float32, at batch 1, and ResNet-50 at 8 too. ONNX Runtime is
timed if `onnxruntime` and `onnx` are installed. The size of the packed weights is printed too.

first-call: a converted channels-last model in the mode `adaptive`, in a new process with empty
caches.
"""

import argparse
import collections
import copy
import functools
import gc
import importlib.util
import io
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import torch

import rudatune.torch
from rudatune.torch.freezing.constants import CONSTANTS
from tests.benchmarks.networks import NETWORKS

PARTS = ["inference", "training", "frozen", "first-call"]
FORMATS = {"default": torch.contiguous_format, "channels-last": torch.channels_last}
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}


def prepared(name, batch, side, memory_format="channels-last", dtype="float32"):
    torch.manual_seed(0)
    make, default_side = NETWORKS[name]
    images = torch.randn(batch, 3, side or default_side, side or default_side)
    target = {"dtype": getattr(torch, dtype), "memory_format": FORMATS[memory_format]}
    return (each.to(**target) for each in (make(), images))


def seconds_of(run):
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def compare(title, sides, rounds, calls):
    """The sides take turns. Before each, the last one's threads get time to stop spinning."""
    times = collections.defaultdict(list)
    for _ in range(rounds):
        for name, run in sides.items():
            time.sleep(0.1)  # ONNX Runtime's spin for about 60 ms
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


def assert_agree(ours, eager, images, dtype="float32"):
    got, want = ours(images), eager(images)
    assert (got - want).abs().max() <= TOLERANCES[dtype] * want.abs().max()


def for_each_row(part):
    def run(name, arguments):
        for row in itertools.product(arguments.formats, arguments.dtypes):
            part(name, arguments, *row)

    return run


@for_each_row
def inference(name, arguments, memory_format, dtype):
    eager, images = prepared(name, 1, arguments.side, memory_format, dtype)
    ours = rudatune.torch.convert(copy.deepcopy(eager.eval()))
    sides = {"rudatune": lambda: ours(images), "PyTorch": lambda: eager(images)}
    with torch.inference_mode():
        assert_agree(ours, eager, images, dtype)
        compare(f"{name}, inference, {memory_format}, {dtype}", sides, arguments.rounds, calls=5)


def frozen(name, arguments):
    gc.collect()  # so that no earlier model's tensor gives its id to one of this model
    earlier = set(CONSTANTS)
    eager, _ = prepared(name, 1, arguments.side, "default")
    ours = rudatune.torch.freeze(eager.eval())
    own = [derived for each, derived in CONSTANTS.items() if each not in earlier]
    for batch in arguments.batches or ([1, 8] if name == "resnet50" else [1]):
        _, images = prepared(name, batch, arguments.side, "default")
        sides = {
            "rudatune": functools.partial(ours, images),
            "PyTorch": functools.partial(eager, images),
        }
        if all(map(importlib.util.find_spec, ["onnx", "onnxruntime"])):
            sides["ONNX Runtime"] = onnx_side(eager, images)
        with torch.inference_mode():
            assert_agree(ours, eager, images)
            compare(f"{name}, frozen, batch {batch}", sides, arguments.rounds, calls=5)
    packed = sum(size_of(weights) for derived in own for weights, *_ in derived.folded.values())
    share = packed / sum(each.nbytes for each in eager.parameters())
    print(f"{name}, frozen: packed weights take {share:.2f} times the model's, and its copy 1 more")


def size_of(weights):
    if isinstance(weights, torch.Tensor):
        return weights.nbytes
    return sum(array.nbytes for array, _ in weights._forms.values())


@for_each_row
def training(name, arguments, memory_format, dtype):
    eager, images = prepared(name, 8, arguments.side, memory_format, dtype)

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
    assert abs(got - want) <= TOLERANCES[dtype] * want
    compare(f"{name}, training step, {memory_format}, {dtype}", sides, arguments.rounds, calls=1)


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
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--dtypes", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--batches", nargs="+", type=int, help="of the frozen models")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--side", type=int, default=0, help="of the images, in pixels")
    parser.add_argument("--first-call-of", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    parts = dict(zip(PARTS, [inference, training, frozen, first_call], strict=True))
    for name in arguments.networks:
        for run in [time_first_call] if arguments.first_call_of else map(parts.get, arguments.only):
            run(name, arguments)


if __name__ == "__main__":
    main()

"""Tune a convolution's backward-data pass over the CUDA kernels, as a library author would.

    python examples/dgrad.py [--dtype float32] [--stride 2]    # on a GPU
    rudatune emulate examples/dgrad.py                         # with none

`rudatune.ops.conv_dgrad` is the same with more tile shapes, and a heuristic to pick among them.
"""

import argparse
import itertools
from typing import NamedTuple

import numpy as np
from numba import cuda

from rudatune import LocalTuner, Tunable, TunableSet, anchor, get_device, pow2_factor, stride_align
from rudatune.ops import ConvOptions
from rudatune.ops.convolution import conv_call
from rudatune.ops.cuda.convolution import conv_candidate

TUNER = LocalTuner("examples.dgrad", version="strict_f32_v1")

# Each with a 64x64 tile: the bytes of the sum in one step, and the stages of its pipeline.
KERNELS = {
    "simple_sync_fma": (64, 2),
    "simple_sync_cmma": (64, 2),
    "simple_sync_mma": (64, 2),
    "simple_async_fma": (64, 3),
    "simple_async_cmma": (64, 4),
    "simple_async_mma": (128, 4),
    "simple_tma_mma": (128, 4),
}


class DgradKey(NamedTuple):
    """What may change the winner. Sizes are anchored, so that similar layers share a tuning."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int
    dtype: str
    batch: int
    in_channels: int
    out_channels: int
    shape: tuple[int, ...]
    stride_aligns: tuple[int, ...]
    shape_aligns: tuple[int, ...]


def dgrad_key(out_grad, weights, bias, in_grad, task, stream):
    problem, operands = task.problem, (out_grad, weights)
    return DgradKey(
        kernel=problem.kernel,
        stride=problem.stride,
        padding=problem.padding,
        dilation=problem.dilation,
        groups=problem.groups,
        dtype=task.dtype,
        batch=anchor(problem.batch),
        in_channels=anchor(problem.in_channels),
        out_channels=anchor(problem.out_channels),
        shape=tuple(map(anchor, problem.in_spatial)),
        stride_aligns=tuple(stride_align(operand.strides) for operand in operands),
        shape_aligns=tuple(pow2_factor(operand.shape[-1]) for operand in operands),
    )


def dgrad_inputs(key, *inputs):
    """What the trials run on. The tuner copies whatever is not `read_only`."""
    return inputs


def dgrad_tunables(device):
    tunables = TunableSet(dgrad_key, dgrad_inputs, read_only=(0, 1))
    tunables = tunables.with_(Tunable("fallback", conv_candidate(device, "fallback")))
    for name, (k_bytes, stages) in KERNELS.items():
        tile = {"m": 64, "n": 64, "k_bytes": k_bytes, "warps": 4, "stages": stages}
        tunables = tunables.with_(Tunable(name, conv_candidate(device, name, **tile)))
    return tunables


def dgrad(out_grad, weights, input_shape, options):
    """The input's gradient, and the decision behind it."""
    # This checks the arguments, allocates the result and describes the task to the kernels.
    device, _, inputs = conv_call("dgrad", out_grad, weights, input_shape, options)
    tunables = TUNER.init_for_device(device, dgrad_tunables)
    TUNER.execute(device, tunables, inputs)
    return inputs[3], TUNER.lookup(device, tunables, inputs)


def dgrad_in_numpy(out_grad, weights, size, stride):
    """For a 3x3 kernel and a padding of 1, in float64."""
    padded = np.zeros((len(out_grad), size + 2, size + 2, weights.shape[-1]))
    for row, column in itertools.product(range(3), repeat=2):
        reached = padded[:, row : row + size : stride, column : column + size : stride]
        reached += out_grad.astype(float) @ weights[:, row, column].astype(float)
    return padded[:, 1:-1, 1:-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=["float16", "float32", "float64"], default="float16")
    parser.add_argument("--stride", type=int, choices=[1, 2, 3], default=1)
    arguments = parser.parse_args()

    size, stride, rng = 8, arguments.stride, np.random.default_rng(0)
    out_size = (size - 1) // stride + 1
    out_grad = rng.standard_normal((2, out_size, out_size, 32)).astype(arguments.dtype)
    weights = rng.standard_normal((32, 3, 3, 64)).astype(arguments.dtype)

    on_gpu = cuda.to_device(out_grad), cuda.to_device(weights)
    in_grad, decision = dgrad(*on_gpu, (2, size, size, 64), ConvOptions(stride, padding=1))
    print(get_device(in_grad).name)
    print(decision or "no decision: this mode does not tune")

    want = dgrad_in_numpy(out_grad, weights, size, stride)
    error = np.abs(in_grad.copy_to_host() - want).max() / np.abs(want).max()
    assert error < (1e-3 if arguments.dtype == "float16" else 5e-5)
    print(f"matches float64: the largest error is {error:.1e} of the largest value")


if __name__ == "__main__":
    main()

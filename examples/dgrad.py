"""Tune a convolution's backward-data pass over the CUDA kernels, as a library author would.

    python examples/dgrad.py [--dtype float32] [--stride 2]    # on a GPU
    rudatune emulate examples/dgrad.py                         # with none

Each candidate is one family of kernels, with its most likely tile. Without `algorithm=`,
`conv_dgrad` does the same over all the tiles.
"""

import argparse
import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
from numba import cuda

from rudatune import LocalTuner, Tunable, TunableSet, anchor, get_device, pow2_factor, stride_align
from rudatune.ops import ConvOptions, conv_dgrad

TUNER = LocalTuner("examples.dgrad", version="strict_f32_v2")

ALGORITHMS = [
    "fallback",  # one thread for each result: slow but plainly right, so it is the reference
    "simple_sync_fma",
    "simple_sync_cmma",
    "simple_sync_mma",
    "simple_async_fma",
    "simple_async_cmma",
    "simple_async_mma",
    "simple_tma_mma",
]


class DgradKey(NamedTuple):
    """What may change the winner. Sizes are anchored, so that similar layers share a tuning."""

    kernel: tuple[int, ...]
    options: ConvOptions
    dtype: str
    batch: int
    in_channels: int
    out_channels: int
    shape: tuple[int, ...]
    stride_aligns: tuple[int, ...]
    shape_aligns: tuple[int, ...]


def create_key(out_grad, weights, input_shape, options):
    batch, *spatial, in_channels = input_shape
    return DgradKey(
        kernel=weights.shape[1:-1],
        options=options,
        dtype=str(out_grad.dtype),
        batch=anchor(batch),
        in_channels=anchor(in_channels),
        out_channels=anchor(weights.shape[0]),
        shape=tuple(map(anchor, spatial)),
        stride_aligns=(stride_align(out_grad.strides), stride_align(weights.strides)),
        shape_aligns=(pow2_factor(out_grad.shape[-1]), pow2_factor(weights.shape[-1])),
    )


def create_inputs(key, out_grad, weights, input_shape, options):
    """What the trials run on. The tuner copies whatever is not `read_only`."""
    return out_grad, weights, input_shape, options


def dgrad_tunables(device):
    tunables = TunableSet(create_key, create_inputs, read_only=(0, 1))
    for name in ALGORITHMS:
        tunables = tunables.with_(Tunable(name, partial(conv_dgrad, algorithm=name)))
    return tunables


def dgrad(out_grad, weights, input_shape, options):
    """The input's gradient, and the decision behind it."""
    device, inputs = get_device(out_grad), (out_grad, weights, input_shape, options)
    tunables = TUNER.init_for_device(device, dgrad_tunables)
    return TUNER.execute(device, tunables, inputs), TUNER.lookup(device, tunables, inputs)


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

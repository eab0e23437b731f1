"""Convolutions that Gluon compiled check the interpreter's im2col loads from outside."""

import json
from pathlib import Path

import numpy as np
import pytest

from rudatune.emulator.machine.tensor_map import TensorMap

FOLDER = Path(__file__).parent / "gluon_ptx"
LAUNCHES = json.loads((FOLDER / "launches.json").read_text())


def tensor_arguments(machine, array, swizzle, **fields):
    """As Triton passes a descriptor: the map, the shape, and the strides in elements."""
    address, stored = machine.upload(array.astype(np.float16))
    layout = {"shape": stored.shape[::-1], "strides": stored.strides[::-1]}
    tensor = TensorMap(address=address, itemsize=2, swizzle=16 << swizzle, **layout, **fields)
    return [tensor.encode(), *stored.shape, *(stride // 2 for stride in stored.strides)]


@pytest.mark.parametrize(
    ("window", "stride", "padding"),
    [((3, 3), 1, 1), ((3, 2), 2, 1), ((1, 1), 2, 0), ((2, 5), 3, 2)],
    ids=str,
)
@pytest.mark.parametrize("name", LAUNCHES)
def test_a_gluon_convolution_matches_numpy_exactly(machine, name, window, stride, padding):
    launch, rng = LAUNCHES[name], np.random.default_rng(0)
    image_map, weight_map = launch["maps"]
    (pixels, channels), (filters, _) = image_map["box"], weight_map["box"]
    images = rng.integers(-8, 9, (5, 9, 11, channels))
    weights = rng.integers(-8, 9, (*window, filters, channels))
    padded = np.pad(images, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    patches = np.lib.stride_tricks.sliding_window_view(padded, window, axis=(1, 2))
    want = np.einsum("nyxcrs,rskc->nyxk", patches[:, ::stride, ::stride], weights)

    address, got = machine.upload(np.full(want.shape, np.nan, np.float32))
    count = want.size // filters
    arguments = tensor_arguments(
        machine,
        images,
        image_map["swizzle"],
        box=(channels,),
        steps=(1, stride, stride, 1),
        pixels=pixels,
        lower=(-padding, -padding),
        upper=tuple(padding - (size - 1) for size in window[::-1]),
    )
    rows = weights.reshape(-1, channels)
    box = channels, filters
    arguments += tensor_arguments(machine, rows, weight_map["swizzle"], box=box, steps=(1, 1))
    machine.launch(
        (FOLDER / f"{name}.ptx").read_text(),
        "convolve",
        [*arguments, address, count, *want.shape[1:3], *window, stride, padding, 0, 0],
        grid=(-(-count // pixels), 1, 1),
        threads=128,
        dynamic_shared=launch["shared"],
    )
    np.testing.assert_array_equal(got, want)

"""The SIMD copy between channels first and channels last, against NumPy's."""

import math

import numpy as np
import pytest

from rudatune import ops
from rudatune.kernels.cpu import staging, transposes
from rudatune.kernels.cpu.host import NO_EPILOGUE
from rudatune.kernels.tasks import Layout
from rudatune.ops.cpu.candidates import current_host

UNWRITTEN = -1


def plan(source, target, **host):
    layouts = (Layout(each.shape, each.strides, 3) for each in (source, target))
    return transposes.plan_transpose(*layouts, source.itemsize, current_host()._replace(**host))


def with_gaps(shape, dtype, channels_first):
    """`[images, *pixels, channels]`, and the larger array in which it lies."""
    images, pixels, channels = shape[0], math.prod(shape[1:-1]), shape[-1]
    rows, columns = (channels, pixels) if channels_first else (pixels, channels)
    memory = np.full((images, rows + 2, columns + 3), UNWRITTEN, dtype)
    inner = memory[:, 1:-1, 1:-2]
    return (inner.swapaxes(1, 2) if channels_first else inner).reshape(shape), memory


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("to_channels_first", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 32, 8), (5, 3, 3, 33), (2, 257, 259), (2, 3, 7, 25, 67), (1, 64, 64, 128)]
)
def test_it_writes_every_element_and_no_other(shape, to_channels_first, dtype, vector_bytes):
    source, _ = with_gaps(shape, dtype, not to_channels_first)
    target, memory = with_gaps(shape, dtype, to_channels_first)
    source[...] = np.arange(source.size).reshape(shape)
    source = source[::-1, ..., ::-1] if not to_channels_first else source[::-1]
    kernel = plan(source, target, vector_bytes=vector_bytes, threads=2)
    kernel(source.ctypes.data, 0, NO_EPILOGUE, target.ctypes.data)
    assert np.array_equal(target, source)
    assert (memory != UNWRITTEN).sum() == target.size


def test_other_layouts_are_left_to_numpy():
    planes = np.zeros((2, 16, 20, 20), np.float32).transpose(0, 2, 3, 1)
    for source in planes[:, :, ::2], planes[:, :, :10], planes[..., :3], planes.copy():
        assert plan(source, source.copy()) is None


@pytest.mark.parametrize("chunk_bytes", [50_000, staging.CHUNK_BYTES])
@pytest.mark.parametrize("conv_pass", ["forward", "dgrad", "wgrad"])
def test_a_pass_on_channels_first_operands_gives_what_it_does_on_dense_ones(
    conv_pass, chunk_bytes, monkeypatch
):
    monkeypatch.setattr(staging, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(staging, "widened", None)  # NumPy must convert nothing
    monkeypatch.setattr(staging, "store_rounded", None)
    generator = np.random.default_rng(0)
    side = 9 if chunk_bytes == 50_000 else 8  # so that the other's plan is not reused
    x, weights, y = (
        np.moveaxis(generator.integers(-3, 4, shape).astype(np.float32), 1, -1)
        for shape in ((5, 33, side + 2, side + 2), (19, 33, 3, 3), (5, 19, side, side))
    )
    a, b, out = {"forward": (x, weights, y), "dgrad": (y, weights, x), "wgrad": (x, y, weights)}[
        conv_pass
    ]
    run, shape = getattr(ops, f"conv_{conv_pass}"), [] if conv_pass == "forward" else [out.shape]
    want = run(a.copy(), b.copy(), *shape, algorithm="fallback")
    run(a, b, *shape, out=out, algorithm="implicit_gemm")
    assert np.array_equal(out, want)

"""Runs a plan on device copies of NumPy views, with their strides and alignment."""

import functools
import os

import numpy as np
import pytest
from cuda.bindings import driver
from numba import cuda

from rudatune.devices.cuda_driver import checked
from rudatune.errors import Unsupported
from rudatune.kernels.cuda.depthwise import plan_depthwise
from rudatune.kernels.cuda.fallback import plan_conv_fallback, plan_matmul_fallback
from rudatune.kernels.cuda.gemm.catalog import TILES, gemm_config
from rudatune.kernels.cuda.gemm.conv_plans import plan_conv
from rudatune.kernels.cuda.gemm.matmul_plans import plan_matmul
from rudatune.kernels.cuda.launcher import Launcher
from rudatune.kernels.cuda.skinny import plan_skinny
from rudatune.kernels.tasks import ConvTask, Layout, MatmulTask
from rudatune.settings import resolve
from tests.answers import DTYPES, operand_shapes

# Every tile in every precision: `RUDATUNE_TEST_EXHAUSTIVE=1 pytest tests/cuda`.
EXHAUSTIVE = bool(os.environ.get("RUDATUNE_TEST_EXHAUSTIVE"))
PASSES = ("dgrad", "forward", "wgrad")

launcher = functools.cache(lambda: Launcher(0))


def slow_unless(quick, *values):
    """A test's parameters, marked `slow` where they only add another variant to compile."""
    return pytest.param(*values, marks=() if quick else pytest.mark.slow)


def usual_tile(name):
    return next(tile for tile in TILES[name] if (tile.m, tile.n) == (64, 64))


def plan_for(name, task, gpu=None, choice=None):
    """`choice` is a tile, a strip or a number of rows."""
    gpu, is_conv = gpu or launcher().gpu, isinstance(task, ConvTask)
    if name == "fallback":
        return (plan_conv_fallback if is_conv else plan_matmul_fallback)(gpu, task)
    if name in ("depthwise", "skinny"):
        return (plan_depthwise if is_conv else plan_skinny)(gpu, choice or 4, task)
    config = gemm_config(name, choice or usual_tile(name))
    return (plan_conv if is_conv else plan_matmul)(gpu, config, task)


def require_arch(name, precision):
    needs_tensor_cores = name.endswith("mma") and precision != "float16"
    needed = 90 if "tma" in name else 80 if "async" in name or needs_tensor_cores else 75
    if launcher().gpu.arch < needed:
        pytest.skip(f"{name} in {precision} needs sm_{needed}")
    if name.endswith("wgmma") and launcher().gpu.arch != 90:
        pytest.skip("wgmma runs only on sm_90")


def owner(view):
    return view if view.base is None else owner(view.base)


def offset_of(view):
    return view.ctypes.data - owner(view).ctypes.data


def layout_of(view):
    offset = offset_of(view) | 16
    return Layout(view.shape, view.strides, (offset & -offset).bit_length() - 1)


def dense_layout(shape, itemsize):
    strides = [itemsize * int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    return Layout(tuple(shape), tuple(strides), 4)


def dtype_options(precision):
    return {"dtype": "float32" if precision == "tf32" else precision, "tf32": precision == "tf32"}


def conv_task(conv_pass, conv, precision):
    """For dense operands, which need not exist."""
    itemsize = np.dtype(DTYPES[precision]).itemsize
    a, b, out = (dense_layout(shape, itemsize) for shape in operand_shapes(conv_pass, conv))
    options = dtype_options(precision)
    return ConvTask(conv_pass=conv_pass, problem=conv, a=a, b=b, bias=None, out=out, **options)


def execute(plan, a, b, bias, out):
    """Fills `out`, and checks that the rest of the memory that it is a view of stays as it was."""
    run = launcher().load(plan, resolve().cache_folder / "kernels" / "cuda")
    views = a, b, bias, None, out
    hosts = [None if view is None else owner(view).ravel("K").view(np.uint8) for view in views]
    copies = [None if host is None else cuda.to_device(host) for host in hosts]
    addresses = [
        0 if view is None else copy.__cuda_array_interface__["data"][0] + offset_of(view)
        for view, copy in zip(views, copies, strict=True)
    ]
    workspace = cuda.to_device(np.full(plan.workspace_bytes + 1, 255, np.uint8))  # all NaN
    run([*addresses, workspace.__cuda_array_interface__["data"][0]], 0)
    checked(driver.cuCtxSynchronize())
    after = copies[-1].copy_to_host()
    out[...] = np.ndarray(out.shape, out.dtype, after, offset_of(out), out.strides)
    np.testing.assert_array_equal(after, hosts[-1])
    return out


def run_conv(name, conv_pass, conv, precision, a, b, bias=None, out=None, choice=None, gpu=None):
    if out is None:
        out = np.full(operand_shapes(conv_pass, conv)[2], np.nan, a.dtype)
    task = ConvTask(
        conv_pass=conv_pass,
        problem=conv,
        a=layout_of(a),
        b=layout_of(b),
        bias=None if bias is None else layout_of(bias),
        out=layout_of(out),
        **dtype_options(precision),
    )
    return execute(plan_for(name, task, gpu, choice), a, b, bias, out)


def matmul_task(a, b, out, precision):
    *batch, m, n = out.shape
    sizes = {"batch": tuple(batch), "m": m, "n": n, "k": a.shape[-1]}
    return MatmulTask(a=a, b=b, out=out, **sizes, **dtype_options(precision))


def run_matmul(name, precision, a, b, out=None, choice=None, gpu=None):
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (np.broadcast_to(view, batch + view.shape[-2:]) for view in (a, b))
    if out is None:
        out = np.full((*batch, a.shape[-2], b.shape[-1]), np.nan, a.dtype)
    task = matmul_task(*map(layout_of, (a, b, out)), precision)
    return execute(plan_for(name, task, gpu, choice), a, b, None, out)


def variants(names):
    """Every name, tile and precision that goes together."""
    for name in names:
        fitting = ("float16", "bfloat16", "tf32")
        if name.endswith("wgmma"):
            fitting = ("float16", "bfloat16")
        elif not name.endswith("mma"):
            fitting = ("float16", "bfloat16", "float32", "float64")
        for choice in TILES.get(name) or {"depthwise": (2, 4), "skinny": (1, 4, 8)}.get(
            name, [None]
        ):
            yield from ((name, choice, precision) for precision in fitting)


def skip_if_too_large(error: Unsupported):
    if "registers" not in error.reason and "shared memory" not in error.reason:
        raise error
    pytest.skip(error.reason)


def views_of(array):
    """The same values in other layouts."""

    def spread(index, shape):
        wider = np.full(shape, np.nan, array.dtype)
        wider[index] = array
        return wider[index]

    first, *middle, last = array.shape
    flat = np.full(array.size + 1, np.nan, array.dtype)
    flat[1:] = array.ravel()
    backwards = (slice(None, None, -1),) * (array.ndim - 1)
    return {
        "transposed": array.T.copy().T,
        "sliced in chunks": spread(np.s_[::2, ..., 8 : 8 + last], (2 * first, *middle, last + 16)),
        "every other channel": spread(np.s_[..., ::2], (first, *middle, 2 * last)),
        "reversed": array[backwards].copy()[backwards],
        "reversed channels": array[..., ::-1].copy()[..., ::-1],
        "odd offset": flat[1:].reshape(array.shape),
    }

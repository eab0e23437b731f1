"""Ordinary `@cuda.jit` kernels. A GPU must give the same answers as the emulator."""

import math

import numpy as np
import pytest
from numba import cuda

from rudatune import get_device

pytestmark = pytest.mark.filterwarnings("ignore:Grid size")


@pytest.fixture(autouse=True)
def numba_can_compile():
    get_device("cuda")


def test_shared_memory_shuffles_and_atomics_make_a_sum():
    @cuda.jit
    def total(x, out):
        partial = cuda.shared.array(4, np.int32)
        i, t = cuda.grid(1), cuda.threadIdx.x
        value = x[i] if i < x.size else 0
        for distance in (16, 8, 4, 2, 1):
            value += cuda.shfl_down_sync(0xFFFFFFFF, value, distance)
        if cuda.laneid == 0:
            partial[t // 32] = value
        positive = cuda.syncthreads_count(np.int32(i < x.size and x[i] > 0))
        if t < 4:
            cuda.atomic.add(out, 0, partial[t])
        if t == 0:
            cuda.atomic.add(out, 1, positive)

    x = np.random.default_rng(0).integers(-99, 99, 20_000, np.int32)
    out = cuda.to_device(np.zeros(2, np.int32))
    total[-(-x.size // 128), 128](cuda.to_device(x), out)
    assert out.copy_to_host().tolist() == [x.sum(), (x > 0).sum()]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_libdevice_maths_is_accurate_to_a_few_units_in_the_last_place(dtype):
    @cuda.jit
    def evaluate(x, out):
        i = cuda.grid(1)
        out[0, i] = math.sin(x[i])
        out[1, i] = math.log(x[i])
        out[2, i] = math.exp(-x[i])
        out[3, i] = math.atan(x[i])
        out[4, i] = math.pow(x[i], x[0])

    x = np.geomspace(0.3, 1e12, 64).astype(dtype)  # the large ones take the sine's slow path
    out = cuda.device_array((5, 64), dtype)
    evaluate[1, 64](cuda.to_device(x), out)
    wide = x.astype(np.float64)
    want = [np.sin(wide), np.log(wide), np.exp(-wide), np.arctan(wide), wide ** wide[0]]
    limits = np.finfo(dtype)
    np.testing.assert_allclose(out.copy_to_host(), want, rtol=4 * limits.eps, atol=limits.tiny)


def test_float16_local_arrays_and_constants_work():
    weights = np.array([3, 1, 2, 5], np.int32)

    @cuda.jit
    def scale(x, order):
        i = cuda.grid(1)
        table, mine = cuda.const.array_like(weights), cuda.local.array(4, np.int32)
        for k in range(4):
            mine[(k + i) % 4] = table[k]
        x[i] = x[i] * x[i] + np.float16(mine[order[i]])

    rng = np.random.default_rng(0)
    x, order = rng.integers(-8, 9, 40).astype(np.float16), rng.integers(0, 4, 40)
    on_device = cuda.to_device(x)
    scale[1, 40](on_device, cuda.to_device(order))
    want = x * x + weights[(order - np.arange(40)) % 4]
    np.testing.assert_array_equal(on_device.copy_to_host(), want)


def test_a_missing_syncthreads_is_reported_and_the_fault_is_sticky(emulated):
    @cuda.jit
    def reverse(x):
        tile, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
        tile[t] = x[t]
        x[t] = tile[63 - t]

    x = cuda.device_array(64, np.float32)
    reverse[1, 64](x)  # as on hardware, the launch itself succeeds
    for later_call in (cuda.synchronize, x.copy_to_host, lambda: cuda.device_array(1)):
        with pytest.raises(Exception, match="LAUNCH_FAILED"):
            later_call()
    with cuda.gpus[len(cuda.gpus) - 1]:
        if len(cuda.gpus) > 1:
            cuda.synchronize()  # the other device goes on
    (fault,) = emulated.recover()
    assert fault.kind == "race"
    assert "ld.shared" in fault.instruction


def test_a_kernel_can_print(emulated, capsys):
    @cuda.jit
    def greet():
        print("thread", cuda.threadIdx.x, 0.5)

    greet[1, 2]()
    assert capsys.readouterr().out == "thread 0 0.500000\nthread 1 0.500000\n"

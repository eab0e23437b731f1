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
    assert "is_sticky.<locals>.reverse, block (0, 0, 0), thread (" in str(fault)


def test_a_kernel_can_print(emulated, capsys):
    @cuda.jit
    def greet():
        print("thread", cuda.threadIdx.x, 0.5)

    greet[1, 2]()
    assert capsys.readouterr().out == "thread 0 0.500000\nthread 1 0.500000\n"


def test_threads_take_turns_at_a_spin_lock():
    @cuda.jit
    def count(lock, total):
        while cuda.atomic.cas(lock, 0, 0, 1) != 0:
            pass
        cuda.threadfence()
        total[0] += 1
        cuda.threadfence()
        cuda.atomic.exch(lock, 0, 0)

    lock, total = (cuda.to_device(np.zeros(1, np.int32)) for _ in range(2))
    count[3, 64](lock, total)
    assert total[0] == 192


def test_atomics_on_one_address_each_see_a_different_earlier_value():
    @cuda.jit
    def contend(cells, seen):
        i = cuda.grid(1)
        seen[0, i] = cuda.atomic.add(cells, 0, 1)
        seen[1, i] = cuda.atomic.exch(cells, 1, i + 1)
        seen[2, i] = cuda.atomic.cas(cells, 2, 0, i + 1)
        cuda.atomic.max(cells, 3, i * 7 % 1000)

    cells, seen = cuda.to_device(np.zeros(4, np.int32)), cuda.device_array((3, 1024), np.int32)
    contend[8, 128](cells, seen)
    cells, seen = cells.copy_to_host(), seen.copy_to_host()
    assert sorted([*seen[0], cells[0]]) == sorted([*seen[1], cells[1]]) == list(range(1025))
    assert sorted(seen[2]) == [0] + [cells[2]] * 1023
    assert cells[3] == 999


def test_a_cooperative_grid_synchronises_and_must_fit_the_device():
    @cuda.jit("void(int32[:, ::1])")
    def mirror(rows):
        i = cuda.grid(1)
        for row in range(1, rows.shape[0]):
            if i < rows.shape[1]:
                rows[row, i] = rows[row - 1, rows.shape[1] - 1 - i] + 1
            cuda.cg.this_grid().sync()

    rows = cuda.to_device(np.tile(np.arange(100, dtype=np.int32), (4, 1)))
    mirror[4, 32](rows)
    np.testing.assert_array_equal(rows.copy_to_host()[3], np.arange(100)[::-1] + 3)
    (kernel,) = mirror.overloads.values()
    with pytest.raises(Exception, match=r"exceeds the limit|COOPERATIVE_LAUNCH_TOO_LARGE"):
        mirror[kernel.max_cooperative_grid_blocks(32) + 1, 32](rows)

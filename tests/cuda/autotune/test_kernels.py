"""Kernels of five kinds, tuned by the decorator alone."""

import numpy as np
import pytest
from numba import cuda
from numba.cuda.random import create_xoroshiro128p_states

from rudatune.cuda import autotune
from rudatune.testing import each_candidate
from tests.cuda.autotune import kernels
from tests.cuda.autotune.kernels import random


def statuses(kernel, *arguments):
    return [trial.status for trial in kernel.lookup(*arguments).trials]


def test_an_elementwise_kernel_updates_in_place_once_per_launch():
    saxpy, x, y = autotune(kernels.saxpy), random(1000), random(1000, 1)[:, 0]
    arguments = np.float32(2), cuda.to_device(x), cuda.to_device(y)
    for _ in range(2):
        saxpy.forall(1000)(*arguments)
    np.testing.assert_allclose(arguments[2].copy_to_host(), y + 4 * x, rtol=1e-6)
    assert (statuses(saxpy, *arguments), saxpy.tuner.stats.tunings) == (["ok"] * 6, 1)


def test_a_stencil_is_tried_with_blocks_of_two_axes():
    stencil, old = autotune(size=lambda new: new.shape[::-1])(kernels.stencil), random(19, 45)
    arguments = cuda.to_device(old), cuda.to_device(np.zeros_like(old))
    stencil(*arguments)
    want = (old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:]) / 4
    np.testing.assert_allclose(arguments[1].copy_to_host(), np.pad(want, 1), rtol=1e-6)
    assert statuses(stencil, *arguments) == ["ok"] * 8
    assert stencil.lookup(*arguments).winner.startswith("stencil[block=(")


def test_a_tiled_product_has_each_tile_compiled_into_it_and_its_device_function():
    matmul = autotune(
        space={"TILE": [4, 8, 16]}, block=lambda TILE: (TILE, TILE), size=lambda c: c.shape[::-1]
    )(kernels.matmul)
    a, b = random(13, 21), random(21, 18)

    def multiply():
        matmul(a, b, c := np.full((13, 18), np.nan, np.float32))
        return c

    results = dict(each_candidate(multiply))
    assert list(results) == [f"matmul[TILE={tile}]" for tile in (4, 8, 16)]
    for c in [*results.values(), multiply()]:
        np.testing.assert_allclose(c, a @ b, rtol=1e-5)
    assert statuses(matmul, a, b, c) == ["ok"] * 3
    assert kernels.TILE == 16 and not kernels.matmul.overloads


def test_a_reduction_gets_shared_memory_for_its_block_and_adds_once():
    total = autotune(size=lambda x: x.size, shared_bytes=lambda block: 4 * block)(kernels.total)
    x, out = random(1500), np.ones(1, np.float32)
    total(x, out)
    assert out[0] == pytest.approx(1 + x.sum(), rel=1e-5)
    assert statuses(total, x, out) == ["ok"] * 6


def test_random_states_advance_as_in_one_launch():
    draw, results = autotune(block=[64, 128])(kernels.draw), []
    for launch in draw.forall(200), kernels.draw[2, 100]:
        states, out = create_xoroshiro128p_states(200, seed=1), cuda.device_array(200, np.float32)
        launch(states, out)
        results.append((states.copy_to_host().tobytes(), out.copy_to_host().tolist()))
    assert results[0] == results[1]
    assert statuses(draw, states, out) == ["ok", "ok"]

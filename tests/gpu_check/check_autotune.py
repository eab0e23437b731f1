"""`rudatune.cuda.autotune` at full size, on each library's arrays, and other streams' work."""

import numpy as np
import pytest
from numba import cuda

from rudatune import LocalTuner, configure
from rudatune.cuda import autotune
from tests.cuda.autotune import kernels
from tests.cuda.autotune.kernels import random
from tests.cuda.devices.kernels import adder, operands, set_of
from tests.gpu_check.cases import IS_REHEARSAL, gpu_library, to_device
from tests.gpu_check.check_libraries import side_stream

SIDE = 40 if IS_REHEARSAL else 1000


@pytest.fixture(autouse=True)
def short_tunings():
    with configure(preset="fast", workers=2):
        yield


def test_every_tile_of_a_product_agrees_and_one_is_too_large(record_property):
    matmul = autotune(
        space={"TILE": [8, 16, 32, 64]},
        block=lambda TILE: (TILE, TILE),
        size=lambda c: c.shape[::-1],
    )(kernels.matmul)
    a, b, c = random(SIDE, SIDE + 3), random(SIDE + 3, SIDE), np.empty((SIDE, SIDE), np.float32)
    matmul(a, b, c)
    np.testing.assert_allclose(c, a.astype(float) @ b, rtol=1e-4)
    trials = matmul.lookup(a, b, c).trials
    assert sorted(trial.status for trial in trials) == ["ok", "ok", "ok", "unsupported"]
    record_property("seconds", {trial.name: trial.seconds for trial in trials})


@pytest.mark.parametrize("library", ["numba", "torch", "cupy"])
def test_a_launch_on_a_side_stream_updates_in_place_once(library, record_property):
    if library != "numba":
        gpu_library(library)
    saxpy, x = autotune(kernels.saxpy, size=lambda y: len(y)), random(SIDE * SIDE)
    arguments = np.float32(2), to_device(x, library), to_device(np.zeros_like(x), library)
    cuda.synchronize()
    with side_stream(library) as (_, keywords):
        for _ in "cold", "warm":
            saxpy(*arguments, **keywords)
        cuda.synchronize()
    np.testing.assert_array_equal(cuda.as_cuda_array(arguments[2]).copy_to_host(), 4 * x)
    trials = saxpy.lookup(*arguments).trials
    assert [trial.status for trial in trials] == ["ok"] * 6
    record_property("seconds", {trial.name: trial.seconds for trial in trials})


def test_work_on_a_non_blocking_stream_takes_as_long_as_on_the_calls_own(record_property):
    with side_stream("numba") as (handle, _):
        elsewhere = adder(naps=10, stream=cuda.external_stream(handle))
        tunables = set_of(here=adder(naps=10), elsewhere=elsewhere)
        trials = LocalTuner("gpu_check.streams").tune("cuda", tunables, operands()).trials
    seconds = {trial.name: trial.seconds for trial in trials}
    record_property("seconds", seconds)
    assert seconds["elsewhere"] == pytest.approx(seconds["here"], rel=0.5)

"""The host time of a warm CUDA call, up to the driver's launch.

    python -m tests.benchmarks.cuda_dispatch

It runs on the emulator. Once a call is warm, the launch and the driver's other calls are replaced
by functions that return at once, so that what is timed is our own Python. The peer is the same
count for Numba's launcher, with a kernel that takes three arrays.
"""

import contextlib
import tempfile
import timeit
import warnings
from unittest import mock

import numpy as np

from rudatune import configure, emulator

CALLS, REPEATS = 2000, 15
LIMIT_MICROSECONDS = 25


def microseconds(call):
    return min(timeit.repeat(call, number=CALLS, repeat=REPEATS)) / CALLS * 1e6


@contextlib.contextmanager
def without_the_driver(launches):
    """The emulator answers in Python, far more slowly than a driver."""
    from cuda.bindings import driver

    from rudatune.kernels.cuda import launcher

    context = driver.cuCtxGetCurrent()

    def launch(*arguments):
        launches[0] += 1
        return (0,)

    stand_ins = {
        "cuLaunchKernel": launch,
        "cuCtxGetCurrent": lambda: context,
        "cuMemAllocFromPoolAsync": lambda size, pool, stream: (0, 1 << 40),
        "cuMemFreeAsync": lambda address, stream: (0,),
    }
    with mock.patch.object(launcher, "launch", launch), mock.patch.multiple(driver, **stand_ins):
        yield


def cases():
    """A label, the call, the same call for the tuner, and the candidate to pin."""
    from numba import cuda

    from rudatune import ops
    from rudatune.ops.convolution import conv_call
    from rudatune.ops.matrix_product import matmul_call

    def array(*shape):
        return cuda.to_device(np.zeros(shape, np.float16))

    options, shape = ops.ConvOptions(padding=1), (1, 8, 8, 64)
    dy, weights, dx = array(*shape), array(64, 3, 3, 64), array(*shape)
    a, b, c = (array(64, 64) for _ in range(3))
    stem_weights, stem_dx = array(64, 3, 3, 3), array(1, 8, 8, 3)
    tile = "[m=64,n=64,k_bytes=128,warps=4,stages=4]"
    for label, name, own_weights, out in [
        ("conv_dgrad", "simple_async_mma", weights, dx),
        ("conv_dgrad by TMA", "simple_tma_mma", weights, dx),
        ("conv_dgrad, repacked", "simple_async_mma", stem_weights, stem_dx),
    ]:
        arguments = dy, own_weights, out.shape, options
        yield (
            label,
            lambda arguments=arguments, out=out: ops.conv_dgrad(*arguments, out=out),
            conv_call("dgrad", *arguments, out=out),
            name + tile,
        )
    yield (
        "matmul",
        lambda: ops.matmul(a, b, out=c),
        matmul_call(a, b, out=c),
        "simple_async_mma" + tile,
    )


def numba_microseconds():
    from numba import cuda
    from numba.cuda import dispatcher

    @cuda.jit
    def kernel(a, b, out):
        out[0, 0, 0, 0] = a[0, 0, 0, 0] + b[0, 0, 0, 0]

    arrays = [cuda.to_device(np.zeros((1, 1, 1, 1), np.float32)) for _ in range(3)]
    with warnings.catch_warnings(action="ignore"):  # of the small grid
        configured = kernel[1, 1]
    configured(*arrays)
    with mock.patch.object(dispatcher, "launch", lambda *arguments: None):
        return microseconds(lambda: configured(*arrays))


def main():
    emulator.install("sm_90")  # before anything imports CUDA
    from rudatune.ops.dispatch import TUNER

    rows = []
    with tempfile.TemporaryDirectory() as folder, configure(cache_dir=folder):
        for label, call, for_tuner, name in cases():
            TUNER.pin(*for_tuner, name)
            call()
            launches = [0]
            with without_the_driver(launches):
                rows.append((label, microseconds(call), launches[0] // (CALLS * REPEATS)))
    peer = numba_microseconds()
    print(f"{'':24}{'us':>6}{'launches':>10}{'of Numba':>10}")
    for label, own, launches in rows:
        print(f"{label:24}{own:6.1f}{launches:10}{own / peer:10.2f}")
    print(f"{'a Numba launch':24}{peer:6.1f}{1:10}")
    print(f"the limit is {LIMIT_MICROSECONDS} us")


if __name__ == "__main__":
    main()

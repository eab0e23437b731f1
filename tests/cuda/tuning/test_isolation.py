"""`isolate` on a GPU."""

import pytest

SOURCE = """
    import ctypes, time, warnings
    import numpy as np
    from numba import cuda
    from rudatune import LocalTuner, Tunable, TunableSet, get_device

    warnings.simplefilter("ignore")
    device = get_device("cuda:1")
    cuda.select_device(1)

    @cuda.jit
    def add(x, y, offset):
        i = cuda.grid(1)
        if i < y.size:
            y[i + offset] += x[i]

    def good(x, y, stream):
        add[1, 64, stream](x, y, 0)

    def faulty(x, y, stream):
        add[1, 64, stream](x, y, 1 << 36)

    tunables = (
        TunableSet(lambda x, y, stream: y.size)
        .with_(Tunable("good", good))
        .with_(Tunable("faulty", faulty))
        .with_(Tunable("crash", lambda x, y, stream: ctypes.string_at(0)))
        .with_(Tunable("also good", good))
    )
    stream = cuda.stream()
    x = cuda.to_device(np.arange(128, dtype=np.float32), stream=stream)[1::2]
    y = cuda.to_device(np.ones(64, np.float32), stream=stream)
    tuner = LocalTuner("isolated", isolate=True)
    tuner.execute(device, tunables, (x, y, stream), stream=stream)
    assert y.copy_to_host().tolist() == list(range(2, 130, 2))
    for trial in tuner.lookup(device, tunables, (x, y, stream)).trials:
        print(trial.status, trial.reason)
"""


@pytest.mark.slow
def test_a_kernel_that_faults_the_gpu_costs_only_a_child(run_emulated):
    finished = run_emulated(SOURCE, devices=2)
    good, faulty, crash, also_good = finished.stdout.splitlines()
    assert good == also_good == "ok "
    assert faulty.startswith("failed its isolated run lost the device: CUDA_ERROR_ILLEGAL_ADDRESS")
    assert crash.startswith("failed its isolated run crashed with SIGSEGV")
    assert "cannot isolate" not in finished.stderr


CACHED_FACTORY = """
    import functools, warnings
    import numpy as np
    from numba import cuda
    import rudatune

    warnings.simplefilter("ignore")

    @rudatune.tuned
    def threads():
        return 64

    @functools.lru_cache(maxsize=4)
    def make(tile):
        if tile < 32:
            return make(2 * tile)

        @cuda.jit
        def kernel(x):
            shared = cuda.shared.array(tile, np.float32)
            shared[cuda.threadIdx.x] = x[cuda.threadIdx.x]
            cuda.syncthreads()
            x[cuda.threadIdx.x] = shared[63 - cuda.threadIdx.x]

        return kernel

    @rudatune.tuned(isolate=True)
    def reverse(x):
        make(64)[1, threads()](x)

    @reverse.candidate
    def too_small(x):
        make(16)[1, threads()](x)

    print(reverse.tune(cuda.to_device(np.arange(64, dtype=np.float32))).trials[1].reason)
"""


@pytest.mark.slow
def test_a_scripts_cached_factory_and_tuned_function_reach_the_child(run_emulated):
    finished = run_emulated(CACHED_FACTORY)
    assert finished.stdout.startswith("its isolated run lost the device")
    assert "cannot isolate" not in finished.stderr

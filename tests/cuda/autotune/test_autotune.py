"""The arguments of `rudatune.cuda.autotune`, and its launches."""

import runpy
import time
from pathlib import Path

import numpy as np
import pytest
from numba import cuda, float32, njit
from numba.cuda.core.errors import TypingError

from rudatune import LocalTuner, Space, Unsupported, configure
from rudatune.cuda import autotune
from rudatune.tuning.processes.workers import Workers
from tests.cuda.autotune import kernels
from tests.cuda.autotune.kernels import random

ITEMS = 1


def trials(kernel, *arguments):
    return {t.name.partition("[")[2][:-1]: t for t in kernel.lookup(*arguments).trials}


def statuses(kernel, *arguments):
    return {name: trial.status for name, trial in trials(kernel, *arguments).items()}


def operands(size=300):
    return np.float32(1), cuda.to_device(random(size)), cuda.to_device(np.zeros(size, np.float32))


def times_added(x, y):
    cuda.synchronize()
    (times,) = set(np.round(y.copy_to_host() / x.copy_to_host(), 3))
    return times


def saxpy_with(**options):
    return autotune(**{"block": [64, 128], "size": lambda y: y.size} | options)(kernels.saxpy)


def test_old_launch_sites_keep_working_and_tune_nothing():
    saxpy, (a, x, y) = saxpy_with(), operands()
    saxpy[3, 100](a, x, y)
    saxpy.forall(300, 32)(a, x, y)
    saxpy.forall(300, tpb=32)(a, x, y)
    saxpy.forall(0)(a, x, y)
    assert (times_added(x, y), saxpy.tuner.stats.tunings) == (3, 0)
    assert (saxpy.__name__, saxpy.py_func) == ("saxpy", kernels.saxpy.py_func)


@pytest.mark.parametrize("form", ["object", "handle", "forall", "forall by position"])
def test_trials_and_launches_are_on_the_given_stream(form, monkeypatch):
    saxpy, (a, x, y), stream, seen = saxpy_with(), operands(), cuda.stream(), set()
    launch = cuda.dispatcher.launch
    spy = lambda on, *rest: seen.add(int(on.handle)) or launch(on, *rest)  # noqa: E731
    monkeypatch.setattr(cuda.dispatcher, "launch", spy)
    for _ in range(2):
        if form == "forall":
            saxpy.forall(300, stream=stream)(a, x, y)
        elif form == "forall by position":
            saxpy.forall(300, stream)(a, x, y)
        else:
            saxpy(a, x, y, stream=stream if form == "object" else int(stream.handle))
    assert (seen, times_added(x, y)) == ({int(stream.handle)}, 2)


def test_host_arrays_are_timed_and_stored_as_device_arrays_are(emulated):
    on_host, on_device = saxpy_with(store="memory"), saxpy_with(store="memory")
    x, y, (a, *arrays) = random(300), np.zeros(300, np.float32), operands()
    on_host(a, cuda.In(x), y)
    on_device(a, *arrays)
    assert y.tolist() == x.tolist()
    assert on_host.lookup(a, *arrays).trials == on_device.lookup(a, *arrays).trials


def test_a_grid_that_drops_a_remainder_is_wrong(warned):
    saxpy = saxpy_with(block=[32, 128], size=None, grid=lambda y, block: y.size // block)
    a, x, y = operands(160)
    saxpy(a, x, y)
    assert statuses(saxpy, a, x, y) == {"block=32": "ok", "block=128": "wrong"}
    assert (times_added(x, y), len(warned())) == (1, 1)


def test_a_winner_that_drops_a_remainder_is_caught_on_a_later_size(emulated, warned):
    saxpy = saxpy_with(block=[1, 128], size=None, grid=lambda y, block: y.size // block)
    for size, winner in (256, "block=128"), (200, "block=1"), (131, "block=1"):
        a, x, y = operands(size)
        saxpy(a, x, y)
        assert (times_added(x, y), saxpy.lookup(a, x, y).winner) == (1, f"saxpy[{winner}]")
    assert (saxpy.tuner.stats.tunings, len(warned())) == (1, 1)


def test_a_kernel_that_writes_an_array_which_it_captures_runs_once(warned):
    count = cuda.to_device(np.zeros(1))

    @autotune(block=[32, 64], size=1)
    @cuda.jit
    def note(x):
        if cuda.grid(1) == 0:
            count[0] += x[0]

    for _ in range(2):
        note(np.ones(2))
    assert count.copy_to_host()[0] == 2


def test_an_axis_may_be_read_by_the_launch_and_the_kernel_or_be_a_compilers_option():
    @autotune(
        block=64,
        space=Space({"ITEMS": [1, 2, 4], "max_registers": [32]}, lambda ITEMS, **_: ITEMS != 2),
        size=lambda x, ITEMS: x.size / ITEMS,
    )
    @cuda.jit
    def fill(x):
        for i in range(cuda.grid(1) * ITEMS, min(x.size, (cuda.grid(1) + 1) * ITEMS)):
            x[i] = i

    fill(x := np.zeros(257))
    assert x.tolist() == list(range(257))
    assert statuses(fill, x) == {f"block=64,ITEMS={n},max_registers=32": "ok" for n in (1, 4)}
    assert (
        fill._variants.get({"ITEMS": 4, "max_registers": 32}).targetoptions["max_registers"] == 32
    )


@pytest.mark.parametrize("through", ["closure", "module", "njit", "signature"])
def test_a_constant_is_replaced_however_the_kernel_reaches_it(through):
    STEP = 1
    helper = njit(kernels.step.py_func)

    def closure(x):
        x[0] = STEP

    def module(x):
        x[0] = kernels.step()

    def by_njit(x):
        x[0] = helper()

    body = {"module": module, "njit": by_njit}.get(through, closure)
    kernel = cuda.jit("void(float64[:])")(body) if through == "signature" else cuda.jit(body)
    autotune(kernel, block=1, size=1, space={"STEP": [5, 6]}, mode="off")(x := np.zeros(1))
    kernel[1, 1](original := np.zeros(1))
    assert (x[0], original[0]) == (5, 1)


def test_a_signature_still_converts_scalars():
    scale = 1

    @autotune(block=1, size=1, space={"scale": [2]})
    @cuda.jit("void(int32, float64[:])")
    def store(value, x):
        x[0] = value * scale

    store(np.int64(3), x := np.zeros(1))
    assert x[0] == 6 and store._variants.get({"scale": 2}).signatures == store.signatures


def test_configurations_beyond_a_limit_are_refused_quietly_with_its_name(warned):
    SHARED = 1

    @autotune(
        space=Space.of(
            [
                {"block": 2048, "SHARED": 1, "dynamic": 0},
                {"block": (1, 1, 128), "SHARED": 1, "dynamic": 0},
                {"block": 32, "SHARED": 100_000, "dynamic": 0},
                {"block": 32, "SHARED": 1, "dynamic": 1 << 20},
                {"block": 32, "SHARED": 8000, "dynamic": 32_000},
                {"block": 32, "SHARED": 1, "dynamic": 0},
            ]
        ),
        grid=1,
        shared_bytes=lambda dynamic: dynamic,
    )
    @cuda.jit
    def copy(x):
        held = cuda.shared.array(SHARED, float32)
        if cuda.threadIdx.x == 0:
            held[int(x[1])] = x[0]
            x[2] = held[int(x[3])]

    copy(x := np.array([7, 0, 0, 0], np.float32))
    by_name = trials(copy, x)
    reasons = sorted(
        t.reason.rpartition("MAX_")[2].split()[0] for t in by_name.values() if t.reason
    )
    assert reasons == ["BLOCK_DIM_Z", *["SHARED_MEMORY_PER_BLOCK"] * 3, "THREADS_PER_BLOCK"]
    assert (x[2], warned()) == (7, [])


def test_a_block_that_the_kernels_registers_or_bounds_forbid_is_refused(warned):
    bounded = cuda.jit(kernels.saxpy.py_func, launch_bounds=64)
    saxpy, arguments = autotune(bounded, block=[128, 64]), operands()
    saxpy.forall(300)(*arguments)
    assert "it needs 128, and the limit of threads" in trials(saxpy, *arguments)["block=128"].reason
    assert (times_added(*arguments[1:]), warned()) == (1, [])


def test_when_nothing_runs_the_error_is_the_kernels_own_or_names_the_limit():
    @autotune(block=[32, 64], size=1)
    @cuda.jit
    def typo(x):
        x[0] = x.szie

    with pytest.raises(TypingError, match="szie"):
        typo(np.zeros(1))
    with pytest.raises(Unsupported, match="MAX_THREADS_PER_BLOCK is 1024"):
        saxpy_with(block=[2048, 4096])(*operands())


@pytest.mark.parametrize("on_host", [False, True])
def test_a_reference_takes_the_arguments_as_they_were_passed_and_never_wins(on_host):
    def on_numpy(a, x, y):
        y += a * x

    def on_numba(a, x, y, stream):
        y.copy_to_device(y.copy_to_host() + a * x.copy_to_host(), stream)

    reference = on_numpy if on_host else on_numba
    grid = lambda y, block: y.size // block  # noqa: E731
    saxpy = saxpy_with(block=[128, 32], size=None, grid=grid, reference=reference)
    a, x, y = operands(160)
    arguments = (a, x.copy_to_host(), y.copy_to_host()) if on_host else (a, x, y)
    saxpy(*arguments)
    assert saxpy.lookup(*arguments).winner == "saxpy[block=32]"
    assert statuses(saxpy, *arguments)["block=128"] == "wrong"
    np.testing.assert_array_equal(np.asarray(arguments[2]), random(160))


def test_the_options_of_tuned_see_the_kernels_own_arguments():
    tuner, seen = LocalTuner("shared"), []
    saxpy = saxpy_with(
        tuner=tuner,
        key=lambda a, x, y: y.size,
        read_only=["x"],
        inputs=lambda key, a, x, y: (np.float32(3), x, y),
        check=lambda key, got, want: not seen.append((key, got.inputs[0], len(want.inputs))),
    )
    a, x, y = operands()
    assert saxpy.tune(a, x, y).key == 300
    assert ({*seen}, saxpy.tuner, times_added(x, y)) == ({(300, 3, 3)}, tuner, 0)


def test_a_kernel_that_takes_a_pointer_runs_once_untuned(warned):
    @autotune(block=[1, 2], size=1)
    @cuda.jit("void(CPointer(float32))")
    def bump(pointer):
        if cuda.grid(1) == 0:
            pointer[0] += 1

    x = cuda.to_device(np.zeros(1, np.float32))
    bump(x.__cuda_array_interface__["data"][0])
    assert x.copy_to_host()[0] == 1 and "takes a pointer" in warned()[0]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"space": {"TIEL": [8]}}, ValueError, "nothing reads the axis 'TIEL'"),
        ({"space": {"x": [8]}}, ValueError, "name of an argument"),
        ({"size": lambda n: n}, TypeError, "`size` takes 'n', which is none of a, x, y, block"),
        ({"grid": 1}, TypeError, "and not both"),
        ({"read_only": ["z"]}, ValueError, "'z' is none of"),
        ({"mdoe": "off"}, ValueError, "mdoe"),
    ],
)
def test_a_mistake_is_named_when_the_kernel_is_decorated(options, error, words):
    with pytest.raises(error, match=words):
        saxpy_with(**options)


def test_a_mistake_in_a_launch_is_named():
    with pytest.raises(TypeError, match=r"goes above @cuda\.jit"):
        autotune(kernels.saxpy.py_func)
    with pytest.raises(TypeError, match=r"a `size` or a `grid`, or launch with \.forall"):
        autotune(kernels.saxpy)(*operands())
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'y'"):
        saxpy_with()(*operands()[1:])


@pytest.mark.slow
def test_what_a_worker_compiles_is_not_compiled_again(monkeypatch):
    monkeypatch.setattr("rudatune.tuning.processes.workers.WORK_PER_WORKER_SECONDS", 0)
    monkeypatch.setattr("rudatune.tuning.processes.workers.EVIDENCE_SECONDS", 0)
    matmul = autotune(
        space={"TILE": [2, 4, 8]}, block=lambda TILE: (TILE, TILE), size=lambda c: c.shape[::-1]
    )(kernels.matmul)
    dispatcher, workers, compiled_here = cuda.dispatcher.CUDADispatcher, [], []
    compile_here, run = dispatcher.compile, Workers.run

    def compile_after_the_worker(kernel, types):
        deadline = time.monotonic() + 120
        while not compiled_here and len(workers[0]._ended) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        compiled_here.append(kernel)
        return compile_here(kernel, types)

    monkeypatch.setattr(Workers, "run", lambda *args: workers.append(args[0]) or run(*args))
    monkeypatch.setattr(dispatcher, "compile", compile_after_the_worker)
    arguments = random(9, 9), random(9, 10), np.zeros((9, 10), np.float32)
    with configure(workers=2):
        matmul(*arguments)
    np.testing.assert_allclose(arguments[2], arguments[0] @ arguments[1], rtol=1e-5)
    assert (list(statuses(matmul, *arguments).values()), len(compiled_here)) == (["ok"] * 3, 1)


SCRIPT = """
    import sys, warnings
    import numpy as np
    from numba import cuda
    import rudatune.cuda

    warnings.simplefilter("ignore")
    TILE = 64

    @rudatune.cuda.autotune(space={"TILE": [64, 32]}, block=64, size=64, isolate="i" in sys.argv)
    @cuda.jit
    def reverse(x):
        held = cuda.shared.array(TILE, np.float32)
        held[cuda.threadIdx.x] = x[cuda.threadIdx.x]
        cuda.syncthreads()
        x[cuda.threadIdx.x] = later(held)

    @cuda.jit(device=True)
    def later(held):
        return held[63 - cuda.threadIdx.x]

    reverse(x := np.arange(64, dtype=np.float32))
    print(x[0], reverse.tuner.stats.tunings)
"""


@pytest.mark.slow
def test_isolate_survives_a_bad_tile_and_the_result_lasts_until_an_edit(run_emulated):
    edited = SCRIPT.replace("63 - cuda.threadIdx.x", "62 - cuda.threadIdx.x + 1")
    outputs = [run_emulated(source, "i").stdout for source in (SCRIPT, SCRIPT, edited)]
    assert outputs == ["63.0 1\n", "63.0 0\n", "63.0 1\n"]


@pytest.mark.slow
def test_under_numbas_simulator_the_first_configuration_runs(scripts):
    assert scripts.run(SCRIPT, env={"NUMBA_ENABLE_CUDASIM": "1"}) == "63.0 0"


@pytest.mark.parametrize(("name", "configurations"), [("block_size", 6), ("tiled_matmul", 3)])
def test_an_example_tunes_and_is_right(name, configurations, capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.count(" ok ") == configurations

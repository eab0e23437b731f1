"""The same programs under `triton.autotune` and the drop-in, with one configuration far slower."""

import inspect
import re
import traceback

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

from triton import Config  # noqa: E402
from triton.runtime.errors import OutOfResources  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

import rudatune.triton  # noqa: E402
from rudatune import configure  # noqa: E402
from tests.triton import kernels  # noqa: E402
from tests.triton.test_autotune import along, pytestmark, random  # noqa: E402, F401

PROGRAMS = []


def program(run):
    PROGRAMS.append(run)
    return run


@pytest.fixture(autouse=True)
def scripted_clocks(monkeypatch):
    """Both tuners take a launch's time to be the number of its blocks."""

    def time_of(self, call):
        BLOCKS_RUN.clear()
        call()
        return sum(BLOCKS_RUN) * 1e-3

    monkeypatch.setattr("rudatune.devices.cpu_stopwatch.CpuStopwatch.time", time_of)
    with configure(preset="fast", store="memory"):
        yield


BLOCKS_RUN = []


def over(n):
    def grid(meta):
        BLOCKS_RUN.append(along(n)(meta)[0])
        return (BLOCKS_RUN[-1],)

    return grid


def count_blocks(call, quantiles):
    BLOCKS_RUN.clear()
    call()
    return [float(sum(BLOCKS_RUN))] * len(quantiles)


def blocks(*sizes, **options):
    return [Config({"BLOCK": size}, **options) for size in sizes]


@program
def keys_of_values_and_dtypes(autotune):
    kernel, results = autotune(blocks(16, 64), ["n"])(kernels.double), []
    for n, dtype in (60, torch.float32), (60, torch.float16), (64, torch.float32):
        kernel[over(n)](random(n).to(dtype), y := torch.zeros(n, dtype=dtype), n=n)
        results.append(y.tolist())
    return kernel, results


@program
def resets_and_restores(autotune):
    options = {"reset_to_zero": ["out"], "restore_value": ["x"]}
    kernel, out = autotune(blocks(16, 64), ["n"], **options)(kernels.total), torch.ones(1)
    for _ in range(2):
        kernel[over(64)](torch.ones(64), out, 64)
    return kernel, out.item()


@program
def partial_sums(autotune):
    kernel, parts = autotune(blocks(8, 16, 32), [])(kernels.partial_sums), torch.empty(8)
    kernel[over(64)](torch.arange(64.0), parts, 64)
    return kernel, parts[: 64 // kernel.best_config.kwargs["BLOCK"]].tolist()


@program
def a_cache_filled_by_hand(autotune):
    kernel = autotune(blocks(16, 64), ["n"])(kernels.double)
    launch = lambda: kernel[over(64)](random(64), torch.zeros(64), 64)  # noqa: E731
    kernel.cache[64, "torch.float32", "torch.float32"] = Config({"BLOCK": 8})
    launch()
    chosen = [kernel.best_config]
    for change in (
        kernel.cache.clear,
        lambda: kernel.cache.update(dict.fromkeys(kernel.cache, kernel.configs[0])),
    ):
        change()
        launch()
        chosen.append(kernel.best_config)
    return kernel, chosen


@program
def a_cleared_cache_tunes_again(autotune):
    kernel, launches = autotune(blocks(16, 64), ["n"])(kernels.double), []
    for clears in False, False, True:
        if clears:
            kernel.cache.clear()
        launches.append([])
        kernel[lambda meta: launches[-1].append(1) or over(64)(meta)](*random(2, 64), 64)
    return kernel, [len(launches[0]) > 1, len(launches[2]) > 1]


@program
def assigned_hooks_and_configurations(autotune):
    kernel, calls = autotune(blocks(8, 16), ["n"])(kernels.double), set()
    kernel.configs = blocks(16, 32)
    kernel.pre_hook = lambda args, reset_only=False: calls.add(("pre", args["BLOCK"], reset_only))
    kernel.post_hook = lambda args, exception: calls.add(("post", args["BLOCK"], exception))
    kernel[over(64)](random(64), torch.zeros(64), 64)
    return kernel, calls


def last_only(configs, named_args, **kwargs):
    return configs[-1:]


@program
def pruned_to_one(autotune):
    if not hasattr(triton.knobs.autotuning, "listener"):
        pytest.skip("an older Triton times the one configuration too")
    prune = {"early_config_prune": last_only}
    kernel, out = autotune(blocks(64, 16), [], prune, ["out"])(kernels.total), torch.ones(1)
    kernel[over(64)](torch.ones(64), out, 64)
    return kernel, out.item()


@program
def a_view_as_the_base_of_its_storage(autotune):
    kernel = autotune(blocks(16, 64), [], restore_value=[])(kernels.double)
    x, y = random(2, 32), torch.zeros(2, 32)
    kernel[over(64)](x[0], y[0], 64)
    return kernel, y.tolist()


def set_shapes(args):
    args["source"].block_shape = args["target"].block_shape = [args["BLOCK"]]


@program
def descriptors(autotune):
    kernel = autotune(blocks(16, 32, pre_hook=set_shapes), [])(kernels.copy_tiles)
    x, y = random(64), torch.zeros(64)
    kernel[over(64)](*[TensorDescriptor.from_tensor(tensor, [1]) for tensor in (x, y)])
    return kernel, y.tolist()


def refuse_64(args):
    if args["BLOCK"] == 64:
        raise OutOfResources(2, 1, "shared memory")


@program
def a_configuration_that_does_not_fit(autotune):
    inner = triton.heuristics({"KIND": refuse_64})(kernels.increment)
    kernel, x = autotune(blocks(64, 16, 32), [], restore_value=["x"])(inner), torch.ones(64)
    kernel[over(64)](x, 64)
    return kernel, x.tolist()


class TakesAnyArguments(triton.KernelInterface):
    """A kernel `(x, *args, BLOCK)`, which Triton compiles but its interpreter cannot run."""

    @staticmethod
    def fn(x, *args, BLOCK): ...

    def __init__(self):
        self.arg_names = ["x", "args", "BLOCK"]

    def run(self, x, *args, grid, warmup, BLOCK, **options):
        for y in args:
            kernels.double[grid](x, y, 64, BLOCK=BLOCK)


@program
def any_number_of_arguments(autotune):
    kernel, outputs = autotune(blocks(16, 64), [])(TakesAnyArguments()), torch.zeros(4, 64)
    kernel[over(64)](random(64), *outputs)
    return kernel, outputs.tolist()


def public_attributes(kernel):
    """Without what differs between any two runs: the times, and functions made for each kernel."""
    found = {name: value for name, value in vars(kernel).items() if not name.startswith("_")}
    for name in "tuner", "do_bench":
        found.pop(name, None)
    found |= {name: callable(found[name]) for name in ("pre_hook", "post_hook")}
    found["fn"], found["do_bench"] = type(found["fn"]), kernel.do_bench
    if "bench_time" in found:
        found["bench_time"] = 0 < found["bench_time"] < 60
        timings = found["configs_timings"]
        found["configs_timings"] = {
            c: [round(min(t, 1e9)) for t in ts] for c, ts in timings.items()
        }
    return found


def tritons(*args, **kwargs):
    return triton.autotune(*args, do_bench=count_blocks, **kwargs)


def ours(*args, **kwargs):
    return rudatune.triton.autotune(*args, do_bench=count_blocks, **kwargs)


@pytest.mark.parametrize("run", PROGRAMS, ids=lambda run: run.__name__)
def test_a_program_gives_the_same_results_and_attributes(run, warned):
    (their_kernel, want), (our_kernel, got) = run(tritons), run(ours)
    assert got == want
    assert public_attributes(our_kernel) == public_attributes(their_kernel)
    assert warned() == []


def test_it_takes_tritons_arguments_in_tritons_order():
    theirs, own = (
        inspect.signature(f).parameters for f in (triton.autotune, rudatune.triton.autotune)
    )
    assert [(p.name, p.default) for p in list(own.values())[: len(theirs)]] == [
        (p.name, p.default) for p in theirs.values()
    ]


def test_the_same_lines_are_printed_on_request(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_PRINT_AUTOTUNING", "1")
    printed = []
    for autotune in tritons, ours:
        resets_and_restores(autotune)
        printed.append(re.sub(r"after [\d.]+s", "", capsys.readouterr().out))
    assert printed[0] == printed[1] != ""


@pytest.mark.parametrize("mistake", ["in the kernel", "too large"])
def test_an_error_of_every_configuration_is_the_same_error_from_the_same_line(mistake):
    def fail(args):
        raise OutOfResources(2, 1, "threads") if mistake == "too large" else KeyError("typo")

    raised = []
    for autotune in tritons, ours:
        kernel = autotune(blocks(16, 32), [])(triton.heuristics({"KIND": fail})(kernels.increment))
        with pytest.raises((KeyError, OutOfResources)) as caught:
            kernel[over(8)](torch.ones(8), 8)
        raised.append((caught.type, traceback.extract_tb(caught.tb)[-1]))
    assert raised[0] == raised[1]

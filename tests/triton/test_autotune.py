"""The kernels run on Triton's interpreter, which tests/conftest.py turns on."""

import sys

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

from triton import Config, cdiv  # noqa: E402
from triton.runtime.errors import OutOfResources  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from rudatune import NotTuned, TuningError, configure  # noqa: E402
from rudatune.testing import each_candidate  # noqa: E402
from rudatune.triton import autotune  # noqa: E402
from tests.triton import kernels  # noqa: E402

# Triton's interpreter takes integers from arrays of one element.
pytestmark = pytest.mark.filterwarnings("ignore:Conversion of an array:DeprecationWarning")

BLOCKS = [Config({"BLOCK": 32}), Config({"BLOCK": 64}, num_warps=8)]


@pytest.fixture(autouse=True)
def quick_races():
    with configure(preset="fast"):
        yield


def along(n):
    return lambda meta: (cdiv(n, meta["BLOCK"]),)


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def statuses(cli):
    """Of the one stored decision, in the order of the trials."""
    (decision,) = cli("show", "--json").json["decisions"]
    return [trial["status"] for trial in decision["trials"]]


def multiply(kernel, m, n, k):
    a, b, c = random(m, k), random(k, n), torch.empty(m, n)
    kernel[lambda meta: (cdiv(m, meta["BLOCK"]), cdiv(n, meta["BLOCK"]))](a, b, c, m, n, K=k)
    torch.testing.assert_close(c, a @ b)


def tiles(*depths):
    return [Config({"BLOCK": 16, "BLOCK_K": depth}) for depth in depths]


def test_a_matmul_is_pruned_for_each_key_and_pruned_configurations_never_run(cli, warned):
    asked = []

    def divisors(configs, named_args, **kwargs):
        asked.append((named_args["M"], kwargs["K"]))
        return [config for config in configs if kwargs["K"] % config.kwargs["BLOCK_K"] == 0]

    prune = {"early_config_prune": divisors}
    kernel = autotune(tiles(64, 32, 16), ["M", "N", "K"], prune)(kernels.matmul)
    for _ in range(2):
        multiply(kernel, 20, 17, 32)
    assert statuses(cli) == ["ok", "ok"]
    assert "Key(M=20, N=17, K=32, a='float32', b='float32', c='float32')" in cli("show").out
    multiply(kernel, 20, 17, 48)
    assert kernel.best_config == tiles(16)[0]
    assert (asked, kernel.tuner.stats.tunings, warned()) == ([(20, 32), (20, 48)], 1, [])


def test_a_performance_model_keeps_its_best_and_its_first_answers_untuned(cli):
    prune = {"perf_model": lambda BLOCK_K, **others: -BLOCK_K, "top_k": 2}
    kernel = autotune(tiles(16, 32, 64), ["K"], prune)(kernels.matmul)
    with configure(mode="off"):
        multiply(kernel, 16, 16, 64)
    assert kernel.best_config.kwargs["BLOCK_K"] == 64
    multiply(kernel, 16, 16, 64)
    assert statuses(cli) == ["ok", "ok"]


def test_pruning_may_make_configurations_of_its_own():
    prune = {"early_config_prune": lambda configs, named_args, K, **launch: tiles(K, K)}
    kernel = autotune(tiles(64, 128), ["K"], prune)(kernels.matmul)
    multiply(kernel, 16, 16, 16)
    assert kernel.best_config == tiles(16)[0]


def test_a_wrong_configuration_never_runs_for_the_caller(cli, warned):
    kernel = autotune(tiles(16, 32), ["K"])(kernels.matmul)
    multiply(kernel, 16, 16, 48)
    assert (statuses(cli), kernel.best_config) == (["ok", "wrong"], tiles(16)[0])
    assert "inputs[0]['c']" in warned()[0]


@pytest.mark.parametrize("mode", ["tune", "off"])
def test_a_reference_checks_every_configuration_and_never_answers(mode, cli):
    def product(a, b, c, M, N, K):
        torch.mm(a, b, out=c)

    depths = (32, 16) if mode == "tune" else (16, 32)
    kernel = autotune(tiles(*depths), ["K"], reference=product, mode=mode)(kernels.matmul)
    multiply(kernel, 16, 16, 48)
    assert kernel.best_config == tiles(16)[0]
    if mode == "tune":
        assert statuses(cli) == ["unsupported", "wrong", "ok"]
        with pytest.raises(TuningError, match=r"BLOCK_K=32.*: wrong"):
            multiply(autotune(tiles(32), ["K"], reference=product)(kernels.matmul), 16, 16, 40)


@pytest.mark.parametrize("heuristics_first", [False, True])
def test_a_softmax_works_under_and_over_heuristics(heuristics_first, cli):
    decorators = [
        triton.heuristics({"WIDTH": lambda args: triton.next_power_of_2(args["width"])}),
        autotune([Config({"ROWS": 2}), Config({"ROWS": 8})], ["width"]),
    ]
    inner, outer = decorators[:: -1 if heuristics_first else 1]
    x, y = random(7, 13), torch.empty(7, 13)
    outer(inner(kernels.softmax))[lambda meta: (cdiv(7, meta["ROWS"]),)](x, y, 7, 13)
    torch.testing.assert_close(y, x.softmax(1))
    assert statuses(cli) == ["ok", "ok"]


@pytest.mark.parametrize(
    "options",
    [
        {"reset_to_zero": ["out"]},
        {"restore_value": ["out"]},
        {"pre_hook": lambda args, reset_only=False: args["out"].fill_(args["n"])},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_atomic_reduction_gives_what_it_gives_under_triton_cold_and_warm(options):
    def launch_twice(kernel):
        x, out, sums = torch.arange(100.0), torch.full((1,), 7.0), []
        for _ in range(2):
            kernel[along(100)](x, out, 100)
            sums.append(out.item())
        return sums

    def run_once(call, quantiles):
        call()
        return [1.0] * len(quantiles)

    theirs = triton.autotune(BLOCKS, ["n"], do_bench=run_once, **options)(kernels.total)
    cold, warm = (autotune(BLOCKS, ["n"], **options)(kernels.total) for _ in range(2))
    assert launch_twice(cold) == launch_twice(warm) == launch_twice(theirs)
    assert (cold.tuner.stats.tunings, warm.tuner.stats.tunings) == (1, 0)
    assert cold.cache.keys() == theirs.cache.keys()


def test_a_kernel_that_writes_in_place_needs_no_restore_value():
    x = torch.ones(50)
    autotune(BLOCKS, ["n"])(kernels.increment)[along(50)](x=x, n=50, STEP=3)
    assert x.tolist() == [4] * 50


def test_hooks_that_restore_are_paired_and_hide_no_wrong_configuration(cli):
    saved = []

    def save(args, reset_only=False):
        saved.extend([] if reset_only else [args["x"].clone()])

    def restore(args, exception):
        args["x"].copy_(saved.pop())

    configs = [Config({"BLOCK": block, "STEP": step}) for block, step in [(8, 1), (8, 2), (7, 1)]]
    x = torch.ones(8)
    autotune(configs, [], pre_hook=save, post_hook=restore)(kernels.increment)[(1,)](x, 8)
    assert (x.tolist(), saved, statuses(cli)) == ([2] * 8, [], ["ok", "wrong", "failed"])


def test_a_configurations_own_hook_runs_before_every_launch(cli):
    hooks = [lambda args: args["out"].zero_(), lambda args: args["out"].fill_(0)]
    configs = [Config({"BLOCK": 32}, pre_hook=hook) for hook in [*hooks, hooks[0]]]
    kernel, out = autotune(configs, ["n"])(kernels.total), torch.ones(1)
    for _ in range(2):
        kernel[along(10)](torch.ones(10), out, 10)
    assert (out.item(), statuses(cli)) == (10, ["ok", "ok"])


def test_scratch_may_differ_between_configurations(cli):
    kernel = autotune(BLOCKS, ["n"], scratch=["parts"])(kernels.total_in_parts)
    out, parts = torch.zeros(1), torch.zeros(4)
    kernel[along(100)](torch.ones(100), out, parts, 100)
    assert (out.item(), parts.sum(), statuses(cli)) == (100, 100, ["ok", "ok"])


def test_descriptors_may_take_their_block_shape_from_the_configuration(cli):
    def set_shapes(args):
        args["source"].block_shape = args["target"].block_shape = [args["BLOCK"]]

    configs = [Config({"BLOCK": block}, pre_hook=set_shapes) for block in (16, 32)]
    x, y = random(64), torch.zeros(64)
    descriptors = [TensorDescriptor.from_tensor(tensor, [1]) for tensor in (x, y)]
    autotune(configs, [])(kernels.copy_tiles)[along(64)](*descriptors)
    assert torch.equal(x, y) and statuses(cli) == ["ok", "ok"]


def test_a_reinterpreted_tensor_sees_one_launch(cli):
    x = torch.ones(40, dtype=torch.int32)
    wrapped = triton.reinterpret(x, triton.language.uint32)
    autotune(BLOCKS, ["n"])(kernels.increment)[along(40)](wrapped, 40)
    assert (x.tolist(), statuses(cli)) == ([2] * 40, ["ok", "ok"])


def test_the_key_may_hold_tritons_own_values():
    kernel, language = autotune(BLOCKS, ["KIND"])(kernels.increment), triton.language
    for kind in (language.float16, language.constexpr(3), kernels.total, language.float16):
        kernel[(1,)](torch.ones(8), 8, KIND=kind)
    assert kernel.tuner.stats.tunings == 3


def test_too_few_resources_is_a_refusal_and_no_warning(cli, warned):
    def fits(args):
        if args["BLOCK"] == 32:
            raise OutOfResources(2, 1, "shared memory")

    kernel = autotune(BLOCKS, ["n"])(triton.heuristics({"KIND": fits})(kernels.increment))
    kernel[along(8)](torch.ones(8), 8)
    assert (statuses(cli), warned()) == (["unsupported", "ok"], [])


def test_the_modes_and_each_candidate_work():
    kernel = autotune(BLOCKS, ["n"], mode="strict")(kernels.total)

    def call():
        kernel[along(100)](torch.ones(100), out := torch.zeros(1), 100)
        return out.item(), kernel.best_config

    with pytest.raises(NotTuned):
        call()
    assert [result for _, result in each_candidate(call)] == [(100, each) for each in BLOCKS]


def test_one_configuration_and_a_warm_up_tune_nothing():
    x, single = torch.ones(8), autotune(BLOCKS[:1], ["n"])(kernels.increment)
    single[(1,)](x, 8)
    several = autotune(BLOCKS, ["n"])(kernels.increment)
    several.run(x, 8, grid=(1,), warmup=True)
    assert (x[0], single.best_config) == (2, BLOCKS[0])
    assert single.tuner.stats.tunings == several.tuner.stats.tunings == 0


def test_mistakes_are_named():
    kernel, x = autotune(BLOCKS, ["n"])(kernels.total), torch.ones(8)
    with pytest.raises(ValueError, match="BLOCK: set by the configurations, and also in the call"):
        kernel[(1,)](x, x, 8, BLOCK=8)
    with pytest.raises(TypeError, match="one of its arguments twice"):
        kernel[(1,)](x, x, 8, n=8)
    with pytest.raises(TypeError, match=r"goes above @triton\.jit"):
        autotune(BLOCKS, ["n"])(len)
    with pytest.raises(ValueError, match="scratch names 'work'"):
        autotune(BLOCKS, ["n"], scratch=["work"])(kernels.total)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_with_isolate_a_wild_read_costs_only_its_configuration(cli, monkeypatch):
    monkeypatch.delattr("os.fork")  # as on a GPU, the kernel has to reach the child by its name
    x, y = random(8), torch.zeros(8)
    kernels.far_reader[(1,)](x, y)
    assert torch.equal(x, y) and statuses(cli) == ["ok", "failed"]


SCRIPT = """
import torch, triton, triton.language as tl, rudatune.triton

STEP = tl.constexpr(1)

@triton.jit
def bump(value):
    return value + STEP

@rudatune.triton.autotune([triton.Config({"BLOCK": b}) for b in (8, 16)], key=["n"], preset="fast")
@triton.heuristics({"SCALE": lambda args: 3})
@triton.jit
def kernel(x, n, BLOCK: tl.constexpr, SCALE: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, bump(tl.load(x + at, at < n)) * SCALE, at < n)

kernel[(1,)](torch.ones(8), 8)
print(kernel.tuner.stats.tunings)
"""


@pytest.mark.slow
def test_a_result_lasts_until_the_kernel_or_what_it_reaches_is_edited(scripts):
    source = SCRIPT
    assert [scripts.run(source), scripts.run(source)] == ["1", "0"]
    for old in (") * SCALE", "value + STEP", "constexpr(1", "args: 3"):
        source = source.replace(old, old + " + 1")
        assert scripts.run(source) == "1", old

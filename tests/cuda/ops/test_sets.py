"""The sets and their heuristics, for devices of real sizes. No kernel runs here."""

import itertools
import pickle

import attrs
import pytest

from rudatune import Unsupported, configure, get_device
from rudatune.kernels.cuda import compiler
from rudatune.kernels.cuda.depthwise import STRIPS
from rudatune.kernels.cuda.gemm.catalog import TILES, gemm_config
from rudatune.kernels.cuda.gemm.conv_plans import plan_conv
from rudatune.kernels.cuda.plans import MAX_WORKSPACE_BYTES
from rudatune.kernels.tasks import ITEMSIZE, Layout
from rudatune.ops.cuda import candidates, conv_tunables, matmul_tunables
from rudatune.ops.cuda.heuristics import HEURISTICS
from rudatune.ops.cuda.matrix_product import gemm_pool
from rudatune.ops.keys import key_of_conv, key_of_matmul
from tests.answers import DTYPES, SCENARIOS, problem
from tests.benchmarks.cuda_waves import GOAL, first_ranked
from tests.cuda.kernels.machine_code import device, gpu
from tests.cuda.kernels.running import (
    PASSES,
    conv_task,
    dense_layout,
    dtype_options,
    matmul_task,
    plan_for,
)

LAYER = problem((28, 28), (128, 128), 3, padding=1, batch=64)


def product(m, n, k, precision="float16", a_order="C", b_order="C"):
    size = ITEMSIZE[dtype_options(precision)["dtype"]]

    def layout(rows, columns, order="C"):
        by_columns = Layout((rows, columns), (size, rows * size), 4)
        return dense_layout((rows, columns), size) if order == "C" else by_columns

    return matmul_task(layout(m, k, a_order), layout(k, n, b_order), layout(m, n), precision)


def guesses(tunables, key):
    return tunables._spec.heuristic(key, list(tunables._spec))


def conv_guesses(conv_pass, conv, precision="float16", arch=90):
    task = conv_task(conv_pass, conv, precision)
    return guesses(conv_tunables(device(arch), conv_pass, task.tf32), key_of_conv(task))


def plan_of(tunable, task, arch=90):
    name, meta = tunable.name.partition("[")[0], tunable.meta
    tiles = [tile for tile in TILES.get(name, ()) if attrs.asdict(tile).items() <= meta.items()]
    choice = tiles[0] if tiles else meta.get("strip") or meta.get("rows")
    return plan_for(name, task, gpu(arch), choice)


def test_the_sets_have_names_of_their_own_and_start_with_the_fallback():
    sets = [matmul_tunables(device(90), tf32) for tf32 in (False, True)]
    sets += [conv_tunables(device(90), each, tf32) for each in PASSES for tf32 in (False, True)]
    assert len({tunables.name for tunables in sets}) == len(sets)
    assert {tunables._spec.reference.name for tunables in sets} == {"fallback"}


def test_the_sets_are_only_for_cuda_devices():
    with pytest.raises(ValueError, match="CUDA device, not on cpu"):
        matmul_tunables(get_device("cpu"))


@pytest.mark.parametrize("arch", [75, 86, 90])
def test_the_heuristic_offers_at_most_seven_and_none_that_would_refuse(arch):
    layers = [LAYER, *(SCENARIOS[label] for label in ("stem", "two groups", "depthwise"))]
    for conv_pass, conv, precision in itertools.product(PASSES, layers, DTYPES):
        offered = conv_guesses(conv_pass, conv, precision, arch)
        assert 1 <= len(offered) <= 7
        for tunable in offered:
            assert plan_of(tunable, conv_task(conv_pass, conv, precision), arch).launches


@pytest.mark.parametrize(
    ("arch", "precision", "method"),
    [
        (75, "float16", "simple_sync_mma"),
        (80, "float16", "simple_async_mma"),
        (90, "float16", "simple_tma_wgmma"),
        (80, "tf32", "simple_async_mma"),
        (80, "float32", "simple_async_fma"),
    ],
)
def test_a_large_layer_gets_a_large_tile_of_the_best_method(arch, precision, method):
    first = conv_guesses("dgrad", LAYER, precision, arch)[0]
    assert first.name.startswith(method)
    assert first.meta["m"] * first.meta["n"] >= 128 * 64


def test_on_sm_90_no_place_goes_to_a_sync_or_cmma_kernel():
    for conv_pass, precision in itertools.product(PASSES, ("float16", "tf32", "float32")):
        names = [each.name for each in conv_guesses(conv_pass, LAYER, precision)]
        assert not [name for name in names if "_sync" in name or "cmma" in name]


@pytest.mark.parametrize("arch", [80, 90])
def test_a_memory_bound_1x1_layer_is_offered_a_small_tile(arch):
    offered = conv_guesses("forward", problem((56, 56), (64, 256), 1, batch=64), arch=arch)
    assert min(each.meta["m"] * each.meta["n"] for each in offered) <= 64 * 64


@pytest.mark.parametrize("batch", [1, 64])
def test_the_first_ranked_plans_of_resnet_fill_their_waves(batch):
    for conv_pass in PASSES:
        for layer, _, _, fill, _ in first_ranked(device(90, 132), conv_pass, "float16", batch):
            assert fill >= GOAL, f"{layer}, {conv_pass}"


def test_few_channels_get_a_narrow_tile_and_depthwise_layers_the_direct_kernel():
    stem = problem((224, 224), (3, 64), 7, stride=2, padding=3, batch=32)
    assert conv_guesses("dgrad", stem)[0].meta["n"] == 16
    for conv_pass in PASSES:
        depthwise = problem((56, 56), (144, 144), 3, padding=1, groups=144)
        assert all(each.name.startswith("depthwise") for each in conv_guesses(conv_pass, depthwise))
        pairs = problem((56, 56), (144, 144), 3, padding=1, groups=72)
        assert all(each.name.startswith("simple") for each in conv_guesses(conv_pass, pairs))


def test_matmul_asks_cublas_first_and_the_skinny_kernel_for_few_rows_or_columns():
    tunables = matmul_tunables(device(90))
    for m, n, second in [
        (1, 4096, "skinny[rows=1]"),
        (4096, 3, "skinny[rows=4]"),
        (999, 999, "simple"),
    ]:
        names = [each.name for each in guesses(tunables, key_of_matmul(product(m, n, 4096)))]
        assert len(names) == 8
        assert names[0] == "cublas"
        assert names[1].startswith(second)


def test_prepare_survives_pickling_and_compiles_the_kernel_that_the_plan_launches(monkeypatch):
    compiled = []
    monkeypatch.setattr(candidates, "cached_cubin", lambda variant, _: compiled.append(variant))
    cases = [
        (conv_tunables(device(90), each), conv_task(each, conv, "float16"), key_of_conv)
        for each in PASSES
        for conv in (LAYER, SCENARIOS["depthwise"])
    ] + [
        (matmul_tunables(device(90)), product(m, n, 64, "float16", *orders), key_of_matmul)
        for m, n in [(1, 64), (64, 1), (4, 64), (64, 4), (64, 64)]
        for orders in ("CC", "CF", "FC", "FF")
    ]
    for tunables, task, key_of in cases:
        for tunable in [tunables._spec.reference, *guesses(tunables, key_of(task))]:
            if tunable.name != "cublas":
                pickle.loads(pickle.dumps(tunable.prepare))(key_of(task))
                assert compiled.pop() in [each.variant for each in plan_of(tunable, task).launches]


def test_prepare_fills_the_disk_cache_and_is_quiet_about_a_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "compile_cubin", lambda _: compiler.Cubin("entry", b"code"))
    spec = conv_tunables(device(75), "dgrad")._spec
    with configure(cache_dir=tmp_path):
        for tunable in spec:
            tunable.prepare(key_of_conv(conv_task("dgrad", LAYER, "float32")))
    assert len(list(tmp_path.rglob("*.cubin"))) == 1 + len(TILES["simple_sync_fma"]) + len(STRIPS)


@pytest.mark.parametrize(
    ("arch", "name", "precision", "reason"),
    [
        (75, "simple_async_mma", "float16", "cp.async needs sm_80, and the device is sm_75"),
        (80, "simple_tma_mma", "float16", "TMA needs sm_90, and the device is sm_80"),
        (75, "simple_sync_mma", "bfloat16", "tensor cores take bfloat16 from sm_80"),
        (90, "simple_async_mma", "float32", "the call has tf32=False"),
        (90, "simple_async_cmma", "float64", "do not take float64"),
        (90, "depthwise", "float16", "one input channel in each group, not 128"),
    ],
)
def test_a_refusal_gives_the_true_reason(arch, name, precision, reason):
    with pytest.raises(Unsupported, match=reason):
        plan_for(name, conv_task("dgrad", LAYER, precision), gpu(arch))


def test_a_tile_refuses_a_device_with_too_little_shared_memory():
    config = gemm_config("simple_tma_mma", TILES["simple_tma_mma"][0])
    with pytest.raises(Unsupported, match="bytes of shared memory"):
        plan_conv(gpu(120), config, conv_task("dgrad", LAYER, "float16"))


@pytest.mark.parametrize("conv_pass", PASSES)
def test_beyond_2_to_the_31_elements_only_the_fallback_runs_and_it_needs_no_workspace(conv_pass):
    huge = problem((2048, 2048), (8, 8), 3, padding=1, groups=8, batch=70)
    task = conv_task(conv_pass, huge, "float16")
    for name in ["depthwise", *TILES]:
        with pytest.raises(Unsupported, match="32 bits"):
            plan_for(name, task, gpu(90))
    assert plan_for("fallback", task, gpu(90)).workspace_bytes == 0


def test_ten_times_the_batch_takes_at_most_ten_times_the_workspace():
    for conv_pass in PASSES:
        small, large = (
            plan_for(
                "simple_async_mma",
                conv_task(conv_pass, problem((224, 224), (3, 64), 7, 2, 3, batch=n), "float16"),
                gpu(90),
            ).workspace_bytes
            for n in (8, 80)
        )
        assert 0 < large <= min(10 * small, MAX_WORKSPACE_BYTES)


def test_a_thousand_shapes_leave_no_growing_cache_of_plans():
    tunable = conv_tunables(device(75), "dgrad")._spec.find("depthwise[strip=2]")
    for size in range(1, 1001):
        task = conv_task("dgrad", problem((size,), (8, 8), 1), "float16")
        with pytest.raises(Unsupported):
            tunable.fn(None, None, None, None, task, 0)
    assert candidates._enqueuer.cache_info().currsize <= 512


def test_the_pool_has_twenty_configurations_in_four_categories():
    pool = gemm_pool(device(80))
    assert len([each for each in pool if "float16" in each.meta["precisions"]]) >= 20
    assert {each.meta["category"] for each in pool} == {"compute", "balanced", "memory", "latency"}
    assert all(each.meta["min_size"] < each.meta["max_size"] for each in pool)


@pytest.mark.parametrize("arch", [75, 90])
def test_each_ready_heuristic_keeps_to_its_category_and_to_what_runs(arch):
    pool = gemm_pool(device(arch))
    for precision, (strategy, heuristic) in itertools.product(DTYPES, HEURISTICS.items()):
        task = product(2048, 2048, 2048, precision)
        chosen = heuristic(key_of_matmul(task), pool)
        assert chosen
        assert all(plan_of(each, task, arch).launches for each in chosen)
        if strategy != "size" and precision != "float64":  # large tiles refuse float64
            assert chosen[0].meta["category"] == strategy


def test_the_heuristic_by_size_grows_its_tile_with_the_problem():
    pool = gemm_pool(device(80))
    areas = []
    for side in (32, 700, 4096):
        meta = HEURISTICS["size"](key_of_matmul(product(side, side, 512)), pool)[0].meta
        assert meta["min_size"] <= side * side <= meta["max_size"]
        areas.append(meta["m"] * meta["n"])
    assert areas[0] < areas[1] < areas[2]

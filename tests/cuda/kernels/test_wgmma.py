"""Every variant of `simple_tma_wgmma`: its results, its barriers and its machine code."""

import functools
import itertools

import pytest

from rudatune import configure
from rudatune.errors import Unsupported
from rudatune.kernels.cuda import compiler, instructions
from rudatune.kernels.cuda.gemm.catalog import TILES, gemm_config
from rudatune.kernels.cuda.gemm.conv_plans import conv_variant
from rudatune.kernels.cuda.gemm.matmul_plans import matmul_variant
from rudatune.kernels.cuda.launcher import Launcher
from tests.answers import SCENARIOS, VOLUMES, problem
from tests.cuda.kernels import machine_code, running
from tests.cuda.kernels.running import PASSES, conv_task, plan_for, require_arch, slow_unless
from tests.cuda.kernels.test_convolutions import check as check_conv
from tests.cuda.kernels.test_matmuls import check as check_matmul
from tests.cuda.kernels.test_matmuls import matrices

NAME = "simple_tma_wgmma"
PRECISIONS = ("float16", "bfloat16")
# In each pass: several tiles of any size, ragged edges, and steps that wrap around the stages.
LARGE = {"large": problem((13, 13), (264, 264), (1, 2), batch=2)}
ONE_MULTIPROCESSOR = machine_code.gpu(90, multiprocessors=1)  # so that no sum is split


def label(value):
    return f"{value.m}x{value.n}" if hasattr(value, "m") else None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tile", "conv_pass", "precision"),
    list(itertools.product(TILES[NAME], PASSES, PRECISIONS)),
    ids=label,
)
def test_every_convolution_variant_matches_float64_in_every_scenario(tile, conv_pass, precision):
    check_conv(NAME, conv_pass, precision, SCENARIOS | VOLUMES, choice=tile)
    check_conv(NAME, conv_pass, precision, LARGE, choice=tile, gpu=ONE_MULTIPROCESSOR)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tile", "precision"), list(itertools.product(TILES[NAME], PRECISIONS)), ids=label
)
def test_every_matmul_variant_matches_float64(tile, precision):
    for orders, sizes in itertools.product(("CC", "CF", "FC", "FF"), [(136, 264, 600), (3, 67, 5)]):
        operands = matrices(*sizes, precision, orders)
        check_matmul(NAME, precision, *operands, choice=tile, gpu=ONE_MULTIPROCESSOR)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("instruction", "broken"),
    [
        ("wgmma_wait", lambda real: lambda pending: real(2 * pending)),  # releases a stage early
        ("sync_threads", lambda real: lambda count: None),
    ],
)
def test_the_emulator_would_notice_a_mistake_in_the_schedule(
    emulated, monkeypatch, tmp_path, instruction, broken
):
    require_arch(NAME, "float16")
    monkeypatch.setattr(instructions, instruction, broken(getattr(instructions, instruction)))
    monkeypatch.setattr(running, "launcher", functools.cache(lambda: Launcher(0)))
    operands, tile = matrices(128, 64, 600, "float16"), TILES[NAME][0]
    with configure(cache_dir=tmp_path), pytest.raises(RuntimeError):
        check_matmul(NAME, "float16", *operands, choice=tile, gpu=ONE_MULTIPROCESSOR)
    assert {fault.kind for fault in emulated.recover()} <= {"race", "missing wait"}


@pytest.mark.parametrize(
    ("tile", "operation"),
    [
        slow_unless((tile, operation) == (TILES[NAME][0], "forward"), tile, operation)
        for tile, operation in itertools.product(TILES[NAME], (*PASSES, "matmul"))
    ],
    ids=label,
)
def test_hgmma_is_not_serialised_and_nothing_spills(tile, operation):
    if machine_code.disassembler() is None:
        pytest.skip("nvdisasm is not installed: pip install nvidia-cuda-nvdisasm")
    gpu, config = machine_code.gpu(90), gemm_config(NAME, tile)
    if operation == "matmul":
        variant = matmul_variant(gpu, config, (True, False), "bfloat16", tf32=False)
    else:
        variant = conv_variant(gpu, config, operation, 2, "float16", tf32=False)
    cubin = compiler.compile_cubin(variant).image
    assert machine_code.resources(cubin).stack_bytes == 0

    loop = machine_code.main_loop(cubin, "HGMMA")
    assert machine_code.count(loop, "HGMMA") == 4 * tile.m // (16 * tile.warps)
    # Serialised, each HGMMA would be followed by a wait for all of them: `gsb0, 0x0`.
    assert [line for line in loop if "DEPBAR" in line] == ["WARPGROUP.DEPBAR.LE gsb0, 0x1"]
    assert machine_code.count(loop, "BAR", "LDS", "LDG") == 0


@pytest.mark.parametrize("arch", [75, 80, 86, 89, 100, 120])
def test_other_architectures_refuse_with_the_reason(arch):
    for conv_pass, tile in itertools.product(PASSES, TILES[NAME]):
        task = conv_task(conv_pass, SCENARIOS["ragged tiles"], "float16")
        with pytest.raises(Unsupported, match=f"only on sm_90, and the device is sm_{arch}"):
            plan_for(NAME, task, machine_code.gpu(arch), tile)


@pytest.mark.parametrize("precision", ["tf32", "float32", "float64"])
def test_wider_types_are_refused_with_the_reason(precision):
    task = conv_task("forward", SCENARIOS["ragged tiles"], precision)
    with pytest.raises(Unsupported, match="take float16 and bfloat16"):
        plan_for(NAME, task, machine_code.gpu(90))

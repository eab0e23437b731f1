"""What the assembler makes of the kernels. `tests.benchmarks.cuda_variants` covers every one."""

import contextlib

import pytest

from rudatune import Unsupported
from rudatune.kernels.cuda import compiler
from rudatune.kernels.cuda.gemm.catalog import TILES, gemm_config
from rudatune.kernels.cuda.gemm.conv_plans import conv_variant
from rudatune.kernels.cuda.gemm.matmul_plans import matmul_variant
from tests.cuda.kernels import machine_code
from tests.cuda.kernels.main_loops import loop_bank_conflicts, variant_of
from tests.cuda.kernels.running import launcher, usual_tile


@pytest.mark.parametrize(("operation", "limit"), [("dgrad", 3.0), ("matmul", 2.48)])
def test_the_main_loop_is_lean(operation, limit):
    if machine_code.disassembler() is None:
        pytest.skip("nvdisasm is not installed: pip install nvidia-cuda-nvdisasm")
    cubin = compiler.compile_cubin(variant_of(operation, 80)).image
    loop = machine_code.main_loop(cubin)
    assert machine_code.resources(cubin).stack_bytes == 0
    assert machine_code.per_hmma(loop) <= limit
    assert machine_code.divisions(loop) == 0
    assert list(map(machine_code.moves_16_bytes, machine_code.global_accesses(loop))) == [True] * 8


@pytest.mark.parametrize("operation", ["dgrad", "matmul"])
@pytest.mark.slow
def test_the_main_loop_has_no_bank_conflicts(emulated, operation):
    if launcher().gpu.arch < 80:
        pytest.skip("cp.async needs sm_80")
    assert loop_bank_conflicts(operation) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("name", "per_hmma"), [("simple_tma_mma", 0), ("simple_async_mma", 1)])
def test_on_sm_90_rounding_to_tf32_takes_one_instruction_for_each_value_and_with_tma_none(
    name, per_hmma
):
    if machine_code.disassembler() is None:
        pytest.skip("nvdisasm is not installed: pip install nvidia-cuda-nvdisasm")
    tile = next(tile for tile in TILES[name] if (tile.m, tile.n) == (128, 128))
    config = gemm_config(name, tile)
    variant = matmul_variant(machine_code.gpu(90), config, (True, True), "float32", tf32=True)
    loop = machine_code.main_loop(compiler.compile_cubin(variant).image)
    assert machine_code.count(loop, "F2F", "FSETP") == per_hmma * machine_code.count(loop, "HMMA")


@pytest.mark.parametrize("arch", [100, 120])
@pytest.mark.slow
def test_tma_compiles_with_no_stack_for_devices_that_the_emulator_lacks(arch):
    config = gemm_config("simple_tma_mma", usual_tile("simple_tma_mma"))
    variant = conv_variant(machine_code.gpu(arch), config, "dgrad", 2, "float16", tf32=False)
    assert machine_code.resources(compiler.compile_cubin(variant).image).stack_bytes == 0


def test_the_wgrad_tile_that_would_spill_its_taps_is_refused():
    config = gemm_config("simple_tma_mma", max(TILES["simple_tma_mma"], key=lambda tile: tile.n))
    assert conv_variant(machine_code.gpu(90), config, "wgrad", 2, "float16", tf32=False)
    with pytest.raises(Unsupported, match="registers"):
        conv_variant(machine_code.gpu(90), config, "wgrad", 2, "float32", tf32=True)


@pytest.mark.slow
def test_no_tma_tile_spills_the_phases_of_three_axes():
    stacks = []
    for tile in TILES["simple_tma_mma"]:
        config = gemm_config("simple_tma_mma", tile)
        with contextlib.suppress(Unsupported):
            variant = conv_variant(machine_code.gpu(90), config, "dgrad", 3, "float32", tf32=True)
            stacks.append(machine_code.resources(compiler.compile_cubin(variant).image).stack_bytes)
    assert stacks == [0, 0, 0]

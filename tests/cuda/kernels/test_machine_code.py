"""What the assembler makes of the kernels. `tests.benchmarks.cuda_variants` covers every one."""

import pytest

from rudatune.kernels.cuda import compiler
from rudatune.kernels.cuda.gemm.catalog import gemm_config
from rudatune.kernels.cuda.gemm.conv_plans import conv_variant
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


@pytest.mark.parametrize("arch", [100, 120])
@pytest.mark.slow
def test_tma_compiles_with_no_stack_for_devices_that_the_emulator_lacks(arch):
    config = gemm_config("simple_tma_mma", usual_tile("simple_tma_mma"))
    variant = conv_variant(machine_code.gpu(arch), config, "dgrad", 2, "float16", tf32=False)
    assert machine_code.resources(compiler.compile_cubin(variant).image).stack_bytes == 0

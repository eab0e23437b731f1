"""The kernel whose main loop is held to a standard: `simple_async_mma`, 128x128, in float16."""

from rudatune import emulator
from rudatune.kernels.cuda.gemm.catalog import gemm_config
from rudatune.kernels.cuda.gemm.conv_plans import conv_variant
from rudatune.kernels.cuda.gemm.matmul_plans import matmul_variant
from rudatune.kernels.cuda.gemm.tiling import Tile
from tests.answers import operand_shapes, problem, random
from tests.cuda.kernels.machine_code import gpu
from tests.cuda.kernels.running import run_conv, run_matmul

NAME, TILE = "simple_async_mma", Tile(m=128, n=128, k_bytes=64, warps=4, stages=4)
OPERATIONS = ("dgrad", "forward", "wgrad", "matmul")


def variant_of(operation, arch):
    config = gemm_config(NAME, TILE)
    if operation == "matmul":
        return matmul_variant(gpu(arch), config, (True, False), "float16", tf32=False)
    return conv_variant(gpu(arch), config, operation, 2, "float16", tf32=False)


def loop_bank_conflicts(operation):
    """Those that four more steps add, so that the epilogue's do not count."""
    return _bank_conflicts(operation, k=192) - _bank_conflicts(operation, k=64)


def _bank_conflicts(operation, k):
    with emulator.counting() as counters:
        if operation == "matmul":
            a, b = random((128, k), "float16"), random((k, 128), "float16")
            run_matmul(NAME, "float16", a, b, choice=TILE)
        else:
            pixels, channels = {
                "forward": (128, (k, 128)),
                "dgrad": (128, (128, k)),
                "wgrad": (k, (128, 128)),
            }[operation]
            conv = problem((8, pixels // 8), channels, 1, batch=1)
            a, b = (random(shape, "float16") for shape in operand_shapes(operation, conv)[:2])
            run_conv(NAME, operation, conv, "float16", a, b, choice=TILE)
    assert counters.launches == 1
    return counters.bank_conflicts

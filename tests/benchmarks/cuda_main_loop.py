"""Counts the machine instructions in the main loop of the 128x128 float16 `simple_async_mma`.

    python -m tests.benchmarks.cuda_main_loop [--archs 80 90]

Needs no GPU. The peer is Triton's plain GEMM at the same tile, compiled in the same run. Bank
conflicts are those that the emulator counts between a short sum and a long one.
"""

import argparse
import importlib.util
import itertools
import sys

from rudatune import emulator


def triton_cubin(arch):
    """128x128x32, four warps, four stages, with every size and address a multiple of 16."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from tests.benchmarks.triton_gemm import gemm

    tile = {"TILE_M": 128, "TILE_N": 128, "TILE_K": 32}
    signature = dict.fromkeys(["a", "b", "out"], "*fp16") | dict.fromkeys("mnk", "i32")
    hints = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}
    source = ASTSource(gemm, signature | dict.fromkeys(tile, "constexpr"), tile, hints)
    options = {"num_warps": 4, "num_stages": 4}
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options).asm["cubin"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--archs", nargs="+", type=int, default=[80, 90])
    options = parser.parse_args()

    emulator.install("sm_80")  # before anything imports CUDA
    from rudatune.kernels.cuda.compiler import compile_cubin
    from tests.cuda.kernels import machine_code
    from tests.cuda.kernels.main_loops import OPERATIONS, loop_bank_conflicts, variant_of

    conflicts = {operation: loop_bank_conflicts(operation) for operation in OPERATIONS}
    rows = {}
    for arch, operation in itertools.product(options.archs, OPERATIONS):
        cubin = compile_cubin(variant_of(operation, arch)).image
        rows[f"{operation}, sm_{arch}"] = cubin, conflicts[operation]
    if importlib.util.find_spec("triton"):  # on sm_90 it would use wgmma, and have no HMMA
        rows["Triton's matmul, sm_80"] = triton_cubin(80), "-"

    print(f"{'':24}per HMMA  registers  stack  divisions  bank conflicts  global accesses")
    for label, (cubin, own_conflicts) in rows.items():
        loop, used = machine_code.main_loop(cubin), machine_code.resources(cubin)
        accesses = machine_code.global_accesses(loop)
        wide = sum(map(machine_code.moves_16_bytes, accesses))
        print(
            f"{label:24}{machine_code.per_hmma(loop):8.2f}{used.registers:11}{used.stack_bytes:7}"
            f"{machine_code.divisions(loop):11}{own_conflicts:>16}"
            f"  {wide} of {len(accesses)} move 16 bytes"
        )


if __name__ == "__main__":
    sys.exit(main())

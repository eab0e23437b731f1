"""Compiles every kernel variant for every architecture that it supports, with no driver.

    python -m tests.benchmarks.cuda_variants [--operations dgrad matmul] [--archs 80 90] [--axes 2]

Prints, per candidate and architecture, the variants, the most registers and the most stack.
Fails if any has a stack, which is where spills would go. A variant takes about 0.7 s.
"""

import argparse
import itertools
import sys

from rudatune.errors import Unsupported
from rudatune.kernels.cuda.compiler import compile_cubin
from rudatune.kernels.cuda.depthwise import STRIPS, depthwise_variant
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.fallback import Fallback
from rudatune.kernels.cuda.gemm.catalog import TILES, gemm_config
from rudatune.kernels.cuda.gemm.conv_plans import conv_variant
from rudatune.kernels.cuda.gemm.matmul_plans import matmul_variant
from rudatune.kernels.cuda.repack import Pack, Unpack
from rudatune.kernels.cuda.skinny import ROWS, Skinny
from tests.cuda.kernels.machine_code import SHARED_KIB, gpu, resources

OPERATIONS = ("dgrad", "forward", "wgrad", "matmul", "repack")
DTYPES = ("float16", "bfloat16", "float32", "float64")


def gemm_variants(operation, device, dtype, axes):
    for name, tiles in TILES.items():
        for tile in tiles:
            config = gemm_config(name, tile)
            try:
                if operation == "matmul":
                    for k_major in itertools.product((True, False), repeat=2):
                        yield name, matmul_variant(device, config, k_major, dtype, tf32=True)
                else:
                    for count in axes:
                        yield name, conv_variant(device, config, operation, count, dtype, tf32=True)
            except Unsupported:
                continue


def variants(operation, device, dtype, axes):
    element = Element(dtype, device.arch)
    if operation == "repack":
        yield "pack", Pack(element)
        yield from (("unpack", Unpack(parts, element)) for parts in {element, element.accum})
        return
    yield "fallback", Fallback(operation, element)
    yield from gemm_variants(operation, device, dtype, axes)
    if operation == "matmul":
        for rows, k_major in itertools.product(ROWS, (True, False)):
            yield "skinny", Skinny(rows=rows, k_major=k_major, element=element)
    else:
        for strip, count in itertools.product(STRIPS, axes):
            yield "depthwise", depthwise_variant(device, strip, operation, count, dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--archs", nargs="+", type=int, choices=SHARED_KIB, default=SHARED_KIB)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--axes", nargs="+", type=int, choices=(2, 3), default=(2, 3))
    options = parser.parse_args()

    total, with_stack = 0, 0
    print(f"{'operation':10}{'arch':8}{'candidate':20}{'variants':>9}{'registers':>11}{'stack':>7}")
    for operation, arch in itertools.product(options.operations, options.archs):
        used = {}
        for dtype in options.dtypes:
            for name, variant in variants(operation, gpu(arch), dtype, options.axes):
                used.setdefault(name, []).append(own := resources(compile_cubin(variant).image))
                if own.stack_bytes:
                    with_stack += 1
                    print(f"  {own.stack_bytes} bytes of stack: {variant}", flush=True)
        for name, all_used in used.items():
            registers, stack = map(max, zip(*all_used, strict=True))
            total += len(all_used)
            row = f"{operation:10}sm_{arch:<5}{name:20}{len(all_used):9}{registers:11}{stack:7}"
            print(row, flush=True)
    print(f"{total} cubins, {with_stack} with spills or a stack")
    return 1 if with_stack else 0


if __name__ == "__main__":
    sys.exit(main())

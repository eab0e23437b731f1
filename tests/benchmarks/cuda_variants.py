"""Compiles every kernel variant for every architecture that it supports, with no driver.

    python -m tests.benchmarks.cuda_variants [--operations dgrad matmul] [--archs 80 90] [--axes 2]
                                             [--log FILE] [--workers 2] [--report]

Prints, per operation and architecture, the variants, the most registers and the most stack.
Fails if any has a stack, which is where spills would go. A variant takes about 0.7 s, and those
with the most accumulators go first. With `--log`, a run resumes where an earlier one stopped, and
after an edit to the kernels assembles only the PTX that has changed.

NVVM emits the same PTX for sm_80, sm_86 and sm_89, and for sm_100 and sm_120. It is made once for
each of those groups, and assembled for every architecture.
"""

import argparse
import collections
import functools
import gc
import hashlib
import itertools
import json
import multiprocessing
import re
import sys
from pathlib import Path

from rudatune.errors import Unsupported
from rudatune.kernels.cuda import compiler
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
SAME_PTX = {86: 80, 89: 80, 120: 100}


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


def grouped_variants(options):
    """Lists of an operation, a name and the variants, by architecture, that share their PTX."""
    groups = collections.defaultdict(dict)
    for operation, arch, dtype in itertools.product(
        options.operations, options.archs, options.dtypes
    ):
        for name, variant in variants(operation, gpu(arch), dtype, options.axes):
            label = repr(variant).replace(f"arch={arch}", f"arch={SAME_PTX.get(arch, arch)}")
            groups[operation, name, label][arch] = variant
    return sorted(
        ((operation, name, by_arch) for (operation, name, _), by_arch in groups.items()),
        key=lambda group: -getattr(next(iter(group[2].values())), "data_registers", 0),
    )


def measure(known, group):
    """A record for each variant of the group. `known` has earlier records by their PTX's hash."""
    operation, name, by_arch = group
    text, records = compiler.compile_ptx(next(iter(by_arch.values()))), []
    text = re.sub(r"//.*|\.common .*", "", text)  # comments, and Numba's numbered placeholders
    for arch, variant in by_arch.items():
        own = re.sub(r"\.target sm_\d+", f".target sm_{arch}", text)
        digest = hashlib.sha256(own.encode()).hexdigest()[:24]
        used = known.get(digest) or resources(compiler.assemble(own))
        names = {"operation": operation, "name": name, "arch": arch, "variant": repr(variant)}
        records.append(names | {"source": compiler._toolchain(), "ptx": digest, "used": used})
    gc.freeze()  # Numba keeps every kernel, and scanning them again and again is slow
    return records


def report(groups, done):
    rows, missing = collections.defaultdict(list), 0
    for operation, _, by_arch in groups:
        for arch, variant in by_arch.items():
            rows[operation, arch].append(done.get(repr(variant)))
    print(f"{'operation':10}{'arch':8}{'variants':>9}{'compiled':>9}{'registers':>11}{'stack':>7}")
    for (operation, arch), records in sorted(rows.items()):
        used = [record["used"] for record in records if record]
        missing += len(records) - len(used)
        registers, stack = map(max, zip((0, 0), *used, strict=True))
        print(f"{operation:10}sm_{arch:<5}{len(records):9}{len(used):9}{registers:11}{stack:7}")
    compiled = [record for records in rows.values() for record in records if record]
    with_stack = [record for record in compiled if record["used"][1]]
    for record in with_stack:
        print(f"  {record['used'][1]} bytes of stack: {record['variant']}")
    print(f"{len(compiled)} cubins, {len(with_stack)} with spills or a stack, {missing} to do")
    return 1 if with_stack or missing else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--archs", nargs="+", type=int, choices=SHARED_KIB, default=SHARED_KIB)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--axes", nargs="+", type=int, choices=(2, 3), default=(2, 3))
    parser.add_argument("--log", type=Path, help="a file of results, to resume from and add to")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--report", action="store_true", help="print the log, and compile nothing")
    options = parser.parse_args()

    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    earlier = list(map(json.loads, lines))
    done = {each["variant"]: each for each in earlier if each["source"] == compiler._toolchain()}
    known = {each["ptx"]: each["used"] for each in earlier}
    groups = grouped_variants(options)
    left = [group for group in groups if any(repr(v) not in done for v in group[2].values())]
    with multiprocessing.Pool(options.workers, maxtasksperchild=200) as pool:
        work = functools.partial(measure, known)
        for records in () if options.report else pool.imap_unordered(work, left):
            done |= {record["variant"]: record for record in records}
            if options.log:
                with options.log.open("a") as log:
                    log.writelines(json.dumps(record) + "\n" for record in records)
    return report(groups, done)


if __name__ == "__main__":
    sys.exit(main())

"""Rebuild the fixtures in `triton_ptx/`: matmuls that Triton compiles, with no GPU.

Triton's code is proven on hardware, so it checks the interpreter against something that we did
not write. Run `python tests/emulator/make_triton_ptx.py` with Triton installed.
"""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

os.environ["TRITON_DISABLE_LINE_INFO"] = "1"

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

FOLDER = Path(__file__).parent / "triton_ptx"


class Variant(NamedTuple):
    sm: int
    dtype: str
    tile: tuple[int, int, int]
    layout: str  # per operand: "n" as it is, "t" stored transposed
    warps: int = 4
    stages: int = 3
    tma: bool = False


# A wrong swizzle cancels between TMA and wgmma, so each swizzle width also appears without TMA.
VARIANTS = [
    Variant(80, "fp16", (64, 64, 32), "nn"),
    Variant(80, "fp16", (128, 128, 32), "nt", warps=8),
    Variant(80, "fp16", (64, 32, 64), "tn", warps=2, stages=2),
    Variant(80, "bf16", (64, 64, 32), "nn"),
    Variant(80, "fp32", (64, 64, 32), "nt"),
    Variant(90, "fp16", (64, 64, 64), "nn"),
    Variant(90, "fp16", (128, 128, 32), "nt", warps=8),
    Variant(90, "bf16", (64, 128, 16), "tn"),
    Variant(90, "fp32", (64, 64, 32), "nt"),
    Variant(90, "fp16", (64, 64, 64), "nt", tma=True),
    Variant(90, "fp16", (128, 128, 32), "nn", warps=8, tma=True),
    Variant(90, "fp16", (64, 16, 16), "nn", stages=2, tma=True),
]


@triton.jit
def load_tile(matrix, row, column, rows, columns, height, width, transposed, tma):
    if tma:
        tile = matrix.load([column, row]).T if transposed else matrix.load([row, column])
    else:
        i = row + tl.arange(0, height)[:, None]
        j = column + tl.arange(0, width)[None, :]
        offsets = i + j * rows if transposed else i * columns + j
        tile = tl.load(matrix + offsets, mask=(i < rows) & (j < columns), other=0.0)
    return tile


@triton.jit
def matmul(
    a,
    b,
    c,
    m,
    n,
    k,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
    a_transposed: tl.constexpr,
    b_transposed: tl.constexpr,
    tma: tl.constexpr,
):
    row = tl.program_id(0) * tile_m
    column = tl.program_id(1) * tile_n
    total = tl.zeros((tile_m, tile_n), tl.float32)
    for step in range(0, k, tile_k):
        left = load_tile(a, row, step, m, k, tile_m, tile_k, a_transposed, tma)
        right = load_tile(b, step, column, k, n, tile_k, tile_n, b_transposed, tma)
        total = tl.dot(left, right, total)
    i = row + tl.arange(0, tile_m)[:, None]
    j = column + tl.arange(0, tile_n)[None, :]
    tl.store(c + i * n + j, total, mask=(i < m) & (j < n))


def compile_variant(variant):
    tile_m, tile_n, tile_k = variant.tile
    constants = {
        "tile_m": tile_m,
        "tile_n": tile_n,
        "tile_k": tile_k,
        "a_transposed": variant.layout[0] == "t",
        "b_transposed": variant.layout[1] == "t",
        "tma": variant.tma,
    }
    signature = {}
    for name, box, order in zip(
        "ab", ([tile_m, tile_k], [tile_k, tile_n]), variant.layout, strict=True
    ):
        stored = box[::-1] if order == "t" else box
        signature[name] = (
            f"tensordesc<{variant.dtype}{stored}>" if variant.tma else f"*{variant.dtype}"
        )
    signature |= {"c": "*fp32", "m": "i32", "n": "i32", "k": "i32"}
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(2 if variant.tma else 0, 6)}
    return triton.compile(
        ASTSource(matmul, signature, constants, aligned),
        target=GPUTarget("cuda", variant.sm, 32),
        options={"num_warps": variant.warps, "num_stages": variant.stages},
    )


def main():
    launches = {}
    for variant in VARIANTS:
        kernel = compile_variant(variant)
        tile = "x".join(map(str, variant.tile))
        name = f"sm{variant.sm}{'_tma' * variant.tma}_{variant.dtype}_{tile}_{variant.layout}"
        lines = (" ".join(re.sub("//.*", "", x).split()) for x in kernel.asm["ptx"].splitlines())
        header = f"// Compiled by Triton {triton.__version__} from make_triton_ptx.py.\n"
        (FOLDER / f"{name}.ptx").write_text(header + "".join(f"{x}\n" for x in lines if x))
        maps = kernel.metadata.tensordesc_meta if variant.tma else []
        launches[name] = variant._asdict() | {
            "shared": kernel.metadata.shared,
            "maps": [{"box": x["block_size"], "swizzle": x["swizzle"]} for x in maps],
        }
    rows = ",\n".join(f" {json.dumps(name)}: {json.dumps(x)}" for name, x in launches.items())
    (FOLDER / "launches.json").write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        main()

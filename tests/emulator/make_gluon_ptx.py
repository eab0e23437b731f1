"""Rebuild the fixtures in `gluon_ptx/`: convolutions on TMA's im2col mode, compiled with no GPU.

Gluon, Triton's lower-level language, chooses the instructions' operand order, the swizzles and the
`wgmma` descriptors, so these check the interpreter against code that we did not generate. Run
`python tests/emulator/make_gluon_ptx.py` with Triton 3.9 or later.
"""

import json
import os
import re
import tempfile
from pathlib import Path

os.environ["TRITON_DISABLE_LINE_INFO"] = "1"

import triton
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

FOLDER = Path(__file__).parent / "gluon_ptx"
PIXELS, FILTERS = 64, 16
CHANNELS = (16, 64)  # rows of 32 and 128 bytes, and so two swizzles


@gluon.jit
def convolve(images, weights, out, count, out_height, out_width, height, width, stride, padding):
    """`images` is NHWC, `weights` is `[height * width * filters, channels]`, and `out` is NHWK."""
    pixels: gl.constexpr = images.block_shape[0]
    filters: gl.constexpr = weights.block_shape[0]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, filters, 16])
    a = gl.allocate_shared_memory(images.dtype, images.block_shape, images.layout)
    b = gl.allocate_shared_memory(weights.dtype, weights.block_shape, weights.layout)
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    first = gl.program_id(0) * pixels
    image = first // (out_height * out_width)
    y = first // out_width % out_height * stride - padding
    x = first % out_width * stride - padding
    total = gl.zeros([pixels, filters], gl.float32, layout)
    for tap in range(height * width):
        offsets = [(tap // width).to(gl.int16), (tap % width).to(gl.int16)]
        mbarrier.expect(barrier, images.block_type.nbytes + weights.block_type.nbytes)
        tma.async_load_im2col(images, [image, y, x, 0], offsets, barrier, a)
        policy: gl.constexpr = gl.CachePolicy(eviction_policy="evict_last")
        tma.async_load(weights, [tap * filters, 0], barrier, b, cache_policy=policy)
        mbarrier.wait(barrier, tap & 1)
        total = hopper.warpgroup_mma(a, b.permute((1, 0)), total)
    i = first + gl.arange(0, pixels, gl.SliceLayout(1, layout))[:, None]
    j = gl.arange(0, filters, gl.SliceLayout(0, layout))[None, :]
    gl.store(out + i * filters + j, total, mask=i < count)


def compile_variant(channels):
    layout = gl.NVMMASharedLayout(swizzle_byte_width=2 * channels, element_bitwidth=16, rank=2)
    signature = {
        "images": f"tensordesc_im2col<fp16[{PIXELS},{channels}],input_rank=4,{layout!r}>",
        "weights": f"tensordesc<fp16[{FILTERS},{channels}],{layout!r}>",
        "out": "*fp32",
    }
    signature |= dict.fromkeys(convolve.arg_names[3:], "i32")
    source = GluonASTSource(convolve, signature)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 4})


def main():
    launches = {}
    FOLDER.mkdir(exist_ok=True)
    for channels in CHANNELS:
        kernel, name = compile_variant(channels), f"sm90_im2col_fp16_c{channels}"
        lines = (" ".join(re.sub("//.*", "", x).split()) for x in kernel.asm["ptx"].splitlines())
        header = f"// Compiled by Triton {triton.__version__} from make_gluon_ptx.py.\n"
        (FOLDER / f"{name}.ptx").write_text(header + "".join(f"{x}\n" for x in lines if x))
        maps = kernel.metadata.tensordesc_meta
        launches[name] = {
            "shared": kernel.metadata.shared,
            "maps": [{"box": x["block_size"], "swizzle": x["swizzle"]} for x in maps],
        }
    rows = ",\n".join(f" {json.dumps(name)}: {json.dumps(x)}" for name, x in launches.items())
    (FOLDER / "launches.json").write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        main()

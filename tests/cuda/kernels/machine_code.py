"""Reads what the assembler made of a kernel. Needs no GPU and no driver."""

import collections
import re
import shutil
import struct
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

from rudatune import Device
from rudatune.kernels.cuda.plans import Gpu

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
_FRAME_SIZE, _MIN_STACK_SIZE, _REGISTER_COUNT = 0x11, 0x12, 0x2F


def gpu(arch, multiprocessors=108):
    return Gpu(arch, multiprocessors, SHARED_KIB[arch] * 1024)


def device(arch, multiprocessors=108):
    """One that exists only on paper, for sets that are ranked and planned but not run."""
    properties = {
        "compute_capability": divmod(arch, 10),
        "multiprocessors": multiprocessors,
        "shared_bytes_per_block": SHARED_KIB[arch] * 1024,
    }
    return Device(
        kind="cuda", index=0, name="paper", arch=f"sm_{arch}", properties=properties, backend=None
    )


class Resources(NamedTuple):
    registers: int
    stack_bytes: int  # spills go to the stack, so a kernel with none has no spills


def resources(cubin):
    """From the attributes in the ELF section `.nv.info`."""
    (table,) = struct.unpack_from("<Q", cubin, 40)
    count, names = struct.unpack_from("<HH", cubin, 60)
    headers = [struct.unpack_from("<IIQQQQ", cubin, table + 64 * i) for i in range(count)]
    place, size = next(
        header[4:]
        for header in headers
        if cubin.startswith(b".nv.info\0", headers[names][4] + header[0])
    )
    found, end = collections.defaultdict(list), place + size
    while place < end:
        form, attribute, length = struct.unpack_from("<BBH", cubin, place)
        if form == 4 and length == 8:  # a function, and its value
            found[attribute].append(struct.unpack_from("<I", cubin, place + 8)[0])
        place += 4 + length * (form == 4)
    return Resources(max(found[_REGISTER_COUNT]), max(found[_FRAME_SIZE] + found[_MIN_STACK_SIZE]))


def disassembler():
    """`nvdisasm`, from the nvidia-cuda-nvdisasm wheel or the path; None if there is none."""
    wheel = Path(sysconfig.get_path("platlib")).glob("nvidia/*/bin/nvdisasm")
    return next(wheel, None) or shutil.which("nvdisasm")


def main_loop(cubin, marker="HMMA"):
    """The opcodes of the shortest loop that has the most of `marker`. Waits keep their operands."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        listing = subprocess.check_output([disassembler(), "-c", path], text=True)
    opcodes, labels, loops = [], {}, []
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s*/\*\w+\*/\s+(?:@\S+\s+)?([\w.]+)(.*);", line):
            operands = instruction[2].rstrip() if "DEPBAR" in instruction[1] else ""
            opcodes.append(instruction[1] + operands)
            target = re.search(r"\.L\w+", instruction[2])
            if instruction[1].startswith("BRA") and target and target[0] in labels:
                loops.append(opcodes[labels[target[0]] :])
    return max(loops, key=lambda loop: (count(loop, marker), -len(loop)))


def count(opcodes, *prefixes):
    return sum(opcode.startswith(prefixes) for opcode in opcodes)


def per_hmma(loop):
    return len(loop) / count(loop, "HMMA")


def global_accesses(loop):
    return [
        opcode for opcode in loop if opcode.split(".")[0] in ("LDG", "LDGSTS", "STG", "LD", "ST")
    ]


def divisions(loop):
    """A division is a reciprocal between two conversions, or a call."""
    return count(loop, "MUFU", "I2F", "F2I", "CALL")


def moves_16_bytes(opcode):
    return "128" in opcode.split(".")

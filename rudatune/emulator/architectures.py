"""The limits of the devices that can be emulated."""

import attrs

KIB = 1024
WARP = 32
WARPGROUP = 128
MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
DEFAULT_SHARED = 48 * KIB  # per block, until a kernel opts in to more
REGISTERS = 65536  # per multiprocessor
MEMORY = 16 * KIB**3

# Far smaller than on hardware, so that code which fills the device or flushes its cache is quick.
MULTIPROCESSORS = 4
L2_CACHE = 256 * KIB


@attrs.frozen
class Architecture:
    """The limits that differ between compute capabilities."""

    sm: int
    max_shared: int  # per block, after opting in
    reserved_shared: int  # the start of each block's window belongs to the system
    threads_per_multiprocessor: int
    blocks_per_multiprocessor: int

    @property
    def name(self) -> str:
        return f"sm_{self.sm}"


ARCHITECTURES = {
    arch.name: arch
    for arch in (
        Architecture(75, 64 * KIB, 0, 1024, 16),
        Architecture(80, 163 * KIB, KIB, 2048, 32),
        Architecture(90, 227 * KIB, KIB, 2048, 32),
    )
}

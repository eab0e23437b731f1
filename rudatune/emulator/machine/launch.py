"""What a kernel launch is given."""

import attrs

from rudatune.emulator.machine.memory import GlobalMemory
from rudatune.emulator.ptx.kernel import Kernel

STEP_LIMIT = 20_000_000  # of one batch: the watchdog for a kernel that never ends


@attrs.frozen(kw_only=True)
class Launch:
    """A kernel with its grid, its arguments and the memory that it can reach."""

    kernel: Kernel
    grid: tuple[int, ...]
    block: tuple[int, ...]
    parameters: bytes
    memory: GlobalMemory
    dynamic_shared: int = 0
    devices: frozenset[int] = frozenset({0})  # whose memory it can reach
    is_cooperative: bool = False  # every block runs at once
    registers: int = 0  # per thread at the start, if the cubin's `setmaxnreg` takes effect
    check_races: bool = True
    step_limit: int = STEP_LIMIT

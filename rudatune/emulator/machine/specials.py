"""The special registers that are constant for a thread, such as `%tid`."""

from collections.abc import Callable

from rudatune.emulator.architectures import MULTIPROCESSORS
from rudatune.emulator.machine.lanes import Lanes
from rudatune.emulator.ptx.formats import Array

Special = Callable[[Lanes], Array | int]


def _along(axis: int) -> dict[str, Special]:
    name = "xyz"[axis]
    return {
        f"%tid.{name}": lambda batch: batch.thread_index(axis),
        f"%ntid.{name}": lambda batch: batch.launch.block[axis],
        f"%ctaid.{name}": lambda batch: batch.block_index(axis),
        f"%nctaid.{name}": lambda batch: batch.launch.grid[axis],
    }


SPECIAL_REGISTERS: dict[str, Special] = {
    **_along(0),
    **_along(1),
    **_along(2),
    "%laneid": lambda batch: batch.lane,
    "%warpid": lambda batch: batch.thread >> 5,
    "%smid": lambda batch: (batch.first_block + batch.block) % MULTIPROCESSORS,
    "%nsmid": lambda batch: MULTIPROCESSORS,
    "%lanemask_eq": lambda batch: 1 << batch.lane,
    "%lanemask_lt": lambda batch: (1 << batch.lane) - 1,
    "%lanemask_le": lambda batch: (2 << batch.lane) - 1,
    "%lanemask_gt": lambda batch: -(2 << batch.lane),
    "%lanemask_ge": lambda batch: -(1 << batch.lane),
    "%dynamic_smem_size": lambda batch: batch.launch.dynamic_shared,
}

"""The delay kernel: it keeps a stream busy for a given time, and touches no memory."""

import ctypes
import functools
from typing import Any

from cuda.bindings import driver

from rudatune.devices.cuda_driver import checked, primary_context

# The driver compiles this itself, so timing needs no compiler. The count of sleeps bounds the
# loop even if the timer were to stand still.
PTX = b"""
.version 6.3
.target sm_70
.address_size 64

.visible .entry delay(.param .u64 nanoseconds)
{
    .reg .pred %again;
    .reg .u32 %sleep, %sleeps;
    .reg .s64 %now, %end, %left;
    ld.param.s64 %left, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.s64 %end, %now, %left;
    mov.u32 %sleeps, 0;
again:
    cvt.u32.s64 %sleep, %left;
    min.u32 %sleep, %sleep, 500000;
    nanosleep.u32 %sleep;
    mov.u64 %now, %globaltimer;
    sub.s64 %left, %end, %now;
    add.u32 %sleeps, %sleeps, 1;
    setp.lt.u32 %again, %sleeps, 1000000;
    setp.gt.and.s64 %again, %left, 0, %again;
    @%again bra again;
    ret;
}
\0"""


def delay(index: int, stream: int, seconds: float) -> None:
    """Enqueue the kernel. The device's context must be current."""
    arguments = (int(seconds * 1e9),), (ctypes.c_uint64,)
    checked(driver.cuLaunchKernel(load_delay(index), 1, 1, 1, 1, 1, 1, 0, stream, arguments, 0))


@functools.cache
def load_delay(index: int) -> Any:
    with primary_context(index):
        module = checked(driver.cuModuleLoadData(PTX))
        return checked(driver.cuModuleGetFunction(module, b"delay"))

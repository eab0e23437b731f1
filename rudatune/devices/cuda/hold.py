"""A kernel that keeps a stream busy for a given time, and touches no memory."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from cuda.bindings import driver

from rudatune.devices.cuda.context import checked, primary_context

# The driver compiles this itself, so timing needs no compiler. The count of naps bounds the
# loop even if the timer were to stand still.
PTX = b"""
.version 6.3
.target sm_70
.address_size 64

.visible .entry hold(.param .u64 nanoseconds)
{
    .reg .pred %again;
    .reg .u32 %nap, %naps;
    .reg .s64 %now, %end, %left;
    ld.param.s64 %left, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.s64 %end, %now, %left;
    mov.u32 %naps, 0;
nap:
    cvt.u32.s64 %nap, %left;
    min.u32 %nap, %nap, 500000;
    nanosleep.u32 %nap;
    mov.u64 %now, %globaltimer;
    sub.s64 %left, %end, %now;
    add.u32 %naps, %naps, 1;
    setp.lt.u32 %again, %naps, 1000000;
    setp.gt.and.s64 %again, %left, 0, %again;
    @%again bra nap;
    ret;
}
\0"""


def hold(index: int, stream: int, seconds: float) -> None:
    """Enqueue it. The device's context is current."""
    arguments = (int(seconds * 1e9),), (ctypes.c_uint64,)
    checked(driver.cuLaunchKernel(load_hold(index), 1, 1, 1, 1, 1, 1, 0, stream, arguments, 0))


@functools.cache
def load_hold(index: int) -> Any:
    with primary_context(index):
        module = checked(driver.cuModuleLoadData(PTX))
        return checked(driver.cuModuleGetFunction(module, b"hold"))

"""One module for each family of instructions. Importing them registers them."""

from rudatune.emulator.instructions import (  # noqa: F401
    arithmetic,
    atomic,
    barrier,
    bits,
    call,
    compare,
    control,
    convert,
    cp_async,
    load_store,
    mbarrier,
    mma,
    move,
    tma,
    warp,
    wgmma,
    wmma,
)

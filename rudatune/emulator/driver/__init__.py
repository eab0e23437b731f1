"""A stand-in for the CUDA driver. Importing its modules registers their calls."""

from rudatune.emulator.driver import (  # noqa: F401
    contexts,
    copies,
    graphs,
    kernels,
    memory,
    streams,
    tensor_maps,
)

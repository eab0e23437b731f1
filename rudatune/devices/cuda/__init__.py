"""NVIDIA GPUs, through their driver. Nothing of CUDA's is imported until one is asked for."""

from rudatune.devices.cuda_extra import why_unusable
from rudatune.devices.device import Device
from rudatune.numpy_shim import import_numba_array_support


def open_cuda(index: int) -> Device:
    """Raises `RuntimeError`, with the reason, if CUDA cannot be used here."""
    if reason := why_unusable():
        raise RuntimeError(f"CUDA is not available: {reason}")
    import_numba_array_support()

    from rudatune.devices.cuda.backend import describe

    return describe(index)

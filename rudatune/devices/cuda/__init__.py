"""NVIDIA GPUs. Nothing of CUDA's is imported until one is asked for."""

import importlib

from rudatune.devices.device import Device
from rudatune.numpy_shim import import_numba_array_support


def open_cuda(index: int) -> Device:
    """Raises `RuntimeError`, with the reason, if CUDA cannot be used here."""
    for module in ("numba_cuda", "cuda.bindings.driver", "cuda.core", "numba.cuda"):
        try:
            importlib.import_module(module)
        except Exception as error:  # a broken installation can raise anything
            raise RuntimeError(
                f"CUDA is not available: importing {module} failed with {type(error).__name__}: "
                f"{error}. Install it with: pip install 'rudatune[cuda]'"
            ) from error
    import_numba_array_support()

    from rudatune.devices.cuda.backend import describe

    return describe(index)

"""NVIDIA GPUs. Nothing of CUDA's is imported until one is asked for."""

from __future__ import annotations

import importlib

import numpy as np

from rudatune.devices.device import Device


def open_cuda(index: int) -> Device:
    """Raises `RuntimeError`, with the reason, if CUDA cannot be used here."""
    for module in ("numba_cuda", "cuda.bindings.driver", "numba.cuda"):
        try:
            importlib.import_module(module)
        except Exception as error:  # a broken installation can raise anything
            raise RuntimeError(
                f"CUDA is not available: importing {module} failed with {type(error).__name__}: "
                f"{error}. Install it with: pip install 'rudatune[cuda]'"
            ) from error
    _let_numba_compile_with_this_numpy()

    from rudatune.devices.cuda.backend import describe

    return describe(index)


def _let_numba_compile_with_this_numpy() -> None:
    """numba-cuda 0.30 names `np.row_stack` at its first compile, and NumPy 2.5 has removed it.

    The name is needed only while one module is imported, so it does not stay.
    """
    if "row_stack" in vars(np):
        return
    vars(np)["row_stack"] = np.vstack
    try:
        importlib.import_module("numba.cuda.np.arrayobj")
    finally:
        vars(np).pop("row_stack", None)

"""Whether the packages of the extra `cuda` can be used."""

from __future__ import annotations

import importlib
import re
import sys

MODULES = {"numba-cuda": "numba_cuda", "cuda-core": "cuda.core", "cuda-bindings": "cuda.bindings"}
# numba-cuda accepts older ones, with which the kernels fail. Keep this in step with pyproject.toml.
OLDEST = {"numba-cuda": "0.30.4", "cuda-core": "0.7"}


def why_unusable() -> str | None:
    """Asked before any kernel runs, so that its failures are not stored as verdicts."""
    if (torch := sys.modules.get("torch")) and torch.version.hip:
        return "PyTorch was built for ROCm, whose GPUs are not NVIDIA's"
    for module in ("numba_cuda", "cuda.bindings.driver", "cuda.core", "numba.cuda"):
        try:
            importlib.import_module(module)
        except Exception as error:  # a broken installation can raise anything
            return (
                f"importing {module} failed with {type(error).__name__}: {error}. "
                "Install it with: pip install 'rudatune[cuda]'"
            )
    for name, oldest in OLDEST.items():
        if version_numbers(found := package_version(name)) < version_numbers(oldest):
            return (
                f"{name} {found} is too old, and {oldest} or later is needed. "
                f"Upgrade it with: pip install '{name}>={oldest}'"
            )
    return None


def package_version(name: str) -> str:
    return str(importlib.import_module(MODULES[name]).__version__)


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))

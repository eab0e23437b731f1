"""The versions of the CUDA software that this process has loaded, and whether they fit together.

They are asked of the modules and libraries themselves. The installed wheels do not tell, since a
system toolkit or another library's copy may have been loaded instead.
"""

import functools
import importlib
import re

from cuda.bindings import driver, nvjitlink

from rudatune.devices.cuda_driver import checked
from rudatune.log import log

_MODULES = {"numba-cuda": "numba_cuda", "cuda-core": "cuda.core", "cuda-bindings": "cuda.bindings"}
# numba-cuda accepts older ones, with which the kernels fail. Keep this in step with pyproject.toml.
OLDEST = {"numba-cuda": "0.30.4", "cuda-core": "0.7"}
_EMPTY_PROGRAM = """target triple = "nvptx64-nvidia-cuda"
target datalayout = "{layout}"
!nvvmir.version = !{{!0}}
!0 = !{{i32 {major}, i32 {minor}}}
"""


def check_packages() -> None:
    """Raises `RuntimeError` if one is too old, before its failures could be stored as verdicts."""
    for name, oldest in OLDEST.items():
        if _numbers(found := _package_version(name)) < _numbers(oldest):
            raise RuntimeError(
                f"CUDA is not available: {name} {found} is too old, and {oldest} or later is "
                f"needed. Upgrade it with: pip install '{name}>={oldest}'"
            )


@functools.cache
def toolchain() -> str:
    """Such as `"driver 13.0, numba-cuda 0.30.4, ..."`. A change in it makes results stale.

    The first call warns if Numba's kernels cannot be built or loaded. That is no error, since
    candidates from CuPy, PyTorch and Triton bring their own compilers.
    """
    major, rest = divmod(checked(driver.cuDriverGetVersion()), 1000)
    versions = {"driver": f"{major}.{rest // 10}"} | {x: _package_version(x) for x in _MODULES}
    for name, read in ("nvvm", nvvm_version), ("nvjitlink", _nvjitlink_version):
        try:
            versions[name] = read()
        except Exception as error:  # the loaders raise classes of their own
            log.warning("Numba's CUDA kernels will fail: %s cannot be used: %s", name, error)
    if mismatch := _mismatch(versions):
        log.warning("Numba's CUDA kernels will fail: %s", mismatch)
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _mismatch(versions: dict[str, str]) -> str | None:
    if not {"nvvm", "nvjitlink"} <= versions.keys():
        return None
    compiler, linker, driver_version = (versions[x] for x in ("nvvm", "nvjitlink", "driver"))
    if _numbers(linker)[:2] < _numbers(compiler)[:2]:
        return (
            f"nvJitLink {linker} cannot read the code of NVVM {compiler}. "
            "Upgrade nvidia-nvjitlink, or install an nvidia-nvvm that is no newer."
        )
    if (major := _numbers(driver_version)[0]) < _numbers(linker)[0]:
        return (
            f"the driver is for CUDA {driver_version}, and cannot load the code of nvJitLink "
            f"{linker}. Upgrade the driver, or install numba-cuda[cu{major}]."
        )
    return None


def _package_version(name: str) -> str:
    return str(importlib.import_module(_MODULES[name]).__version__)


def nvvm_version() -> str:
    """NVVM's own call gives 2.0 in every release, but the PTX that it writes names the release."""
    nvvm = importlib.import_module("numba.cuda.cudadrv.nvvm")
    library = nvvm.NVVM()
    major, minor = library.get_ir_version()[:2]
    unit = nvvm.CompilationUnit({})
    program = _EMPTY_PROGRAM.format(layout=library.data_layout, major=major, minor=minor)
    unit.add_module(program.encode())
    return str(re.findall(r"release [\d.]+, V([\d.]+)", unit.compile().decode())[0])


def _nvjitlink_version() -> str:
    return "{}.{}".format(*nvjitlink.version())


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))

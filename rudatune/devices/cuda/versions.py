"""The versions of the CUDA software that this process has loaded, and whether they fit together.

They are asked of the modules and libraries themselves. The installed wheels do not tell, since a
system toolkit or another library's copy may have been loaded instead.
"""

import functools
import importlib
import re

from cuda.bindings import driver, nvjitlink

from rudatune.devices.cuda_driver import checked
from rudatune.devices.cuda_extra import MODULES, package_version, version_numbers
from rudatune.log import log

_EMPTY_PROGRAM = """target triple = "nvptx64-nvidia-cuda"
target datalayout = "{layout}"
!nvvmir.version = !{{!0}}
!0 = !{{i32 {major}, i32 {minor}}}
"""


@functools.cache
def toolchain() -> str:
    """Such as `"driver 13.0, numba-cuda 0.30.4, ..."`. A change in it makes results stale.

    The first call warns if Numba's kernels cannot be built or loaded. That is no error, since
    candidates from CuPy, PyTorch and Triton bring their own compilers.
    """
    major, rest = divmod(checked(driver.cuDriverGetVersion()), 1000)
    versions = {"driver": f"{major}.{rest // 10}"} | {x: package_version(x) for x in MODULES}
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
    if version_numbers(linker)[:2] < version_numbers(compiler)[:2]:
        return (
            f"nvJitLink {linker} cannot read the code of NVVM {compiler}. "
            "Upgrade nvidia-nvjitlink, or install an nvidia-nvvm that is no newer."
        )
    if (major := version_numbers(driver_version)[0]) < version_numbers(linker)[0]:
        return (
            f"the driver is for CUDA {driver_version}, and cannot load the code of nvJitLink "
            f"{linker}. Upgrade the driver, or install numba-cuda[cu{major}]."
        )
    return None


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

"""Prints the GPU and the versions of the software, as one line of JSON."""

import json
import platform
import subprocess
import sys
from importlib import metadata

from rudatune import emulator, get_device

PACKAGES = ("rudatune", "numpy", "numba", "llvmlite", "cuda", "nvidia", "cupy", "torch", "triton")
SMI_FIELDS = "name,driver_version,clocks.max.sm,power.limit,mig.mode.current"


def output_of(*command):
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return None


def main():
    try:
        device = get_device("cuda")
    except (RuntimeError, ValueError) as error:
        sys.exit(str(error))
    installed = {each.name.lower(): each.version for each in metadata.distributions() if each.name}
    versions = {
        "emulated": emulator.is_installed(),
        "device": {"name": device.name, "arch": device.arch, **device.properties},
        "toolchain": device._backend.toolchain,
        "nvidia-smi": output_of("nvidia-smi", f"--query-gpu={SMI_FIELDS}", "--format=csv"),
        "commit": output_of("git", "describe", "--always", "--dirty"),
        "python": platform.python_version(),
        "system": platform.platform(),
        "packages": {x: installed[x] for x in sorted(installed) if x.startswith(PACKAGES)},
    }
    print(json.dumps(versions))


if __name__ == "__main__":
    main()

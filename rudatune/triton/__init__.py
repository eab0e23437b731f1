"""rudatune for Triton: `autotune`, which takes the place of `triton.autotune`."""

try:
    import triton as _triton  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "triton":
        raise
    raise ModuleNotFoundError(
        "rudatune.triton needs Triton: pip install 'rudatune[triton]'", name="triton"
    ) from None

from rudatune.triton.autotuner import autotune

__all__ = ["autotune"]

"""rudatune for PyTorch: tuned convolutions for whole models, and as functions."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "rudatune.torch needs PyTorch: pip install 'rudatune[torch]'", name="torch"
    ) from None

from rudatune.torch.freezing.frozen import freeze
from rudatune.torch.functional import conv1d, conv2d, conv3d
from rudatune.torch.layers import convert
from rudatune.torch.tuned import tuned

__all__ = ["conv1d", "conv2d", "conv3d", "convert", "freeze", "tuned"]

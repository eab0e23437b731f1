"""Numba arrays with the strides and alignment of NumPy views, and calls on them."""

import numpy as np
from numba import cuda
from numba.cuda.cudadrv.devicearray import DeviceNDArray

from rudatune import get_device, ops
from tests.answers import operand_shapes
from tests.cuda.kernels.running import offset_of, owner


def to_device(view, stream=0):
    """Numba's own copy takes neither views nor bfloat16."""
    if view is None:
        return None
    whole = cuda.to_device(owner(view).ravel("K").view(np.uint8))
    data = whole.gpu_data.view(offset_of(view), whole.size)
    return DeviceNDArray(view.shape, view.strides, view.dtype, stream, data)


def to_host(array):
    """Of a contiguous array."""
    cuda.synchronize()
    raw = DeviceNDArray((array.nbytes,), (1,), np.dtype(np.uint8), gpu_data=array.gpu_data)
    return raw.copy_to_host().view(array.dtype).reshape(array.shape)


def nans(shape, dtype):
    return to_device(np.full(shape, np.nan, dtype))


def arch():
    return int(get_device("cuda").arch.removeprefix("sm_"))


def options_of(conv):
    return ops.ConvOptions(conv.stride, conv.padding, conv.dilation, conv.groups)


def run_pass(conv_pass, conv, a, b, bias=None, **keywords):
    if conv_pass == "forward":
        return ops.conv_forward(a, b, options_of(conv), bias=bias, **keywords)
    run = ops.conv_dgrad if conv_pass == "dgrad" else ops.conv_wgrad
    return run(a, b, operand_shapes(conv_pass, conv)[2], options_of(conv), **keywords)

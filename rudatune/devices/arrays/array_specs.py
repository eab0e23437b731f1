"""All of an array but its memory, so that another process can build one like it."""

from __future__ import annotations

import importlib
from typing import Any

import attrs
import numpy as np

from rudatune.devices.arrays import adapter_for
from rudatune.devices.arrays.adapter import ArrayForm, form_of
from rudatune.devices.arrays.numpy_arrays import NUMPY


@attrs.frozen(kw_only=True)
class ArraySpec:
    """An array's library, class, device, dtype, shape and strides."""

    library: str
    place: str
    form: ArrayForm
    flag: bool  # NumPy: it is writable. PyTorch: it needs gradients.

    def allocate(self, size: int) -> Any:
        """`size` bytes of this library on this device, which becomes the library's current one."""
        if self.library == "numpy":
            return np.empty(size, np.uint8)
        index = int(self.place.partition(":")[2] or 0)
        if self.library == "torch":
            torch = importlib.import_module("torch")
            if self.place != "cpu":
                torch.cuda.set_device(index)
            return torch.empty(size, dtype=torch.uint8, device=self.place)
        if self.library == "cupy":
            cupy = importlib.import_module("cupy")
            cupy.cuda.Device(index).use()
            return cupy.empty(size, "uint8")
        cuda = importlib.import_module("numba.cuda")
        cuda.select_device(index)
        if not issubclass(self.form.kind, np.ndarray):
            return cuda.device_array(size, np.uint8)
        make = cuda.managed_array if "Managed" in self.form.kind.__name__ else cuda.mapped_array
        return make(size, np.uint8)

    def build(self, buffer: Any, offset: int) -> Any:
        """The array whose first element is `buffer[offset]`."""
        adapter = NUMPY if self.library == "numpy" else adapter_for(buffer)
        assert adapter is not None
        array = adapter.build(self.form, buffer, offset)
        if isinstance(array, np.ndarray):
            array.flags.writeable = self.flag
        elif self.flag:
            array.requires_grad_()
        return array


def array_spec_of(array: Any) -> ArraySpec:
    adapter = adapter_for(array)
    assert adapter is not None
    if isinstance(array, np.ndarray):
        flag = array.__array_interface__["data"][1] is False
    else:
        flag = getattr(array, "requires_grad", False) and array.is_leaf
    return ArraySpec(
        library=adapter.library,
        place=adapter.place(array),
        form=form_of(array, adapter),
        flag=flag,
    )


def default_stream_like(module: str) -> Any:
    """The default stream, as an object of the library that `module` is part of, or as a handle."""
    if module.startswith("numba"):
        return importlib.import_module("numba.cuda").default_stream()
    if module.startswith("torch"):
        return importlib.import_module("torch").cuda.default_stream()
    if module.startswith("cupy"):
        return importlib.import_module("cupy").cuda.Stream.null
    if module.startswith("cuda.core"):
        return importlib.import_module("cuda.core").Device().default_stream
    return 0

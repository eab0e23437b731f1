"""A fault names the line of Python that caused it."""

import contextlib
import linecache

import numpy as np
import pytest
from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError

from rudatune import get_device

pytestmark = pytest.mark.filterwarnings("ignore:Grid size", "ignore:debug=True")


@pytest.fixture
def faulting_line(emulated):
    get_device("cuda")

    def launch(kernel, dtype=np.float32):
        x = cuda.to_device(np.ones(8, dtype))  # kept, since a lost device cannot free it
        with contextlib.suppress(CudaAPIError):  # with `debug=True`, the launch itself waits
            kernel[1, 32](x)
        (fault,) = emulated.recover()
        code = linecache.getline(fault.source_file, fault.source_line).strip()
        assert fault.source_file == __file__
        assert f"at {__file__}:{fault.source_line}: {code}\n" in str(fault)
        return code

    return launch


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_plain_kernel_needs_no_option(faulting_line, dtype):
    @cuda.jit
    def overrun(x):
        square = x[0] * x[0]
        x[cuda.grid(1) + 1] = square

    assert faulting_line(overrun, dtype) == "x[cuda.grid(1) + 1] = square"


@pytest.mark.parametrize(
    "options", [{}, {"lineinfo": True}, {"debug": True, "opt": False}], ids=str
)
def test_a_fault_in_a_device_function_gives_that_functions_line(faulting_line, options):
    @cuda.jit(device=True)
    def clear(x, i):
        x[i] = 0

    @cuda.jit(**options)
    def overrun(x):
        clear(x, cuda.grid(1))

    assert faulting_line(overrun) == "x[i] = 0"


def test_a_fault_in_one_of_numbas_functions_gives_the_line_that_called_it(faulting_line):
    @cuda.jit
    def overrun(x):
        x[0] = 2
        cuda.atomic.max(x, cuda.grid(1), 3)

    assert faulting_line(overrun) == "cuda.atomic.max(x, cuda.grid(1), 3)"


@pytest.mark.filterwarnings("error:Could not find source")
def test_a_kernel_with_no_source_file_has_only_its_ptx_line(emulated):
    names = {"cuda": cuda, "__name__": "typed"}
    exec("def overrun(x): x[cuda.grid(1)] = 0", names)
    x = cuda.device_array(8)
    cuda.jit(names["overrun"])[1, 32](x)
    (fault,) = emulated.recover()
    assert (fault.kind, fault.source_file, fault.source_line) == ("out of bounds", None, None)

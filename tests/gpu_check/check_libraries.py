"""Tuned calls on each library's arrays: dtypes, side streams, graphs and the vendors' kernels."""

import contextlib

import numpy as np
import pytest
from numba import cuda

from rudatune import configure, get_device, ops
from rudatune.devices.arrays import adapter_for
from rudatune.devices.cuda.delay import delay
from rudatune.devices.cuda_driver import DeviceMemory, checked, driver, primary_context
from tests.gpu_check.cases import OPERATIONS, Case, gpu_library, problems_of, to_device

pytestmark = pytest.mark.usefixtures("warm_kernels")


@pytest.fixture(autouse=True)
def short_tunings():
    with configure(max_trials=3, workers=1):
        yield


@pytest.fixture(params=["numba", "torch", "cupy"])
def library(request):
    if request.param != "numba":
        gpu_library(request.param)
    return request.param


def small_case(operation, precision="float16", seed=0):
    return Case(
        operation, next(iter(problems_of(operation, large=False).values())), precision, seed
    )


@contextlib.contextmanager
def side_stream(library):
    """Gives its handle, and what a call must be told. It never waits for the default stream."""
    if library == "torch":
        torch = gpu_library("torch")
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            yield stream.cuda_stream, {}
    elif library == "cupy":
        with gpu_library("cupy").cuda.Stream(non_blocking=True) as stream:
            yield stream.ptr, {}
    else:
        with primary_context(0):
            stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        yield int(stream), {"stream": int(stream)}
        checked(driver.cuStreamDestroy(stream))


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_cold_and_a_warm_call_are_right(library, operation, precision, record_property):
    case = small_case(operation, precision)
    operands, tunings = case.upload(library), ops.TUNER.stats.tunings
    cold, warm = case.run(*operands), case.run(*operands)
    assert ops.TUNER.stats.tunings == tunings + 1
    assert type(cold) is type(operands[0])
    record_property("errors", [case.check(cold), case.check(warm)])


@pytest.mark.parametrize("operation", ["dgrad", "matmul"])
def test_a_call_on_a_side_stream_runs_after_that_streams_earlier_work(library, operation):
    case = small_case(operation)
    a, b = case.upload(library)
    adapter, values = adapter_for(a), case.operands[0]
    with side_stream(library) as (handle, keywords):
        for _ in ("cold", "warm"):
            late, out = to_device(np.full_like(values, np.nan), library), case.nans(library)
            cuda.synchronize()
            with primary_context(0):
                delay(0, handle, 0.2)  # a kernel on another stream would now read NaN
            DeviceMemory(0, handle).copy(adapter.address(late), adapter.address(a), values.nbytes)
            case.run(late, b, out=out, **keywords)
            checked(driver.cuStreamSynchronize(handle))
            case.check(out)


@pytest.mark.parametrize("key", ["warm", "cold"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_call_in_a_pytorch_graph_is_replayed_on_new_values(operation, key):
    torch = gpu_library("torch")
    case, later = small_case(operation), small_case(operation, seed=7)
    operands, graph = case.upload("torch"), torch.cuda.CUDAGraph()
    if key == "warm":
        case.run(*operands)
    tunings = ops.TUNER.stats.tunings
    with torch.cuda.graph(graph):
        out = case.run(*operands)
    assert ops.TUNER.stats.tunings == tunings
    for each in case, later:
        for operand, values in zip(operands, each.upload("torch"), strict=True):
            operand.copy_(values)
        graph.replay()
        each.check(out)


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_cublas_rounds_to_tf32_only_when_asked(name):
    gpu_library(name)
    if get_device("cuda").properties["compute_capability"] < (8, 0):
        pytest.skip("tf32 needs sm_80")
    errors = []
    for precision in "float32", "tf32", "float32":
        case = Case("matmul", (512, 512, 512), precision)
        errors.append(case.check(case.run(*case.upload(name), algorithm="cublas")))
    assert errors[1] > 20 * max(errors[0], errors[2])


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_cublas_takes_bfloat16(name):
    gpu_library(name)
    case = small_case("matmul", "bfloat16")
    case.check(case.run(*case.upload(name), algorithm="cublas"))


@pytest.mark.parametrize("operation", OPERATIONS[:3])
def test_cudnn_agrees_with_float64(operation):
    gpu_library("torch")
    case = small_case(operation, "float32")
    case.check(case.run(*case.upload("torch"), algorithm="torch"))

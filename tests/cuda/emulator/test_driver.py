"""The driver's rules, through NVIDIA's own bindings."""

import ctypes
import re

import numpy as np
import pytest
from cuda.bindings import driver
from cuda.core import Device, LaunchConfig, ObjectCode, Program, ProgramOptions, launch

from rudatune.devices.cuda_driver import checked

Result = driver.CUresult
GLOBAL_MODE = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
INCREMENT = """.version 7.0
.target sm_75
.address_size 64
.file 1 "increment"
.visible .entry increment(.param .u64 counter) .maxntid 256 {
.reg .b64 %address;
.loc 1 1 1
ld.param.u64 %address, [counter];
red.global.add.u32 [%address], 1;
ret;
}
"""


@pytest.fixture
def device():
    device = Device(0)
    device.set_current()
    return device


@pytest.fixture
def stream(device):
    return device.create_stream()


@pytest.fixture
def counter(device):
    address = checked(driver.cuMemAlloc(4))
    checked(driver.cuMemsetD32(address, 0, 1))
    device.sync()
    yield int(address)
    driver.cuMemFree(address)


def assemble(arch, lineinfo=True):
    options = ProgramOptions(arch=f"sm_{arch}", lineinfo=lineinfo or None)
    text = INCREMENT if lineinfo else re.sub(r"\.(file|loc) .*", "", INCREMENT)
    return bytes(Program(text, "ptx", options).compile("cubin").code)


@pytest.fixture
def increment(device):
    return ObjectCode.from_cubin(assemble(device.arch)).get_kernel("increment")


def value_of(counter):
    checked(driver.cuCtxSynchronize())
    value = np.zeros(1, np.uint32)
    checked(driver.cuMemcpyDtoH(value.ctypes.data, counter, 4))
    return value[0]


def raw_launch(kernel, counter, grid=(1, 1, 1), block=(1, 1, 1), shared=0):
    function, arguments = driver.CUfunction(int(kernel.handle)), ((counter,), (ctypes.c_uint64,))
    return driver.cuLaunchKernel(function, *grid, *block, shared, 0, arguments, 0)[0]


def test_a_cubin_made_with_lineinfo_runs_through_cuda_core(stream, increment, counter):
    launch(stream, LaunchConfig(grid=(2, 3), block=(5, 7)), increment, counter)
    assert value_of(counter) == 210


def test_a_cubin_with_no_ptx_or_for_another_gpu_is_refused(emulated, device, caplog):
    other = "80" if device.arch != "80" else "90"
    for image, reason in (assemble(device.arch, False), "lineinfo"), (assemble(other), other):
        assert driver.cuModuleLoadData(image)[0] == Result.CUDA_ERROR_NO_BINARY_FOR_GPU
        assert reason in caplog.messages[-1]


@pytest.mark.parametrize(
    "geometry",
    [
        {"block": (257, 1, 1)},
        {"block": (1, 1, 65)},
        {"grid": (1, 65536, 1)},
        {"grid": (0, 1, 1)},
        {"shared": 48 * 1024 + 1},
    ],
    ids=str,
)
def test_a_launch_beyond_the_limits_fails_and_costs_nothing(increment, counter, geometry):
    assert raw_launch(increment, counter, **geometry) != Result.CUDA_SUCCESS
    assert value_of(counter) == 0


def test_a_kernel_may_opt_in_to_shared_memory_up_to_the_limit(device, increment, counter):
    which = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    limit = device.properties.max_shared_memory_per_block_optin
    assert driver.cuKernelSetAttribute(which, limit + 1, increment.handle, 0)[0]
    checked(driver.cuKernelSetAttribute(which, limit, increment.handle, 0))
    assert raw_launch(increment, counter, shared=limit) == Result.CUDA_SUCCESS
    assert value_of(counter) == 1


def test_captured_work_runs_at_each_replay_and_not_before(device, stream, increment, counter):
    builder = device.create_graph_builder().begin_building()
    launch(builder, LaunchConfig(grid=1, block=3), increment, counter)
    graph = builder.end_building().complete()
    assert value_of(counter) == 0
    graph.launch(stream)
    graph.launch(stream)
    assert value_of(counter) == 6


@pytest.mark.parametrize(
    "forbidden",
    [
        driver.cuStreamSynchronize,
        lambda _: driver.cuCtxSynchronize(),
        lambda _: driver.cuMemAlloc(8),
    ],
    ids=["stream sync", "context sync", "allocation"],
)
def test_a_sync_or_an_allocation_breaks_a_capture(stream, forbidden):
    checked(driver.cuStreamBeginCapture(stream.handle, GLOBAL_MODE))
    status = forbidden(stream.handle)[0]
    ended = driver.cuStreamEndCapture(stream.handle)[0]
    assert status == Result.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
    assert ended == Result.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED


def test_a_graph_may_allocate_in_stream_order(stream, increment, counter):
    checked(driver.cuStreamBeginCapture(stream.handle, GLOBAL_MODE))
    scratch = checked(driver.cuMemAllocAsync(4, stream.handle))
    checked(driver.cuMemsetD32Async(scratch, 40, 1, stream.handle))
    launch(stream, LaunchConfig(grid=1, block=2), increment, int(scratch))
    checked(driver.cuMemcpyDtoDAsync(counter, scratch, 4, stream.handle))
    checked(driver.cuMemFreeAsync(scratch, stream.handle))
    graph = checked(driver.cuGraphInstantiate(checked(driver.cuStreamEndCapture(stream.handle)), 0))
    checked(driver.cuGraphLaunch(graph, stream.handle))
    assert value_of(counter) == 42


def test_the_clock_is_repeatable_and_each_stream_has_its_own(
    emulated, device, stream, increment, counter
):
    def milliseconds(blocks, on):
        start = stream.record(options={"timing_enabled": True})
        launch(on, LaunchConfig(grid=blocks, block=32), increment, counter)
        return stream.record(options={"timing_enabled": True}) - start

    assert milliseconds(64, stream) == milliseconds(64, stream) > milliseconds(8, stream) > 0
    assert milliseconds(64, device.create_stream()) == 0


@pytest.mark.parametrize(("kept", "faults"), [(True, ["deadlock"]), (False, [])])
def test_setmaxnreg_counts_only_where_the_assembler_kept_it(emulated, device, kept, faults):
    if device.arch != "90":
        pytest.skip("setmaxnreg needs sm_90")
    source = """extern "C" __global__ __launch_bounds__(384, 1) void greedy(int *counter) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    }"""
    options = ProgramOptions(arch="sm_90a", lineinfo=True)
    code = Program(source, "c++", options).compile("cubin" if kept else "ptx")
    if not kept:  # PTX is assembled by nvJitLink, which drops the instruction
        code = Program(bytes(code.code).decode(), "ptx", options).compile("cubin")
    checked((raw_launch(code.get_kernel("greedy"), 0, block=(384, 1, 1)),))
    assert [fault.kind for fault in emulated.recover()] == faults


def test_a_copy_past_the_end_and_a_huge_allocation_are_errors(counter):
    assert driver.cuMemsetD8(counter, 0, 1 << 30)[0] == Result.CUDA_ERROR_INVALID_VALUE
    assert driver.cuMemAlloc(1 << 50)[0] == Result.CUDA_ERROR_OUT_OF_MEMORY


def test_a_call_that_is_not_modelled_says_so(emulated, device, caplog):
    assert driver.cuCtxResetPersistingL2Cache()[0] == Result.CUDA_ERROR_NOT_SUPPORTED
    assert "cuCtxResetPersistingL2Cache" in caplog.text


@pytest.mark.parametrize(
    ("stride", "box", "accepted"),
    [(64, 32, True), (72, 32, False), (64, 4, False), (64, 64, False)],
)
def test_a_tensor_map_must_keep_the_documented_limits(device, counter, stride, box, accepted):
    if int(device.arch) < 90:
        pytest.skip("tensor maps need sm_90")
    status, _ = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        2,
        counter,
        [driver.cuuint64_t(32), driver.cuuint64_t(8)],
        [driver.cuuint64_t(stride)],
        [driver.cuuint32_t(box), driver.cuuint32_t(8)],
        [driver.cuuint32_t(1)] * 2,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    assert (status == Result.CUDA_SUCCESS) == accepted

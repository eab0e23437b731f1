"""A Triton kernel is tuned on PyTorch's tensors. A rehearsal uses Triton's interpreter."""

import pytest

from rudatune import LocalTuner, Space, TunableSet, get_device
from tests.gpu_check.cases import IS_REHEARSAL, Case, gpu_library

triton, torch = pytest.importorskip("triton"), pytest.importorskip("torch")

from rudatune.triton import autotune  # noqa: E402
from tests.benchmarks.triton_gemm import gemm  # noqa: E402

M, N, K = (40, 48, 64) if IS_REHEARSAL else (1000, 1024, 2048)


@pytest.fixture
def case():
    return Case("matmul", (M, N, K), "float16")


@pytest.fixture
def tensors(case):
    if not IS_REHEARSAL:
        gpu_library("torch")
    a, b = (torch.from_numpy(x).to("cpu" if IS_REHEARSAL else "cuda") for x in case.operands)
    return a, b, a.new_full((M, N), torch.nan)


def grid(config):
    return triton.cdiv(M, config["TILE_M"]), triton.cdiv(N, config["TILE_N"])


def test_a_set_of_triton_kernels_is_checked_and_tuned(case, tensors, record_property):
    def with_tile(**tile):
        def launch(a, b, out):
            gemm[grid](a, b, out, M, N, K, **tile)

        return launch

    space = Space({"TILE_M": [32, 128], "TILE_N": [64, 128], "TILE_K": [32]})
    tunables = TunableSet(lambda a, b, out: a.shape, read_only=(0, 1))
    tunables = tunables.with_space("gemm", space, with_tile)
    tuner, device = LocalTuner("gpu_check.triton"), get_device(tensors[0])
    tuner.execute(device, tunables, tensors)
    case.check(tensors[2])
    decision = tuner.lookup(device, tunables, tensors)
    assert [trial.status for trial in decision.trials] == ["ok"] * 4
    record_property("winner", decision.winner)


def test_the_drop_in_autotune_tunes_once_and_is_right(case, tensors, record_property):
    tiles = [{"TILE_M": m, "TILE_N": 64, "TILE_K": 32} for m in (32, 64, 128)]
    kernel = autotune([*map(triton.Config, tiles)], key=["m", "n", "k"])(gemm)
    for _ in ("cold", "warm"):
        tensors[2].fill_(torch.nan)
        kernel[grid](*tensors, M, N, K)
        case.check(tensors[2])
    assert kernel.tuner.stats.tunings == 1
    record_property("winner", str(kernel.best_config))


def test_on_a_gpu_the_kernels_are_compiled_and_not_interpreted():
    assert bool(triton.knobs.runtime.interpret) == IS_REHEARSAL

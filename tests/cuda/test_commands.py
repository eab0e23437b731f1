"""`tune` and `bench` with `--device cuda`, and misses that were recorded on a GPU."""

import json

import numpy as np
import pytest
from numba import cuda

import rudatune
from rudatune import emulator, ops
from rudatune.cli import main
from rudatune.offline.bench import comparison

pytestmark = pytest.mark.usefixtures("warm_kernels")

QUICK = ["--max-trials", "1", "--preset", "fast", "--workers", "1", "--json"]


def test_bench_agrees_with_torch_and_claims_no_speed_on_the_emulator(tmp_path, capsys):
    torch = pytest.importorskip("torch")
    if not emulator.is_installed() and not torch.cuda.is_available():
        pytest.skip("this build of PyTorch cannot use the GPU")
    path = tmp_path / "convs.csv"
    path.write_text("in_channels,out_channels,in_spatial,kernel,stride\n8,8,6x6,3,2")
    options = ["--op", "dgrad", "--device", "cuda", "--dtype", "float16", "--against", "torch"]
    assert main(["bench", str(path), *options, *QUICK]) == 0
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert row["difference"] < 2e-3
    assert ("ratio" in row) == ("seconds" in row) == (not emulator.is_installed())


def test_bench_sets_pytorchs_flags_before_it_tunes(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    if not emulator.is_installed() and not torch.cuda.is_available():
        pytest.skip("this build of PyTorch cannot use the GPU")
    flags, seen = torch.backends.cuda.matmul, []

    def note_the_flag(prepared):
        seen.append(flags.allow_tf32)
        raise RuntimeError("that is all that this test needs")

    monkeypatch.setattr(comparison, "tune_prepared", note_the_flag)
    (path := tmp_path / "gemms.csv").write_text("m,n,k\n8,8,8")
    for tf32 in ["--tf32"], []:
        main(["bench", str(path), "--device", "cuda", "--against", "torch", *tf32, *QUICK])
    assert seen == [True, False]


@pytest.mark.slow
def test_a_miss_recorded_on_a_gpu_is_tuned_there(tmp_path, capsys):
    a = cuda.to_device(np.ones((8, 9), np.float32))[:, 1:]
    b = cuda.to_device(np.ones((8, 8), np.float32))
    with rudatune.configure(mode="strict", record=tmp_path / "misses.jsonl"):
        with pytest.raises(rudatune.NotTuned):
            ops.matmul(a, b)
        assert main(["tune", str(tmp_path / "misses.jsonl"), *QUICK]) == 0
        assert json.loads(capsys.readouterr().out)["tunings"] == 1
        assert (ops.matmul(a, b).copy_to_host() == 8).all()

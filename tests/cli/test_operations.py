"""`tune` and `bench` on the built-in operations."""

import json
import statistics
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import rudatune
from rudatune import ops
from rudatune.offline.bench import sides
from rudatune.offline.bench.timing import time_in_turns
from rudatune.testing import FakeDevice
from tests.cli.running import FIXTURES

pytestmark = pytest.mark.usefixtures("warm_kernels")

QUICK = "--max-trials", 2, "--preset", "fast", "--threads", 1, "--workers", 1
CONVS = """\
name,batch,in_channels,out_channels,in_spatial,kernel,stride,padding,dilation
uneven,2,16,16,7x6,3x2,2x1,0:1 2:1,1x2
line,2,16,16,9,3,1,1,1
"""
GEMMS = "m,n,k,trans_a,trans_b\n16,5,7,true,false\n16,12,7,false,true\n"


def written(name, text):
    Path(name).write_text(text)
    return name


def test_a_network_has_three_passes_of_batch_8_unless_told_otherwise(cli):
    def listed(*words):
        problems = cli("tune", "ResNet-50", "--dry-run", "--json", *words).json["problems"]
        return len(problems), {(p["op"], p["batch"], p["dtype"]) for p in problems}

    assert listed() == (69, {(op, 8, "float32") for op in ("forward", "dgrad", "wgrad")})
    assert listed("--op", "conv_dgrad", "--batch", 2, "--dtype", "fp16") == (
        23,
        {("dgrad", 2, "float16")},
    )
    assert listed("--op", "fwd,wgrad", "--only", "res5")[0] == 12
    assert listed("--op", "dgrad", "--max-multiply-adds", "2e8")[0] == 1


@pytest.mark.slow
def test_tuning_a_list_serves_the_calls_that_it_describes(cli):
    convs = written("convs.csv", CONVS)
    first = cli("tune", convs, "--op", "dgrad", "--json", *QUICK).json
    assert first["tunings"] == 2
    row = first["results"][1]
    assert row["gflops"] == pytest.approx(2e-9 * (2 * 9 * 16 * 16 * 3) / row["seconds"])
    assert row["reference"] == "fallback" and row["gain"] > 0
    assert row["winner"] in cli("show", row["id"], "--op", "dgrad").out
    again = cli("tune", convs, "--op", "dgrad", "--threads", 1).out
    assert "vs fallback" in again and "2 problems: 0 tuned, 2 already stored" in again
    out_grad, weights = np.ones((2, 9, 16), np.float32), np.ones((16, 3, 16), np.float32)
    with rudatune.configure(mode="strict", threads=1):
        assert ops.conv_dgrad(out_grad, weights, (2, 9, 16), ops.ConvOptions(padding=1)).max() == 48


def test_a_problem_that_does_not_fit_fails_alone(cli):
    gemms = written("gemms.csv", "name,m,n,k\nhuge,9000000,9000000,9000000\nsmall,16,5,7")
    ran = cli("tune", gemms, *QUICK)
    assert ran.status == 1 and "huge (matmul)" in ran.err and "does not fit" in ran.err
    assert "1 tuned, 0 already stored, 1 failed" in ran.out


def test_recorded_calls_are_tuned_with_their_own_layouts(cli):
    x, weights = np.ones((2, 9, 33), np.float32)[:, ::-1, 1:17], np.ones((16, 3, 16), np.float32)
    a, b = np.ones((3, 7, 5), np.float32).mT, np.ones((7, 16), np.float32)

    def call_both():
        return ops.conv_forward(x, weights, bias=b[0]).max(), ops.matmul(a, b).max()

    with rudatune.configure(mode="frozen", record="misses.jsonl", threads=1):
        call_both()
    assert cli("tune", "misses.jsonl", "--json", *QUICK).json["tunings"] == 2
    with rudatune.configure(mode="strict", threads=1):
        assert call_both() == (49, 7)
    assert "drop --dtype" in cli("tune", "misses.jsonl", "--dtype", "float16").refusal


def test_recorded_fused_calls_and_layers_are_tuned_under_their_own_keys(cli):
    torch = pytest.importorskip("torch")
    from rudatune.torch import conv1d

    x, a = np.ones((2, 9, 4), np.float32), np.ones((4, 4), np.float32)

    def call_all():
        fused = ops.conv_forward(x, ops.pack(a[:, None]), residual=x, activation="relu")
        layer = conv1d(torch.ones(2, 4, 9), torch.ones(4, 4, 1), torch.ones(4))
        return fused.max(), ops.matmul(x, a, bias=a[0]).max(), layer.max()

    with rudatune.configure(mode="frozen", record="misses.jsonl", threads=1):
        call_all()
    assert cli("tune", "misses.jsonl", "--json", *QUICK).json["tunings"] == 3
    with rudatune.configure(mode="strict", threads=1):
        assert call_all() == (5, 5, 5)


def test_a_recorded_operation_is_checked_like_any_call(cli):
    miss = json.loads((FIXTURES / "misses_v1.jsonl").read_text().splitlines()[0])
    miss["inputs"][3]["shape"][1] -= 1
    ran = cli("tune", written("misses.jsonl", json.dumps(miss)))
    assert ran.status == 1 and "out has shape" in ran.err


def test_every_pass_agrees_with_torch_and_is_summed_up(cli, monkeypatch):
    torch = pytest.importorskip("torch")
    threads, threads_while_timed = torch.get_num_threads(), set()

    def watched(*arguments):
        threads_while_timed.add(torch.get_num_threads())
        threads_while_timed.update(pool["num_threads"] for pool in threadpool_info())
        return time_in_turns(*arguments)

    monkeypatch.setattr("rudatune.offline.bench.comparison.time_in_turns", watched)
    command = "bench", written("convs.csv", CONVS), "--against", "torch", "--rounds", 1
    result = cli(*command, "--json", *QUICK).json
    assert threads_while_timed == {result["threads"]} == {1}
    torch.set_num_threads(threads)
    assert len(result["results"]) == 6
    for row in result["results"]:
        assert row["difference"] < 1e-5 and row["peer"] in ("channels_last", "channels_first")
        assert row["ratio"] == pytest.approx(row["peer_seconds"] / row["seconds"])
    for operation, summary in result["by_op"].items():
        ratios = [row["ratio"] for row in result["results"] if row["op"] == operation]
        assert summary["geometric_mean"] == pytest.approx(statistics.geometric_mean(ratios))
        assert summary["minimum"] == min(ratios)


@pytest.mark.parametrize("peer", ["numpy", "untuned", "reference"])
def test_gemms_are_timed_against_each_peer(cli, peer):
    ran = cli("bench", written("gemms.csv", GEMMS), "--against", peer, "--rounds", 1, *QUICK)
    assert ran.status == 0 and f"matmul against {peer}, 2 problems: geometric mean" in ran.out


def test_results_that_differ_get_no_ratio(cli, monkeypatch):
    def off_by_a_little(work):
        return sides.Side(lambda: 1.01 * np.matmul(*work.inputs[:2]))

    monkeypatch.setattr("rudatune.offline.bench.comparison.numpy_side", off_by_a_little)
    ran = cli("bench", written("gemms.csv", GEMMS), "--against", "numpy", *QUICK)
    assert ran.status == 1 and "the results differ" in ran.err and "geometric" not in ran.out


def test_sides_take_turns_so_that_a_slowing_clock_is_fair_to_both():
    device = FakeDevice()

    def taking(seconds):
        return lambda: device.spend(seconds * (1 + device.now))

    calls = {"quick": taking(0.02), "slow": taking(0.04)}
    times = time_in_turns(calls, lambda: device._backend.stopwatch(None, (), None), rounds=20)
    assert device.now > 2 and times["slow"] / times["quick"] == pytest.approx(2, rel=0.05)

"""What the drop-in compares, and when it runs no trial."""

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

from triton import Config, cdiv  # noqa: E402

from rudatune import configure  # noqa: E402
from rudatune.triton import autotune  # noqa: E402
from tests.triton import kernels  # noqa: E402
from tests.triton.test_autotune import BLOCKS, along, pytestmark, random, statuses  # noqa: E402, F401


@pytest.fixture(autouse=True)
def quick_races():
    with configure(preset="fast"):
        yield


def whole_blocks_of(n):
    return lambda meta: (n // meta["BLOCK"],)


@pytest.mark.parametrize("before", ["garbage", "zeros to add to", "the same sums", "integers"])
def test_partial_sums_are_compared_by_their_sum(before, cli, warned):
    x = (100 * random(256)).int() if before == "integers" else random(256) - 0.5
    parts = torch.full((8,), 0 if "zeros" in before else 77, dtype=x.dtype)
    for block in (32, 64) if before == "the same sums" else ():
        kernels.partial_sums[(256 // block,)](x, parts, 256, block)
    kernel = autotune(BLOCKS, ["n"])(kernels.partial_sums)
    kernel[along(256)](x, parts, 256, ADD="zeros" in before)
    written = parts[: 256 // kernel.best_config.kwargs["BLOCK"]]
    torch.testing.assert_close(written.sum(), x.sum())
    assert (statuses(cli), warned()) == (["ok", "ok"], [])


@pytest.mark.parametrize("is_spoiled", [False, True])
def test_a_full_output_beside_partial_sums_is_still_compared_element_by_element(is_spoiled, cli):
    def mark_last_row(args):
        args["dx"][-1, :2] = torch.tensor([1.0, -1.0]) * args["BLOCK"] * is_spoiled

    configs = [Config({"BLOCK": block}, pre_hook=mark_last_row) for block in (4, 8)]
    x, dx, dw = random(32, 8), torch.zeros(33, 8), torch.zeros(8, 8)
    autotune(configs, [])(kernels.scale_backward)[along(32)](x, dx, dw, 32)
    torch.testing.assert_close(dw.sum(0), x.sum(0))
    assert statuses(cli) == ["ok", "wrong" if is_spoiled else "ok"]


def test_partial_sums_that_add_up_to_less_are_wrong_and_the_remedies_are_named(cli, warned):
    autotune(BLOCKS, [])(kernels.partial_sums)[whole_blocks_of(160)](random(160), random(5), 160)
    assert statuses(cli) == ["ok", "wrong"]
    assert "`check`" in warned()[0] and "parts in `scratch`" in warned()[0]


def test_a_dropped_remainder_is_wrong_however_little_it_adds_to_the_sum(cli):
    x, y = random(160), torch.zeros(160)
    x[128:] = torch.tensor([5.0, -5.0] * 16)
    autotune(BLOCKS, [])(kernels.double)[whole_blocks_of(160)](x, y, 160)
    assert torch.equal(y, 2 * x) and statuses(cli) == ["ok", "wrong"]


def test_a_winner_that_drops_a_remainder_is_caught_on_a_later_size(warned):
    kernel = autotune([Config({"BLOCK": 2}), Config({"BLOCK": 64})], [])(kernels.double)
    for n, block in (128, 64), (96, 2):
        x, y = random(n), torch.zeros(n)
        kernel[whole_blocks_of(n)](x, y, n)
        assert torch.equal(y, 2 * x) and kernel.best_config.kwargs["BLOCK"] == block
    assert len(warned()) == 1


def test_a_later_check_resets_nothing_of_the_callers_and_accepts_partial_sums(warned):
    total = autotune(BLOCKS, [], reset_to_zero=["out"])(kernels.total)
    partial, out, parts = autotune(BLOCKS, [])(kernels.partial_sums), torch.ones(1), torch.ones(8)
    for n in 256, 200, 131, 131:
        total[along(n)](x := torch.arange(float(n)), out, n)
        partial[along(n)](x, parts, n)
        assert parts[: cdiv(n, partial.best_config.kwargs["BLOCK"])].sum() == x.sum()
    assert (out.item(), warned()) == (sum(n * (n - 1) / 2 for n in (256, 200, 131, 131)), [])


@pytest.mark.parametrize(
    ("kernel", "options", "status"),
    [
        (kernels.rounded_product, {}, "ok"),
        (kernels.rounded_product, {"tolerance": 1e-5}, "wrong"),
        (kernels.precise_product, {}, "wrong"),
    ],
)
def test_the_tolerance_follows_the_precision_of_a_dot(kernel, options, status, cli):
    autotune(BLOCKS, [], **options)(kernel)[(1,)](random(16, 16), random(16, 16), random(16, 16))
    assert statuses(cli) == ["ok", status]


def test_a_check_sees_the_kernels_arguments_in_order(cli):
    seen = []

    def same_sum(key, got, want):
        seen.append((key.n, got.inputs[2], len(got.inputs)))
        return bool(got.inputs[1].sum() > want.inputs[1].sum())

    kernel = autotune(BLOCKS, ["n"], check=same_sum, read_only=["x"])(kernels.double)
    kernel[along(64)](random(64), n=64, y=torch.zeros(64))
    assert ({*seen}, statuses(cli)) == ({(64, 64, 3)}, ["ok", "wrong"])


def test_checking_can_be_turned_off(cli):
    kernel = autotune(BLOCKS, [], check=False)(kernels.double)
    kernel[whole_blocks_of(160)](random(160), torch.zeros(160), 160)
    assert statuses(cli) == ["ok", "ok"]


def test_only_a_read_only_argument_is_the_callers_own_in_trials():
    x, y, seen = random(64), torch.zeros(64), set()

    def note(args, reset_only=False):
        seen.update([] if reset_only else [tuple(args[n].data_ptr() for n in "xy")])

    autotune(BLOCKS, [], pre_hook=note, read_only="x")(kernels.double)[along(64)](x, y, 64)
    assert seen and all(ours == x.data_ptr() and other != y.data_ptr() for ours, other in seen)


def test_what_a_kernel_writes_beyond_a_view_is_compared_too(cli):
    halves = torch.zeros(2, 128)
    kernel = autotune(BLOCKS, [])(kernels.add_to_both_halves)
    kernel[lambda meta: (96 // meta["BLOCK"],)](halves[0, :1], 128)
    assert halves.sum(1).tolist() == [96, 192] and statuses(cli) == ["ok", "wrong"]


@pytest.mark.parametrize("form", ["a table", "an integer"])
def test_a_kernel_that_makes_pointers_runs_once_untuned(form, warned):
    x = torch.zeros(8)
    if form == "a table":
        kernel, arguments = kernels.increment_through, [torch.tensor([x.data_ptr()])]
    else:
        kernel, arguments = kernels.increment_at, [x.data_ptr(), torch.zeros(1)]
    kernel = autotune(BLOCKS, [])(kernel)
    for _ in range(2):
        kernel[(1,)](*arguments)
    assert (x[0], kernel.best_config, kernel.tuner.stats.tunings) == (2, BLOCKS[0], 0)
    assert ["read_only" in text and "reset" in text for text in warned()] == [True]


def test_such_a_kernel_is_tuned_on_the_authors_word():
    x = torch.zeros(8)
    table = torch.tensor([x.data_ptr()])
    undone = autotune(BLOCKS, [], reset=x.zero_)(kernels.increment_through)
    undone[(1,)](table)
    assert (x[0], undone.tuner.stats.tunings) == (1, 1)
    repeated = autotune(BLOCKS, [], read_only=["table"], version="2")(kernels.increment_through)
    repeated[(1,)](table)
    assert repeated.tuner.stats.tunings == 1


def test_a_cast_of_a_tensors_own_pointer_is_tuned(cli):
    x = torch.zeros(1)
    autotune(BLOCKS, [])(kernels.increment_bits)[(1,)](x)
    assert (x.view(torch.int32).item(), statuses(cli)) == (1, ["ok", "ok"])

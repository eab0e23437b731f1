"""PyTorch's CPU tensors as operands, with PyTorch as a second independent answer."""

import runpy
from pathlib import Path

import pytest

from rudatune.kernels.cpu import staging
from rudatune.ops import ConvOptions, conv_dgrad, conv_forward, conv_wgrad, matmul
from rudatune.testing import each_candidate

torch = pytest.importorskip("torch")

OPTIONS = ConvOptions(stride=2, padding=1)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def operands(layout, dtype):
    torch.manual_seed(0)
    shapes = (2, 16, 9, 9), (32, 16, 3, 3), (2, 32, 5, 5)
    return [layout(torch.randn(shape).to(dtype)) for shape in shapes]


@pytest.mark.parametrize("layout", [channels_last, torch.Tensor.contiguous])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 5e-5), (torch.bfloat16, 4e-3)])
def test_every_candidate_agrees_with_autograd(layout, dtype, bound):
    tensors = [each.requires_grad_() for each in operands(layout, dtype)]
    exact_x, exact_weights, exact_grad = (each.double() for each in tensors)
    y = torch.nn.functional.conv2d(exact_x, exact_weights, stride=2, padding=1)
    answers = y, *torch.autograd.grad(y, (exact_x, exact_weights), exact_grad)
    x, weights, grad = (each.permute(0, 2, 3, 1) for each in tensors)
    calls = (
        lambda: conv_forward(x, weights, OPTIONS),
        lambda: conv_dgrad(grad, weights, x.shape, OPTIONS),
        lambda: conv_wgrad(x, grad, weights.shape, OPTIONS),
    )
    for call, want in zip(calls, answers, strict=True):
        for name, got in [*each_candidate(call), ("the winner", call())]:
            assert (got.dtype, got.is_contiguous(), got.requires_grad) == (dtype, True, False)
            assert (got.permute(0, 3, 1, 2) - want).abs().max() <= bound * want.abs().max(), name


def test_channels_last_tensors_are_not_copied(monkeypatch):
    monkeypatch.delattr(staging, "_StagedConv")
    x, weights, _ = (each.permute(0, 2, 3, 1) for each in operands(channels_last, torch.float32))
    assert len(list(each_candidate(lambda: conv_forward(x, weights, OPTIONS)))) > 3


def test_matmul_takes_tensors_and_refuses_a_mixture():
    a, b = torch.randn(5, 7), torch.randn(9, 7).T
    assert torch.allclose(matmul(a, b), a @ b, atol=1e-5)
    with pytest.raises(TypeError, match="of one kind"):
        matmul(a, b.numpy())


@pytest.mark.slow
def test_the_example_passes_gradcheck_and_trains_like_conv2d(capsys):
    example = Path(__file__).parents[2] / "examples" / "torch_conv.py"
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    assert "gradcheck passed" in printed
    assert "The losses agree" in printed

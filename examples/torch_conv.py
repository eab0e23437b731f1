"""rudatune's three convolution passes as a PyTorch layer, and a small network trained with it.

    python examples/torch_conv.py

PyTorch's shapes are `[N, C, H, W]` and rudatune's are `[N, H, W, C]`. Going between them only
makes a view, and a tensor in the `channels_last` memory format is then read where it lies.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rudatune.ops import ConvOptions, conv_dgrad, conv_forward, conv_wgrad


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: ConvOptions
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.options = options
        y = conv_forward(x.movedim(1, -1), weight.movedim(1, -1), options, bias=bias)
        # Detached, or PyTorch would refuse an in-place ReLU on what is a view.
        return y.movedim(-1, 1).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, grad = (each.movedim(1, -1) for each in (*ctx.saved_tensors, out_grad))
        x_grad = weight_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = conv_dgrad(grad, weight, x.shape, ctx.options).movedim(-1, 1)
        if ctx.needs_input_grad[1]:
            weight_grad = conv_wgrad(x, grad, weight.shape, ctx.options).movedim(-1, 1)
        if ctx.needs_input_grad[2]:
            bias_grad = grad.flatten(end_dim=-2).sum(0)
        return x_grad, weight_grad, bias_grad, None


class TunedConv2d(nn.Conv2d):
    """`nn.Conv2d` with numeric zero padding, computed by rudatune."""

    def forward(self, x: Tensor) -> Tensor:
        options = ConvOptions(self.stride, self.padding, self.dilation, self.groups)
        return Convolution.apply(x, self.weight, self.bias, options)


def check_gradients() -> None:
    shapes = (2, 4, 6, 5), (6, 2, 3, 3), (6,)
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    options = ConvOptions(stride=(2, 1), padding=1, dilation=(1, 2), groups=2)
    torch.autograd.gradcheck(Convolution.apply, (*tensors, options))
    print("gradcheck passed")


def train(conv: type[nn.Conv2d], steps: int = 30) -> list[float]:
    """Learn whether noisy stripes run across or down."""
    torch.manual_seed(0)
    network = nn.Sequential(
        conv(3, 16, 3, padding=1),
        nn.ReLU(inplace=True),
        conv(16, 16, 3, stride=2, padding=1, groups=16),
        conv(16, 32, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 2),
    ).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for _ in range(steps):
        labels, stripes = torch.randint(2, (32,)), 2 * torch.randn(32, 3, 16, 1)
        images = torch.where(labels.view(-1, 1, 1, 1) == 1, stripes, stripes.mT)
        images = images + 0.3 * torch.randn(32, 3, 16, 16)
        scores = network(images.contiguous(memory_format=torch.channels_last))
        loss = nn.functional.cross_entropy(scores, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    torch.manual_seed(0)
    check_gradients()
    ours, theirs = train(TunedConv2d), train(nn.Conv2d)
    print("step  rudatune  nn.Conv2d")
    for step in range(4, len(ours), 5):
        print(f"{step + 1:4}  {ours[step]:8.5f}  {theirs[step]:9.5f}")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
    assert ours[-1] < ours[0] / 2
    print("The losses agree.")


if __name__ == "__main__":
    main()

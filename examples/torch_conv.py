"""Train a small network with tuned convolutions, beside the same network with PyTorch's own.

python examples/torch_conv.py
"""

import torch
from torch import nn

import rudatune.torch


def check_gradients() -> None:
    shapes = (2, 4, 6, 5), (6, 2, 3, 3), (6,)
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    stride, padding, dilation, groups = (2, 1), 1, (1, 2), 2
    torch.autograd.gradcheck(rudatune.torch.conv2d, (*tensors, stride, padding, dilation, groups))
    print("gradcheck passed")


def train(tuned: bool, steps: int = 30) -> list[float]:
    """Learn whether noisy stripes run across or down."""
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 16, 3, stride=2, padding=1, groups=16),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 2),
    ).to(memory_format=torch.channels_last)
    if tuned:
        rudatune.torch.convert(network)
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
    ours, theirs = train(tuned=True), train(tuned=False)
    print("step  rudatune  nn.Conv2d")
    for step in range(4, len(ours), 5):
        print(f"{step + 1:4}  {ours[step]:8.5f}  {theirs[step]:9.5f}")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
    assert ours[-1] < ours[0] / 2
    print("The losses agree.")


if __name__ == "__main__":
    main()

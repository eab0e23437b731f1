"""The convolutions of well-known networks, worked out from their architectures."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from rudatune.kernels.tasks import ConvProblem

DEFAULT_BATCH = 8


def resnet50(batch: int) -> dict[str, ConvProblem]:
    """The distinct layers of ResNet-50 v1.5, each under the name of the first like it."""
    first_names: dict[ConvProblem, str] = {}
    for name, size, in_channels, out_channels, kernel, stride in _resnet50_layers():
        problem = ConvProblem(
            batch=batch,
            in_channels=in_channels,
            out_channels=out_channels,
            in_spatial=(size, size),
            kernel=(kernel, kernel),
            stride=(stride, stride),
            padding=((kernel // 2, kernel // 2),) * 2,
            dilation=(1, 1),
        )
        first_names.setdefault(problem, name)
    return {name: problem for problem, name in first_names.items()}


def _resnet50_layers() -> Iterator[tuple[str, int, int, int, int, int]]:
    """Name, input size, input and output channels, kernel size and stride."""
    yield "conv1", 224, 3, 64, 7, 2
    size, channels = 56, 64  # after the pooling
    for stage, (width, blocks) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)], start=2):
        for letter in "abcdef"[:blocks]:
            block = f"res{stage}{letter}"
            stride = 2 if letter == "a" and stage > 2 else 1
            if letter == "a":
                yield f"{block}_branch1", size, channels, 4 * width, 1, stride
            yield f"{block}_branch2a", size, channels, width, 1, 1
            yield f"{block}_branch2b", size, width, width, 3, stride  # v1.5 strides here
            size, channels = size // stride, 4 * width
            yield f"{block}_branch2c", size, width, channels, 1, 1


NETWORKS: dict[str, Callable[[int], dict[str, ConvProblem]]] = {"resnet50": resnet50}

"""Convert a pretrained ResNet-50, and check that its logits are still PyTorch's.

    pip install transformers
    python examples/pretrained.py [NAME_OR_FOLDER]    # by default microsoft/resnet-50

The first run downloads the model, and tunes each of its kinds of layer.
"""

import argparse

import torch

import rudatune.torch
from rudatune import ops


def logits_of(model, images):
    with torch.inference_mode():
        output = model(images)
    return getattr(output, "logits", output)


def compare(model, size=224):
    model = model.eval().to(memory_format=torch.channels_last)
    images = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    want = logits_of(model, images)

    rudatune.torch.convert(model)

    got = logits_of(model, images)
    error = (got - want).abs().max() / want.abs().max()
    assert error < 1e-4, f"the logits are off by {error:.1e}"
    print(f"The logits match: the largest error is {error:.1e} of the largest value.")
    print(f"Tuned {ops.TUNER.stats.tunings} keys, and found {ops.TUNER.stats.loads} stored.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="microsoft/resnet-50")
    name = parser.parse_args().model

    from transformers import AutoModelForImageClassification

    compare(AutoModelForImageClassification.from_pretrained(name))


if __name__ == "__main__":
    main()

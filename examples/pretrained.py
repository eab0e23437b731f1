"""Freeze a pretrained image model, or convert it, and check that its logits are still PyTorch's.

    pip install transformers
    python examples/pretrained.py [NAME_OR_FOLDER]    # by default microsoft/resnet-50

    pip install timm
    python examples/pretrained.py timm/resnet18.a1_in1k

The first run downloads the model, and tunes each of its kinds of layer at each batch size.
"""

import argparse
import copy

import torch

import rudatune.torch
from rudatune import ops


def load(name):
    if name.startswith("timm/"):
        import timm

        return timm.create_model(f"hf_hub:{name}", pretrained=True)
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained(name)


def logits_of(model, images):
    with torch.inference_mode():
        output = model(images)
    return getattr(output, "logits", output)


def compare(model, size=224, batches=(1, 4), convert=False):
    model.eval()
    if convert:
        fast = rudatune.torch.convert(copy.deepcopy(model).to(memory_format=torch.channels_last))
    else:
        fast = rudatune.torch.freeze(model)

    for batch in batches:
        images = torch.randn(batch, 3, size, size, generator=torch.Generator().manual_seed(0))
        got, want = logits_of(fast, images), logits_of(model, images)
        error = (got - want).abs().max() / want.abs().max()
        assert error < 1e-4, f"the logits are off by {error:.1e}"
        print(f"The logits match at batch {batch}: off by at most {error:.1e} of the largest.")
    print(f"Tuned {ops.TUNER.stats.tunings} keys, and found {ops.TUNER.stats.loads} stored.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="microsoft/resnet-50")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--convert", action="store_true", help="in place of freezing it")
    arguments = parser.parse_args()
    compare(load(arguments.model), batches=arguments.batches, convert=arguments.convert)


if __name__ == "__main__":
    main()

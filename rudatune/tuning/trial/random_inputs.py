"""Seeded random floats in place of inputs on which a check would prove nothing."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rudatune.tuning.trial.compare import TOLERANCES
from rudatune.tuning.trial.copies import Inputs, TrialCopies


def with_random_floats(
    inputs: Inputs, stream: int | None, seed: int, *, positive: bool
) -> Inputs | None:
    """A copy of `inputs` with every float array refilled, or `None` if there is none.

    Integers stay, since they may be indices or sizes.
    """
    copies = TrialCopies(inputs, (), stream)
    refilled = copies.fresh()
    generator = np.random.default_rng(seed)
    found = False
    for region in copies.regions:
        floats = [span for span in region.spans if span.dtype_name in TOLERANCES]
        if not floats:
            continue
        found = True
        data = region.memory.read(region.address, region.size)
        for span in floats:
            values = _draw(generator, span.shape, positive)
            if span.dtype_name.startswith("complex"):
                values = values + 1j * _draw(generator, span.shape, positive)
            elif span.dtype_name == "bfloat16":
                values = np.asarray(values).view(np.uint32) >> 16
            span.view_in(data, region.origin)[...] = values
        region.memory.write(region.address, data)
    return refilled if found else None


def _draw(generator: np.random.Generator, shape: tuple[int, ...], positive: bool) -> NDArray[Any]:
    if positive:
        return generator.random(shape, np.float32) + np.float32(0.25)
    return generator.standard_normal(shape, np.float32)

"""Seeded random floats in place of inputs on which a check would prove nothing."""

from __future__ import annotations

import numpy as np

from rudatune.tuning.trial.copies import Inputs, TrialCopies
from rudatune.values.floats import format_of, random_fractions


def with_random_floats(inputs: Inputs, stream: int | None, seed: int) -> Inputs | None:
    """A copy of `inputs` with every float array refilled, or `None` if there is none.

    The values are from 0 up to 1, which most kernels take. Integers stay, since they may be
    indices or sizes.
    """
    copies = TrialCopies(inputs, (), stream)
    refilled = copies.fresh()
    generator = np.random.default_rng(seed)
    found = False
    for region in copies.regions:
        if floats := [span for span in region.spans if format_of(span.dtype_name)]:
            found = True
            data = region.memory.read(region.address, region.size)
            for span in floats:
                values = random_fractions(generator, span.shape, span.dtype_name)
                span.view_in(data, region.origin)[...] = values
            region.memory.write(region.address, data)
    return refilled if found else None

"""Inputs whose floats are moved by a rounding step, which show how exact the reference is."""

from __future__ import annotations

import numpy as np

from rudatune.tuning.trial.copies import Inputs, TrialCopies
from rudatune.values.floats import decode, format_of


def nudged(inputs: Inputs, stream: int | None, seed: int, share: float = 0) -> Inputs | None:
    """A copy of `inputs` with each float moved up or down, or `None` if no array has any.

    Each moves by one step, or by about `share` of its size. Zeros and infinities are exact, so they
    stay.
    """
    copies = TrialCopies(inputs, (), stream)
    moved, generator, has_floats = copies.fresh(), np.random.default_rng(seed), False
    for region in copies.regions:
        spans = [(span, format_of(span.dtype_name)) for span in region.spans]
        data = region.memory.read(region.address, region.size)
        for span, floats in spans:
            values = span.view_in(data, region.origin)
            if floats is None or not values.dtype.isnative or values.real.itemsize > 8:
                continue
            has_floats, steps = True, max(1, int(share * 2**floats.fraction_bits))
            for part in (values.real, values.imag) if values.dtype.kind == "c" else (values,):
                bits = part.view(f"i{part.itemsize}")
                changes = generator.choice(np.array([-steps, steps], bits.dtype), bits.shape)
                new = np.asarray(bits + changes).view(part.dtype)
                before, after = (decode(each, span.dtype_name) for each in (part, new))
                is_movable = np.isfinite(before) & np.isfinite(after) & (before != 0) & (after != 0)
                np.copyto(part, new, where=is_movable)
        region.memory.write(region.address, data)
    return moved if has_floats else None

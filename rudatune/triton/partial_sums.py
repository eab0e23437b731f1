"""Outputs with one partial sum per block, of which each configuration writes another number."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rudatune.triton.launch import STORAGE, Arguments, launch_as_trial, tensors_among
from rudatune.values.floats import format_of

Launch = Callable[..., Any]


def launch_matching_sums(
    tolerance: float | None, reference: Launch, candidate: Launch, *inputs: Any
) -> Any:
    """A set's `second_run`. Partial sums that add up to the reference's are replaced by those."""
    compared, scratch = inputs[:2]
    outputs = dict(tensors_among(compared))
    # A broadcast tensor cannot be written. Its storage is among the tensors too.
    tensors = [t.detach() for _, t in tensors_among(compared | scratch) if 0 not in t.stride()]
    before = [tensor.clone() for tensor in tensors]

    def run(launch: Launch, name: str | None = None, blank: float = 0) -> tuple[Any, Arguments]:
        """Its result, and what it wrote. The output `name` starts as all `blank`."""
        for tensor, saved in zip(tensors, before, strict=True):
            tensor.copy_(saved)
        if name is not None:
            outputs[name].detach().fill_(blank)
        written = launch_as_trial(launch, *inputs)
        return written, written or {name: each.clone() for name, each in outputs.items()}

    got, want = run(candidate)[1], run(reference)[1]
    left_by_reference, matched = {name: each.clone() for name, each in outputs.items()}, []
    for name, output in outputs.items():
        if name.endswith(STORAGE) or _are_same(got[name], want[name]):
            continue
        # NaN shows what a kernel stores, and zero what it adds to.
        for blank in (math.nan, 0) if output.is_floating_point() else (0,):
            ours, theirs = (run(each, name, blank)[1][name] for each in (candidate, reference))
            if _are_partial_sums(name, ours, theirs, blank, tolerance):
                matched.append(name)
                break
    written = run(candidate)[0]
    for name in matched:
        outputs[name].detach().copy_(left_by_reference[name])
    return written and written | {name: want[name] for name in matched}


def _are_partial_sums(name: str, got: Any, want: Any, blank: float, share: float | None) -> bool:
    """Raises `ValueError` if the extents differ, and the values are no parts of one sum."""
    floats = format_of(str(want.dtype).removeprefix("torch."))
    share = 0 if floats is None else floats.tolerance if share is None else share
    got, want = (each.detach().cpu().double() for each in (got, want))
    in_got, in_want = (~each.isnan() & (each != blank) for each in (got, want))
    if in_got.sum() == in_want.sum():
        return False
    got, want = got.where(in_got, 0), want.where(in_want, 0)
    # Sums of other groups differ everywhere. A grid that drops a remainder differs only there.
    common = in_got & in_want & ((got != 0) | (want != 0))
    is_regrouped = 2 * (~got.isclose(want, share, 0))[common].sum() > common.sum()
    if is_regrouped and abs(got.sum() - want.sum()) <= share * max(abs(want.sum()), want.norm()):
        return True
    raise ValueError(
        f"it writes {int(in_got.sum())} elements of {name} and the reference "
        f"{int(in_want.sum())}, and they are not parts of the same sum. If both are right, give "
        f"`check` or list {name} in `scratch`"
    )


def _are_same(got: Any, want: Any) -> bool:
    return bool(((got == want) | ((got != got) & (want != want))).all())

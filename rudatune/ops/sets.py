"""The operations' tuner, and the set of candidates for each operation, device and array library."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, get_args

from rudatune import Device, LocalTuner, Tunable, TunableSet, Unsupported, get_device
from rudatune.fork_guard import imported
from rudatune.ops import cpu
from rudatune.ops.torch_candidate import extra_seconds, suits_onednn, torch_conv

# The reference is very slow, and the kernels are fuzzed, so calls are not checked.
# Change the version when a kernel changes enough to move winners.
TUNER = LocalTuner("rudatune.ops", version="strict_f32_v1", verify=False)

Operation = Literal["forward", "dgrad", "wgrad", "matmul"]
OpSet = TunableSet[Any, Any, *tuple[Any, ...]]
Candidates = Sequence[Tunable[Any]]


def algorithms(operation: Operation, device: Device | str) -> list[str]:
    """The families of an operation's candidates, which are the values for `algorithm=`.

    Args:
        operation: `"forward"`, `"dgrad"`, `"wgrad"` or `"matmul"`.
        device: A `Device`, or its name.

    Returns:
        The names, `"fallback"` first. Any other may refuse some shapes, dtypes or arrays.

    Raises:
        ValueError: There is no such operation.

    Example:
        >>> algorithms("matmul", "cpu")
        ['fallback', 'blas', 'gemm', 'streamed']
    """
    if operation not in get_args(Operation):
        names = ", ".join(map(repr, get_args(Operation)))
        raise ValueError(f"operation must be one of {names}, not {operation!r}")
    members = tunables_for(get_device(device), operation)._spec.members
    return list(dict.fromkeys(map(family_of, members)))


def tunables_for(
    device: Device, operation: Operation, tf32: bool = False, vendor: bool = True, threads: int = 0
) -> OpSet:
    """With `vendor`, the set has the array library's own kernel: `torch` or `cublas`.

    The sets with and without it have one name, and so share their results. To the tuner the
    vendor's kernel is then a candidate that was added since, and is raced when it can first run.
    `threads` is the array library's thread count, if it has one.
    """
    return TUNER.init_for_device(device, _build, operation, tf32, vendor, threads)


def _build(device: Device, operation: Operation, tf32: bool, vendor: bool, threads: int) -> OpSet:
    tunables: OpSet
    if device.kind == "cuda" and operation == "matmul":
        tunables = imported("rudatune.ops.cuda").matmul_tunables(device, tf32, with_cublas=vendor)
    elif device.kind == "cuda":
        tunables = imported("rudatune.ops.cuda").conv_tunables(device, operation, tf32)
    else:
        tunables = cpu.matmul_tunables() if operation == "matmul" else cpu.conv_tunables(operation)
    if operation != "matmul":
        own = tunables._spec.heuristic
        tunables = tunables.with_heuristic(functools.partial(_with_torch, own, device.kind))
        if vendor:
            tunables = tunables.with_(Tunable("torch", torch_conv))
        if vendor and threads:
            tunables = tunables._with(extra_seconds=extra_seconds)
    # Beside PyTorch's threads BLAS gets only one, so a win on NumPy's arrays says nothing here.
    is_beside_torch = device.kind == "cpu" and threads > 1
    last_resorts = frozenset(["fallback", "blas"] if is_beside_torch else [])
    tunables = tunables.with_reset(_reset_nothing)
    return tunables._with(threads=threads or None, last_resorts=last_resorts)


def _reset_nothing() -> None:
    """Tells the tuner that trials are safe to repeat, which spares it a run of the reference."""


@functools.cache
def with_torch_as_reference(tunables: OpSet) -> OpSet:
    """For a converted layer under PyTorch's deterministic flag, where the reference answers."""
    members = tunables._spec.members
    first = {name: member for name, member in members.items() if name == "torch"}
    return tunables._with(members={**first, **members})


def _with_torch(heuristic: Any, kind: str, key: Any, tunables: Candidates) -> Candidates:
    """cuDNN is usually faster than our kernels, and oneDNN only where ours must convert."""
    vendor = [each for each in tunables if each.name == "torch"]
    own = list(heuristic(key, [each for each in tunables if each.name != "torch"]))
    return vendor + own if vendor and (kind == "cuda" or suits_onednn(key)) else own + vendor


def family_of(name: str) -> str:
    return name.partition("[")[0]


def candidates_named(tunables: OpSet, algorithm: str, key: Any) -> list[Callable[..., Any]]:
    """The candidate of this name, or those of this family, the most likely first."""
    spec = tunables._spec
    if exact := spec.find(algorithm):
        return [exact.fn]
    family = [each for each in spec if family_of(each.name) == algorithm]
    if not family:
        names = ", ".join(dict.fromkeys(map(family_of, spec.members)))
        raise Unsupported(f"{spec.name} has no algorithm {algorithm!r}; it has {names}")
    ranked: Iterable[Tunable[Any]] = spec.heuristic(key, family) if spec.heuristic else ()
    return list({each.name: each.fn for each in (*ranked, *family)}.values())

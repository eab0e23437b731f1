"""The ways in which people spell operations and dtypes."""

from __future__ import annotations

import re

from rudatune.kernels.tasks import ConvPass, DType
from rudatune.ops.dispatch import Operation

PASSES: tuple[ConvPass, ...] = ("forward", "dgrad", "wgrad")

_OPERATIONS: dict[Operation, tuple[str, ...]] = {
    "forward": ("forward", "fwd", "fprop"),
    "dgrad": ("dgrad", "backward_data", "bwd_data", "bwd_d"),
    "wgrad": ("wgrad", "backward_weights", "backward_weight", "bwd_weights", "bwd_w"),
    "matmul": ("matmul", "gemm"),
}
_DTYPES: dict[DType, tuple[str, ...]] = {
    "float32": ("float32", "f32", "fp32", "float", "single"),
    "float16": ("float16", "f16", "fp16", "half"),
    "bfloat16": ("bfloat16", "bf16"),
    "float64": ("float64", "f64", "fp64", "double"),
}


def operations_named(text: str) -> tuple[Operation, ...]:
    found: list[Operation] = []
    for word in re.split(r"\s*,\s*", text.strip().lower().replace("-", "_")):
        if word in ("all", "conv"):
            found += _OPERATIONS if word == "all" else PASSES
            continue
        word = word.removeprefix("conv_")
        if not (named := [name for name, words in _OPERATIONS.items() if word in words]):
            raise ValueError(f"{word!r:.60} is no operation: expected {', '.join(_OPERATIONS)}")
        found += named
    return tuple(dict.fromkeys(found))


def dtype_named(text: str) -> DType:
    word = text.strip().lower().rpartition(".")[2]  # as in torch.float16
    for dtype, words in _DTYPES.items():
        if word in words:
            return dtype
    raise ValueError(f"{text!r:.60} is no dtype of the operations: expected {', '.join(_DTYPES)}")

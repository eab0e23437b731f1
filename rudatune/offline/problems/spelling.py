"""The ways in which people spell operations, dtypes, numbers, flags and per-axis lists."""

from __future__ import annotations

import json
import re
from typing import Any

from rudatune.kernels.tasks import ConvPass, DType
from rudatune.ops.dispatch import Operation

PASSES: tuple[ConvPass, ...] = ("forward", "dgrad", "wgrad")
LARGEST_SIZE = 2**40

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
_LONGEST_CELL = 200
_YES = ("true", "t", "yes", "y", "1", "1.0", "wahr", "vrai")
_NO = ("false", "f", "no", "n", "0", "0.0", "falsch", "faux")
_PLAIN = re.compile(r"[+-]?\d+([.,]\d{1,2}|\.\d{4,})?|[+-]?\d+([.,]\d+)?[eE][+-]?\d{1,2}", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' _])\d{3}(\1\d{3})*", re.ASCII)
_THIN_SPACE_IN_A_NUMBER = re.compile(
    r"(?<=\d)[\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{FIGURE SPACE}](?=\d{3}(?!\d))"
)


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


def whole_number(value: Any, name: str, least: int = 1) -> int:
    number = _number_in(value, name) if isinstance(value, str) else value
    if type(number) is float and number.is_integer():
        number = int(number)
    if type(number) is not int:
        raise ValueError(f"{name} must be a whole number, not {value!r:.60}")
    if not least <= number <= LARGEST_SIZE:
        raise ValueError(f"{name} must be from {least} to 2**40, not {value!r:.60}")
    return number


def _number_in(cell: str, name: str) -> float | None:
    text = " ".join(cell[: _LONGEST_CELL + 1].split())
    if len(cell) > _LONGEST_CELL:
        return None
    if grouped := _GROUPED.fullmatch(text):
        if grouped[1] == "." and not grouped[2]:
            raise ValueError(f"{name} is {text!r}, which can be read two ways: use digits alone")
        return float(text.replace(grouped[1], ""))
    return float(text.replace(",", ".")) if _PLAIN.fullmatch(text) else None


def flag(value: Any, name: str) -> bool:
    word = str(value).strip().lower()
    if word not in _YES + _NO:
        raise ValueError(f"{name} must be true or false, not {value!r:.60}")
    return word in _YES


def per_axis(value: Any, name: str) -> Any:
    """A list, or a lone value. A cell may hold `[3, 3]`, `(3, 3)`, `3x3`, `3 3` or `0:1 0:1`."""
    if not isinstance(value, str):
        return value
    if len(value) > _LONGEST_CELL:
        raise ValueError(f"{name} is longer than {_LONGEST_CELL} characters")
    text = _THIN_SPACE_IN_A_NUMBER.sub("", value.strip())
    if re.search(r"(?<!\d)\d{1,3}\N{NO-BREAK SPACE}\d{3}(?!\d)", text):
        raise ValueError(f"{name} is {text!r}, which can be read two ways: use x or digits alone")
    if text.startswith(("[", "(")):
        text = re.sub(r",\s*]", "]", text.translate(str.maketrans("();", "[],")))
        try:
            return json.loads(re.sub(r"(?<=[\d\]])\s+(?=[\d\[])", ",", text))
        except ValueError:
            raise ValueError(f"{name} is no list of numbers: {value!r:.60}") from None
    if re.fullmatch(r"\d{1,3},\d{3}", text):
        raise ValueError(f"{name} is {text!r}, which can be read two ways: put it in brackets")
    parts = re.split("[\\s,;|xX*\N{MULTIPLICATION SIGN}]+", text)
    axes = [part.split(":") if ":" in part else part for part in parts]
    return axes if len(axes) > 1 or ":" in text else text

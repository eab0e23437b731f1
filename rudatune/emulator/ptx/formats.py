"""PTX's types, and the rounding of its floating-point ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]

UNSIGNED: dict[int, DType] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
U8, U16, U32, U64 = UNSIGNED.values()
S32, S64 = np.dtype("i4"), np.dtype("i8")
F16, F32, F64 = np.dtype("f2"), np.dtype("f4"), np.dtype("f8")
PRED = np.dtype(bool)

# Formats that NumPy lacks are carried as their bits.
DTYPES: dict[str, DType] = {
    **{f"{kind}{8 * size}": UNSIGNED[size] for kind in "bu" for size in UNSIGNED},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED},
    **{"f16": F16, "f32": F32, "f64": F64, "pred": PRED},
    **{"bf16": U16, "f16x2": U32, "bf16x2": U32, "tf32": U32},
}
BITS = ("b16", "b32", "b64")
INTEGERS = ("u16", "u32", "u64", "s16", "s32", "s64")
BYTES = ("u8", "s8")
FLOATS = ("f16", "bf16", "f32", "f64")
PAIRS = ("f16x2", "bf16x2")
ROUNDINGS = ("rn", "rz", "rm", "rp")

_TF32_BITS = np.uint32(0xFFFFE000)
_EVERY_HALF = np.arange(1 << 16, dtype=U16).view(F16).astype(F32)


def decode(values: Array, name: str) -> Array:
    """Exact float32 or float64 values. A pair gives two for each register, the low half first."""
    if name in ("f16", "f16x2"):
        return np.asarray(_EVERY_HALF.take(values.view(U16)))
    if name in ("bf16", "bf16x2"):
        return np.asarray(values.view(U16).astype(U32) << 16).view(F32)
    if name == "tf32":
        return np.asarray(values.view(U32) & _TF32_BITS).view(F32)
    return values.view(DTYPES[name])


def encode(values: Array, name: str, rounding: str = "rn", error: Array | None = None) -> Array:
    """Round `values + error` to a format. `error` is what was too small for `values` to hold."""
    scalar = name.removesuffix("x2")
    nearest = _to_bfloat16(values) if scalar == "bf16" else values.astype(DTYPES[scalar])
    if rounding != "rn":
        rounded = decode(nearest, scalar)
        missing = values - rounded if error is None else (values - rounded) + error
        negative = np.signbit(rounded)
        outward = {"rz": np.zeros_like(negative), "rm": negative, "rp": ~negative}[rounding]
        shortfall = np.where(negative, -missing, missing)
        # In sign and magnitude, the neighbours of a number are its bits plus or minus one.
        bits = nearest.view(UNSIGNED[nearest.itemsize])
        nearest = bits + (outward & (shortfall > 0)) - (~outward & (shortfall < 0))
    return nearest.view(DTYPES[name])


def flush_subnormals(values: Array, name: str) -> Array:
    smallest = np.finfo(F16 if name.startswith("f16") else F64 if name == "f64" else F32).tiny
    return np.where(np.abs(values) < smallest, values * 0, values)


def saturate(values: Array) -> Array:
    """Clamp to [0, 1], with NaN going to 0."""
    return np.where(values > 0, np.minimum(values, 1), 0).astype(values.dtype)


def _to_bfloat16(values: Array) -> Array:
    single = values.astype(F32)
    bits = single.view(U32)
    if values.dtype != F32:
        # Round to odd first, so that rounding twice equals rounding once.
        bits = (bits - (np.abs(single) > np.abs(values))) | (single != values)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(single), 0x7FFF, nearest).astype(U16)

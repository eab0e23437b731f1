"""Keys as text: two keys give the same text exactly when they are one dict key.

A string other than a short identifier may be the caller's data, so only its hash is stored.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import json
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

MAX_DEPTH = 32
MAX_PARTS = 10_000
MAX_TEXT = 1 << 20
MAX_INT_BITS = 4096
LONGEST_READABLE = 20

# What the default key says about an array, such as "axis 1" or "scipy.csr_matrix".
_ARRAY_TERMS = re.compile(r"axis \d\d?|(jaxlib|numpy|pandas|scipy|torch)\.\w{1,30}")

_ALLOWED = (
    "a key holds None, numbers, strings, bytes, enums, types, dtypes, tuples, frozensets, and "
    "frozen attrs classes or dataclasses"
)


def encode_key(key: object) -> str:
    """Canonical JSON for `key`, or an error that names the field which cannot be stored."""
    return key_forms(key)[0]


def key_forms(key: object) -> tuple[str, str]:
    """The key as it is stored, and with its strings in clear, as release 0.1 stored it."""
    encoder = _Encoder()
    clear = canonical_json(encoder.encode(key, "key", 0))
    if len(clear) > MAX_TEXT:
        raise ValueError(f"the key takes {len(clear):,} characters; the limit is {MAX_TEXT:,}")
    return hash_strings(clear)[0] if encoder.may_hold_data else clear, clear


def hash_strings(key: str, description: str = "") -> tuple[str, str]:
    """A key's JSON and its description as they are stored, from either of the key's forms."""
    hashed: list[str | bytes] = []

    def rewrite(part: Any) -> Any:
        match part:
            case list():
                return list(map(rewrite, part))
            case {"set": list(members)}:
                return {"set": sorted(map(rewrite, members), key=canonical_json)}
            case {"fields": dict(fields)}:
                return part | {"fields": {name: rewrite(each) for name, each in fields.items()}}
            case {"bytes": str(digits)} if re.fullmatch("(?:[0-9a-f]{2})*+", digits):
                text: str | bytes = bytes.fromhex(digits)
            case str():
                text = part
            case _:
                return part
        if _is_readable(text):
            return part
        hashed.append(text)
        return {"hash": _hash_of(text)}

    try:
        key = canonical_json(rewrite(json.loads(key)))
    except RecursionError:  # no release wrote this key, and none will look for it
        return key, description
    for text in sorted(set(hashed), key=lambda text: -len(repr(text))):
        description = description.replace(repr(text), describe_key(text))
    return key, description


def without_callers_text(text: str) -> str:
    """For a stored text that names paths: a dict's keys are kept only as a key's strings are."""
    quoted = r"""\[b?(['"])(.*?)\1\]"""
    return re.sub(quoted, lambda found: found[0] if _is_readable(found[2]) else "[…]", text)


def _is_readable(text: str | bytes) -> bool:
    if isinstance(text, bytes):
        return text.isascii() and _is_readable(text.decode())
    is_short_identifier = len(text) <= LONGEST_READABLE and text.isidentifier()
    return is_short_identifier or not text or bool(_ARRAY_TERMS.fullmatch(text))


def _hash_of(text: str | bytes) -> str:
    """It has no salt, since machines must agree on it to share results."""
    data = b"b" + text if isinstance(text, bytes) else b"s" + text.encode(errors="surrogatepass")
    return hashlib.sha256(data).hexdigest()[:24]


canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode
_dtype_text = functools.lru_cache(maxsize=256)(str)  # NumPy takes microseconds to print one


def describe_key(key: object) -> str:
    """`repr`, but the same in every process, for people to read."""
    if isinstance(key, str | bytes) and not _is_readable(key):
        return f"<hash {_hash_of(key)[:8]}>"
    if isinstance(key, frozenset):
        return "frozenset({" + ", ".join(sorted(map(describe_key, key))) + "})"
    if (fields := _fields(key)) is None:
        return repr(key)
    parts = [
        f"{label[1:]}={describe_key(value)}" if label[0] == "." else describe_key(value)
        for label, value in fields
    ]
    if isinstance(key, tuple) and not hasattr(key, "_fields"):
        return f"({', '.join(parts)}{',' * (len(parts) == 1)})"
    return f"{type(key).__name__}({', '.join(parts)})"


def key_leaves(key: object, path: str = "key") -> Iterator[tuple[str, object]]:
    """Each innermost field of a key that `encode_key` accepts, with its path."""
    if (fields := _fields(key)) is None:
        yield path, key
        return
    for label, value in fields:
        yield from key_leaves(value, path + label)


def compares_by_identity(value: object) -> bool:
    return not any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])


def _fields(value: Any) -> list[tuple[str, Any]] | None:
    """The parts that decide a compound value's equality, labelled `.name` or `[0]`."""
    if isinstance(value, type | enum.Enum):
        return None
    if isinstance(value, tuple):
        if hasattr(value, "_fields"):
            return [(f".{name}", part) for name, part in zip(value._fields, value, strict=True)]
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    if dataclasses.is_dataclass(value):
        compared = [field.name for field in dataclasses.fields(value) if field.compare]
        return [(f".{name}", getattr(value, name)) for name in compared]
    if attrs.has(type(value)):
        return [
            (f".{field.name}", (field.eq_key or (lambda part: part))(getattr(value, field.name)))
            for field in attrs.fields(type(value))
            if field.eq
        ]
    return None


class _Encoder:
    def __init__(self) -> None:
        self._parts = self._characters = 0
        self.may_hold_data = False

    def encode(self, value: Any, path: str, depth: int) -> Any:
        self._parts += 1
        if depth > MAX_DEPTH:
            raise ValueError(f"{path} is nested more than {MAX_DEPTH} deep")
        if self._parts > MAX_PARTS:
            raise ValueError(f"the key has more than {MAX_PARTS:,} parts, at {path}")
        # The most common parts come first: in the mode "adaptive" a miss costs little else.
        if type(value) is int and value.bit_length() <= MAX_INT_BITS:
            return value
        if isinstance(value, (str, bytes)):  # a StrEnum too, since it equals its value
            return self._encode_text(value, path)
        if type(value) is tuple:
            return [self.encode(part, f"{path}[{at}]", depth + 1) for at, part in enumerate(value)]
        if isinstance(value, np.dtype):
            return {"dtype": _dtype_text(value) if value.isbuiltin == 1 else str(value)}
        if isinstance(value, frozenset):
            members = [self.encode(member, f"{path}{{…}}", depth + 1) for member in value]
            return {"set": sorted(members, key=canonical_json)}
        if (fields := _fields(value)) is None:
            return _encode_leaf(value, path)
        parts = {label: self.encode(part, path + label, depth + 1) for label, part in fields}
        if isinstance(value, tuple):
            return list(parts.values())  # a named tuple equals the plain one
        if type(value).__hash__ is None or compares_by_identity(value):
            raise TypeError(
                f"{path} is a {type(value).__name__}, which must be frozen and compared by value"
            )
        named = {label[1:]: part for label, part in parts.items()}
        return {"class": _type_name(type(value)), "fields": named}

    def _encode_text(self, text: str | bytes, path: str) -> Any:
        self._characters += len(text)
        if self._characters > MAX_TEXT:
            raise ValueError(f"the key takes more than {MAX_TEXT:,} characters, at {path}")
        self.may_hold_data |= not _is_readable(text)
        return {"bytes": text.hex()} if isinstance(text, bytes) else str.__str__(text)


def _encode_leaf(value: Any, path: str) -> Any:
    if value is None:
        return None
    if isinstance(value, np.datetime64 | np.timedelta64):
        if np.isnat(value):
            raise ValueError(f"{path} is NaT, which equals no key, not even itself")
        return {"time": str(value)}
    # These come before enums, because an IntEnum equals its value.
    if isinstance(value, int | float | complex | np.number | np.bool_):
        return _encode_number(value, path)
    if isinstance(value, enum.Enum):
        member = value.value if isinstance(value, enum.Flag) else value.name
        return {"enum": _type_name(type(value)), "member": member}
    if isinstance(value, type):
        return {"type": _type_name(value)}
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.dtype):
        return {"dtype": str(value)}
    if isinstance(value, np.generic) and isinstance(value.item(), int | float):
        return _encode_number(value.item(), path)  # bfloat16 and its kin
    raise TypeError(f"{path} is a {type(value).__name__}, which cannot be stored: {_ALLOWED}")


def _encode_number(number: Any, path: str) -> Any:
    """True, 1 and 1.0 are one dict key, so all three are 1."""
    if number != number:
        raise ValueError(f"{path} is NaN, which equals no key, not even itself")
    if number.imag:
        return {"complex": [_encode_number(part, path) for part in (number.real, number.imag)]}
    real = number.real
    if isinstance(real, float | np.floating):
        if math.isinf(real):
            return {"float": str(float(real))}
        if not real.is_integer():
            return float(real) if float(real) == real else {"float": str(real)}
    whole = int(real)
    if whole.bit_length() > MAX_INT_BITS:
        raise ValueError(f"{path} has {whole.bit_length():,} bits; the limit is {MAX_INT_BITS:,}")
    return whole


def _type_name(kind: type) -> str:
    module = "__main__" if kind.__module__ == "__mp_main__" else kind.__module__  # spawned children
    return f"{module}.{kind.__qualname__}"

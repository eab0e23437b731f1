"""A key as the model sees it: its numbers are sizes, and all else is a kind."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple


class Features(NamedTuple):
    """Keys can be compared field by field only if their `structure` is the same."""

    structure: str
    sizes: tuple[float, ...]  # in octaves
    kinds: tuple[str, ...]

    @property
    def mean_size(self) -> float:
        return sum(self.sizes) / max(len(self.sizes), 1)


def features_of(key: str) -> Features:
    """`key` is the JSON that a record's address holds."""
    sizes: list[float] = []
    kinds: list[str] = []

    def read(value: Any) -> str:
        if isinstance(value, int | float):
            octaves = math.log2(1 + abs(value))
            sizes.append(octaves if value >= 0 else -octaves)
            return "n"
        if isinstance(value, list):
            return f"({''.join(map(read, value))})"
        if isinstance(value, dict) and isinstance(value.get("fields"), dict):
            return f"{value.get('class')}{read(list(value['fields'].values()))}"
        kinds.append(repr(value))
        return "k"

    return Features(read(json.loads(key)), tuple(sizes), tuple(kinds))

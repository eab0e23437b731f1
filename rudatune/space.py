"""A space of configurations, which costs little until something walks it."""

from __future__ import annotations

import enum
import functools
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_CONFIGURATIONS = 2**24
MAX_LISTED = 2**20  # values of one axis, or configurations of `Space.of`: each is held in memory

Config = dict[str, Any]
Positions = NDArray[np.integer]
Column = tuple[Sequence[Any], Positions]  # an axis's values, and which each configuration has


class Space:
    """The configurations of a kernel. Iterating gives each as a dict, the last axis fastest.

    Args:
        axes: The values of each parameter. The space is their product.
        where: `where(**config)` says whether to keep a configuration.

    Raises:
        TypeError: An axis is no list of values.
        ValueError: An axis is empty, repeats a value or has more than 1,048,576, or the product
            exceeds 16,777,216.

    Example:
        >>> list(Space({"rows": [1, 2], "columns": [1, 2]}, lambda rows, columns: rows > columns))
        [{'rows': 2, 'columns': 1}]
    """

    def __init__(
        self, axes: Mapping[str, Iterable[Any]], where: Callable[..., object] | None = None
    ) -> None:
        if not isinstance(axes, Mapping):
            raise TypeError(
                f"a Space takes a mapping of axes, not {type(axes).__name__}; "
                "for a list of configurations use Space.of"
            )
        if where is not None and not callable(where):
            raise TypeError(f"`where` must be callable, not {type(where).__name__}")
        self._where = where
        self._axes: dict[str, tuple[Any, ...]] = {}
        self._size = 1
        for name, values in axes.items():
            self._axes[name] = _axis_values(name, values)
            self._size *= len(self._axes[name])
            if self._size > MAX_CONFIGURATIONS:
                raise ValueError(
                    f"a space holds at most {MAX_CONFIGURATIONS:,} configurations before `where`, "
                    f"and this one has {self._size:,} or more: shorten its axes, or list the "
                    "configurations with Space.of"
                )
        for name, values in self._axes.items():
            if len(set(map(value_label, values))) < len(values):
                raise ValueError(f"axis {name!r} repeats a value, or has two that print alike")

    @staticmethod
    def of(configs: Iterable[Mapping[str, Any]]) -> Space:
        """Make a space from a list.

        Args:
            configs: Each configuration, as a mapping from parameter to value.

        Returns:
            A space of exactly these configurations, in this order.

        Raises:
            ValueError: There are none or more than 1,048,576, or one is listed twice.
        """
        return _ListedSpace(configs)

    def __iter__(self) -> Iterator[Config]:
        return (config for _, config in self._walk())

    def __len__(self) -> int:
        return len(self._positions)

    def __repr__(self) -> str:
        return f"Space({self._axes!r})"

    # The rest serves the package. A position counts configurations before `where` filters them.

    @functools.cached_property
    def _positions(self) -> Sequence[int]:
        if self._where is None:
            return range(self._size)
        return array("i", (position for position, _ in self._walk()))

    def _position_array(self) -> Positions:
        return np.arange(self._size) if self._where is None else np.array(self._positions, int)

    def _columns(self, positions: Positions) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        step = self._size
        for name, values in self._axes.items():
            step //= len(values)
            levels = positions // step % len(values)
            columns[name] = values, levels.astype(np.min_scalar_type(len(values)))
        return columns

    def _walk(self) -> Iterator[tuple[int, Config]]:
        names, where, found = tuple(self._axes), self._where, False
        for position, values in enumerate(itertools.product(*self._axes.values())):
            config = dict(zip(names, values, strict=True))
            if where is None or where(**config):
                found = True
                yield position, config
        if not found:
            raise ValueError(
                f"`where` rejects all {self._size} configurations of the space over "
                f"{', '.join(names)}: loosen it or widen the axes"
            )

    def _config_at(self, position: int) -> Config:
        backwards = []
        for name, values in reversed(self._axes.items()):
            position, level = divmod(position, len(values))
            backwards.append((name, values[level]))
        return dict(reversed(backwards))

    def _position_of(self, label: str) -> int | None:
        """Where the configuration with this label is, found without walking the space."""
        position = _match_label(label + ",", list(self._levels.items()), 0) if self._axes else 0
        if position is None or config_label(config := self._config_at(position)) != label:
            return None
        return position if self._where is None or self._where(**config) else None

    @functools.cached_property
    def _levels(self) -> dict[str, dict[str, int]]:
        return {
            name: {value_label(value): level for level, value in enumerate(values)}
            for name, values in self._axes.items()
        }

    def _outline(self) -> str:
        """Text that changes when the configurations before `where` do."""
        return repr({name: list(levels) for name, levels in self._levels.items()})


class _ListedSpace(Space):
    def __init__(self, configs: Iterable[Mapping[str, Any]]) -> None:
        self._configs: list[Config] = []
        self._by_label: dict[str, int] = {}
        if isinstance(configs, Sized):
            _check_count(len(configs), "Space.of", "configurations")
        for position, config in enumerate(configs):
            _check_count(position + 1, "Space.of", "configurations")
            if not isinstance(config, Mapping):
                raise TypeError(f"configuration {position} must be a mapping, not {config!r}")
            label = config_label(config)
            if self._by_label.setdefault(label, position) != position:
                raise ValueError(f"the configuration [{label}] is listed twice")
            self._configs.append(dict(config))
        if not self._configs:
            raise ValueError("Space.of needs at least one configuration")
        self._where, self._axes, self._size = None, {}, len(self._configs)

    def __repr__(self) -> str:
        return f"Space.of(<{self._size} configurations>)"

    def _columns(self, positions: Positions) -> dict[str, Column]:
        return {name: (values, all_[positions]) for name, (values, all_) in self._table.items()}

    @functools.cached_property
    def _table(self) -> dict[str, Column]:
        table: dict[str, Column] = {}
        for name in dict.fromkeys(itertools.chain.from_iterable(self._configs)):
            values = [config.get(name) for config in self._configs]
            labels = [value if type(value) is int else value_label(value) for value in values]
            distinct = dict(zip(labels, values, strict=True))
            levels = {label: level for level, label in enumerate(distinct)}
            table[name] = list(distinct.values()), np.array([levels[label] for label in labels])
        return table

    def _walk(self) -> Iterator[tuple[int, Config]]:
        return enumerate(map(dict, self._configs))

    def _config_at(self, position: int) -> Config:
        return dict(self._configs[position])

    def _position_of(self, label: str) -> int | None:
        return self._by_label.get(label)

    def _outline(self) -> str:
        return "\n".join(sorted(self._by_label))


def config_label(config: Mapping[str, Any]) -> str:
    """`tile=64,stages=2`: how a configuration appears in its candidate's name."""
    return ",".join([f"{name}={value_label(value)}" for name, value in config.items()])


def value_label(value: object) -> str:
    if type(value) is int:
        return str(value)
    if isinstance(value, enum.Enum):
        return value.name
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    if isinstance(value, set | frozenset):  # their order changes with the hash seed
        return "{" + ", ".join(sorted(map(value_label, value))) + "}"
    label = str(value)
    if " at 0x" in label and not isinstance(value, str):
        raise ValueError(f"{label} cannot name a candidate across runs: give its class a __str__")
    return label


def _match_label(text: str, axes: list[tuple[str, dict[str, int]]], position: int) -> int | None:
    if not axes:
        return None if text else position
    name, levels = axes[0]
    if not text.startswith(f"{name}="):
        return None
    text = text[len(name) + 1 :]
    end = -1
    while (end := text.find(",", end + 1)) >= 0:  # a value may hold commas of its own
        if (level := levels.get(text[:end])) is not None:
            found = _match_label(text[end + 1 :], axes[1:], position * len(levels) + level)
            if found is not None:
                return found
    return None


def _axis_values(name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    if not isinstance(name, str):
        raise TypeError(f"an axis is named by a string, not {name!r}")
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"axis {name!r} needs a list of values, not {values!r}")
    listed = tuple(itertools.islice(values, MAX_LISTED + 1))
    _check_count(len(listed), f"axis {name!r}", "values")
    if not listed:
        raise ValueError(f"axis {name!r} has no values")
    return listed


def _check_count(count: int, owner: str, items: str) -> None:
    if count > MAX_LISTED:
        raise ValueError(
            f"{owner} takes at most {MAX_LISTED:,} {items}, and was given more: use larger steps"
        )

"""SciPy's sparse arrays and matrices, and how sparse values of any library are compared."""

from __future__ import annotations

import importlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rudatune.values.kind import Kind, Parts
from rudatune.values.kinds.containers import Attributes

LARGEST_DENSE = 1 << 22  # elements
MAX_MADE_UP = 10**9


def compared_entries(shape: tuple[int, ...], coordinates: Any, values: NDArray[Any]) -> Parts:
    """`coordinates` is `[axes, entries]`, sorted and with no repeats.

    A small matrix is made dense, so that a tiny entry agrees with an absent one.
    """
    if math.prod(shape) <= LARGEST_DENSE:
        dense = np.zeros(shape, values.dtype)
        dense[tuple(coordinates)] = values
        return [(".toarray()", dense)]
    stored = values.reshape(len(values), -1).any(axis=1) if len(values) else slice(None)
    places = np.asarray(coordinates, np.int64)[:, stored]
    return [(".shape", shape), (".coords", places), (".data", values[stored])]


def random_entries(shape: tuple[int, ...], count: int) -> tuple[Any, NDArray[Any]]:
    """Coordinates as `[axes, entries]`, sorted and with no repeats, and values for them."""
    if not 0 <= count <= min(MAX_MADE_UP, math.prod(shape)):
        raise ValueError(f"no sparse array of shape {shape} can be made up with {count} entries")
    generator = np.random.default_rng(0)
    places = np.sort(generator.choice(math.prod(shape), count, replace=False))
    return np.array(np.unravel_index(places, shape)), generator.uniform(0.5, 1.5, count)


class _Sparse(Kind):
    def build(self, like: Any, parts: list[Any]) -> Any:
        return like.copy()

    def contents(self, value: Any) -> Parts:
        entries = value.tocoo(copy=True)
        entries.sum_duplicates()
        coordinates = np.array(getattr(entries, "coords", None) or (entries.row, entries.col))
        order = np.lexsort(coordinates[::-1])
        return compared_entries(value.shape, coordinates[:, order], entries.data[order])

    def outline(self, value: Any) -> Any:
        return value.shape, min(value.nnz, math.prod(value.shape)), value.dtype

    def make_up(self, cls: type, outline: Any) -> Any:
        shape, count, dtype = outline
        coordinates, values = random_entries(shape, count)
        coo_array = importlib.import_module("scipy.sparse").coo_array
        index = np.int32 if max(*shape, count) < 2**31 else np.int64
        return cls(coo_array((values.astype(dtype), tuple(coordinates.astype(index))), shape))


class _SparseOfArrays(_Sparse, Attributes):
    """Its arrays are copied one by one, so they get red zones and keep their order and dtypes."""

    build = Attributes.build


def kind_of_class(cls: type) -> Kind | None:
    if not (hasattr(cls, "tocoo") and hasattr(cls, "nnz")):
        return None
    return _Sparse() if getattr(cls, "_format", "") in ("lil", "dok") else _SparseOfArrays()

"""JAX's arrays."""

from __future__ import annotations

import contextlib
from typing import Any

import jax
import numpy as np

from rudatune.values.kind import TRACED, Kind, Parts
from rudatune.values.trees import TooLarge, outer_parts, walk


class _JaxArray(Kind):
    """It is immutable, but a candidate that donates it to XLA deletes it."""

    is_array = True

    def build(self, like: Any, parts: list[Any]) -> Any:
        return like.copy().block_until_ready()

    def contents(self, value: Any) -> Parts:
        if value.is_deleted():
            return []
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return [("[:]", np.array(jax.random.key_data(value) if is_key else value))]

    def outline(self, value: Any) -> Any:
        return self.contents(value)[0][1]

    def make_up(self, cls: type, outline: Any) -> Any:
        return jax.numpy.asarray(outline)


JAX_ARRAY = _JaxArray()


def kind_of_class(cls: type) -> Kind | None:
    if issubclass(cls, jax.core.Tracer):
        return TRACED
    return JAX_ARRAY if hasattr(cls, "block_until_ready") else None


def wait_for(result: Any) -> bool:
    """Wait until the arrays in `result` are computed. Returns whether it has any."""
    found = False
    with contextlib.suppress(TooLarge):
        for _, value, kind, _ in walk(result, "result", outer_parts):
            is_pytree = kind is None and jax.tree_util.is_tree_node(type(value))  # a user's own
            for leaf in jax.tree_util.tree_leaves(value) if is_pytree else [value]:
                if isinstance(leaf, jax.Array):
                    found = True
                    leaf.block_until_ready()
    return found

"""pandas' frames, series, indexes and extension arrays. Labels count as much as values."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from rudatune.values.kind import Kind, Parts


def _values(column: Any, label: str) -> Parts:
    """Of a series, an index or an extension array."""
    dtype = column.dtype
    if isinstance(dtype, np.dtype) and not dtype.hasobject:
        return [(label, np.asarray(column))]
    missing = np.zeros(len(column), bool) if isinstance(column, pd.MultiIndex) else pd.isna(column)
    present = np.asarray(column[~(missing := np.asarray(missing))])
    parts: Parts = [(f"{label}.dtype", str(dtype)), (f"{label}.isna()", missing), (label, present)]
    if isinstance(dtype, pd.CategoricalDtype):
        parts.append((f"{label}.categories", (dtype.categories, dtype.ordered)))
    return parts


def _object_columns(value: Any) -> dict[int, Any]:
    if isinstance(value, pd.Series):
        return {0: value.to_numpy()} if value.dtype == object else {}
    positions = np.flatnonzero(value.dtypes.to_numpy() == np.dtype(object)).tolist()
    return {position: value.iloc[:, position].to_numpy() for position in positions}


class _Frame(Kind):
    def parts(self, value: Any) -> Parts:
        """pandas' own copy shares the objects in its cells, such as lists."""
        return [(f".iloc[:, {at}]", cells) for at, cells in _object_columns(value).items()]

    def build(self, like: Any, parts: list[Any]) -> Any:
        built = like.copy(deep=True)
        for position, cells in zip(_object_columns(like), parts, strict=True):
            column = pd.Series(cells, like.index, dtype=object)
            if isinstance(like, pd.Series):
                built.iloc[:] = column.to_numpy()
            else:
                built.isetitem(position, column)
        return built

    def contents(self, value: Any) -> Parts:
        if isinstance(value, pd.Series):
            return [(".index", value.index), (".name", value.name), *_values(value, ".values")]
        parts: Parts = [(".index", value.index), (".columns", value.columns)]
        for position, (_, column) in enumerate(value.items()):
            parts += _values(column, f".iloc[:, {position}]")
        return parts

    def outline(self, value: Any) -> Any:
        """The index is data, so a made-up frame has the default one."""
        frame = value.to_frame() if isinstance(value, pd.Series) else value
        names = [value.name] if isinstance(value, pd.Series) else value.columns.tolist()
        columns = zip(names, map(str, frame.dtypes), strict=True)
        return len(value), [{"name": name, "dtype": dtype} for name, dtype in columns]

    def make_up(self, cls: type, outline: Any) -> Any:
        length, described = outline
        generator, columns = np.random.default_rng(0), []
        for column in described:
            dtype = pd.api.types.pandas_dtype(column["dtype"])
            is_float = pd.api.types.is_float_dtype(dtype)
            values = (
                generator.uniform(-1, 1, length) if is_float else generator.integers(0, 2, length)
            )
            columns.append(pd.Series(values, name=column["name"]).astype(dtype))
        return columns[0] if issubclass(cls, pd.Series) else pd.concat(columns, axis=1)


class _Index(Kind):
    def is_mutable(self, value: Any) -> bool:
        return False

    def contents(self, value: Any) -> Parts:
        return [("", [list(value.names), *(part for _, part in _values(value, ""))])]


class _ExtensionArray(Kind):
    def build(self, like: Any, parts: list[Any]) -> Any:
        return like.copy()

    def contents(self, value: Any) -> Parts:
        return _values(value, "[:]")


def kind_of_class(cls: type) -> Kind | None:
    if issubclass(cls, pd.DataFrame | pd.Series):
        return _Frame()
    if issubclass(cls, pd.Index):
        return _Index()
    return _ExtensionArray() if issubclass(cls, pd.api.extensions.ExtensionArray) else None

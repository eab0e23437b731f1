"""A signature in the form that is quickest to read and to hash: one flat tuple, its *atoms*.

Each value adds its type, and then as many atoms as its role has. The tuple ends with the arrays'
overlaps and PyTorch's state. It holds no array and no object of the caller's.
"""

from __future__ import annotations

import enum
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from rudatune.values.kinds.containers import Attributes
from rudatune.values.objects import attributes_of, holds_no_result
from rudatune.values.registry import is_registered, kind_of_class
from rudatune.values.spans import span_of

LONGEST_TEXT, LONGEST_CONTAINER, DEEPEST = 256, 32, 4
MOST_ATOMS = 512  # beyond these, containers count by their length alone
MOST_TYPES, MOST_UNROLLED = 4096, 24

Atoms = tuple[Any, ...]
Getter = Callable[[], Any]  # of a number that the reference captures


class Role(enum.Enum):
    OPTION = enum.auto()  # one of a few values, such as a flag, an enum or a dtype
    NUMBER = enum.auto()
    TEXT = enum.auto()
    FUNCTION = enum.auto()
    NUMPY = enum.auto()  # or Numba's, which has the same attributes
    TENSOR = enum.auto()
    OTHER_ARRAY = enum.auto()
    SEQUENCE = enum.auto()
    MAPPING = enum.auto()
    OBJECT = enum.auto()
    OPAQUE = enum.auto()  # only its type counts


# The atoms after the type, as source text for the hit path. `_add` gives the same.
UNROLLED = {
    Role.OPTION: "{0}",
    Role.NUMBER: "{0}",
    Role.OPAQUE: "None",
    Role.TEXT: f"{{0}} if len({{0}}) <= {LONGEST_TEXT} else len({{0}})",
    Role.NUMPY: "{0}.shape, {0}.strides, {0}.dtype",
    Role.TENSOR: "{0}.shape, {0}.stride(), {0}.dtype, {0}.requires_grad, {0}.is_conj(), {0}.device",
}
_roles: dict[type, Role] = {}


def read(values: Iterable[Any]) -> tuple[Atoms, list[Any]]:
    """The atoms, and the arrays and long containers among the values."""
    atoms: list[Any] = []
    arrays: list[Any] = []
    for value in values:
        _add(value, atoms, arrays, 0)
    has_tensor = any(_roles.get(type(each)) is Role.TENSOR for each in arrays)
    return (*atoms, overlaps(*arrays), torch_state() if has_tensor else None), arrays


def are_unrolled(values: Sequence[Any]) -> bool:
    """Whether they are few, and only plain arrays and scalars."""
    return len(values) <= MOST_UNROLLED and all(role_of(type(each)) in UNROLLED for each in values)


def role_of(cls: type) -> Role:
    if (role := _roles.get(cls)) is None:
        if len(_roles) > MOST_TYPES:  # classes that are made on the fly
            _roles.clear()
        role = _roles[cls] = _find_role(cls)
    return role


def torch_state() -> tuple[Any, ...]:
    """Grad mode and autocast, and then what bears on the choice of a result."""
    torch = sys.modules["torch"]
    is_cast = torch.is_autocast_enabled() or torch.is_autocast_enabled("cpu")
    return torch.is_grad_enabled(), is_cast, torch_settings()


def torch_settings() -> tuple[bool, int]:
    torch = sys.modules["torch"]
    return torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()


def overlaps(*arrays: Any) -> tuple[tuple[int, int, int], ...]:
    """The pairs that share memory, each with the sign of the distance between their first bytes."""
    if len(arrays) < 2:
        return ()
    pairs = itertools.combinations(range(len(arrays)), 2)
    if len(arrays) < 5 and all(type(each) is np.ndarray for each in arrays):
        pairs = [(a, b) for a, b in pairs if np.may_share_memory(arrays[a], arrays[b])]  # type: ignore[assignment]
        if not pairs:
            return ()
    bounds = list(map(_bounds, arrays))
    if all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(bounds))):
        return ()
    return tuple(
        (a, b, (bounds[b][0] > bounds[a][0]) - (bounds[b][0] < bounds[a][0]))
        for a, b in pairs
        if bounds[a][0] < bounds[b][1] and bounds[b][0] < bounds[a][1]
    )


def _bounds(array: Any) -> tuple[int, int]:
    if role_of(type(array)) is Role.TENSOR:
        if not (_is_strided(array) and (size := array.nbytes)):
            return 0, 0
        if not array.is_contiguous():
            last = sum([(n - 1) * step for n, step in zip(array.shape, array.stride())])  # noqa: B905
            size = (last + 1) * array.itemsize
        return (start := array.data_ptr()), start + size * bool(start)
    if hasattr(array, "alloc_size") and array.size and min(array.strides, default=0) >= 0:
        start = array.gpu_data.device_ctypes_pointer.value or 0  # Numba's, without the slow span
        return start, start + array.alloc_size
    span = span_of(array)
    return (span.low, span.high) if span else (id(array), id(array) + 1)


def _is_strided(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_lazy = isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)
    return not is_lazy and tensor.layout is torch.strided and not tensor.is_nested


def _add(value: Any, atoms: list[Any], arrays: list[Any], depth: int) -> None:
    cls = type(value)
    role = _roles.get(cls) or role_of(cls)
    if role is Role.NUMBER or role is Role.OPTION:
        atoms += cls, value
    elif role is Role.NUMPY:
        atoms += cls, value.shape, value.strides, value.dtype
        arrays.append(value)
    elif role is Role.TENSOR:
        if _is_strided(value):
            atoms += cls, value.shape, value.stride(), value.dtype, value.requires_grad
            atoms += value.is_conj(), value.device
        else:
            shape = tuple(value.shape) if value.is_sparse or value.is_sparse_csr else ()
            atoms += cls, shape, str(value.layout), value.dtype, value.requires_grad, False, None
        arrays.append(value)
    elif role is Role.TEXT:
        atoms += cls, value if len(value) <= LONGEST_TEXT else len(value)
    elif role is Role.OTHER_ARRAY:
        found = [
            getattr(value, n) if _has(value, n) else None for n in ("shape", "strides", "dtype")
        ]
        atoms += cls, tuple(found[0] or ()), found[1] and tuple(found[1]), str(found[2])
        arrays.append(value)
    elif role is Role.FUNCTION:
        atoms += cls, getattr(value, "__code__", None) or value.__name__
    elif role is Role.OPAQUE:
        atoms += cls, None
    else:
        _add_container(value, role, atoms, arrays, depth)


def _add_container(value: Any, role: Role, atoms: list[Any], arrays: list[Any], depth: int) -> None:
    """Its one atom is a tuple of its names or its length if its parts follow, else its length."""
    cls, parts = type(value), value
    is_open = depth < DEEPEST and len(atoms) < MOST_ATOMS
    if role is Role.OBJECT:
        parts = _fields(value, depth) if is_open else {}
        depth += not isinstance(kind_of_class(cls), Attributes)  # type: ignore[arg-type]
    if not is_open or len(parts) > LONGEST_CONTAINER * (1 + (role is Role.OBJECT)):
        atoms += cls, len(parts)
        if role is not Role.OBJECT and is_open:
            arrays.append(value)
        return
    if role is Role.SEQUENCE:
        atoms += cls, (len(parts),)
    else:
        atoms += cls, tuple([name if type(name) is str else hash(name) for name in parts])
        parts = parts.values()
    for part in parts:
        _add(part, atoms, arrays, depth + 1)


def _fields(value: Any, depth: int) -> dict[str, Any]:
    """A module's many empty tables of hooks are left out, and so is all of a nested module."""
    kind = kind_of_class(type(value))  # type: ignore[arg-type]
    if kind is not None and is_registered(kind):
        return dict(kind.contents(value))
    fields = attributes_of(value)
    if "training" in fields and "_forward_hooks" in fields:
        named = ["training"] if depth else [name for name in fields if name[0] != "_"]
        return {name: fields[name] for name in named}
    return fields


def _has(value: Any, name: str) -> bool:
    """Nothing is asked of a `__getattr__`, which may do anything."""
    return hasattr(type(value), name) or name in getattr(value, "__dict__", ())


def _find_role(cls: type) -> Role:
    torch = sys.modules.get("torch")
    array_marks = "__array__", "__cuda_array_interface__", "__array_interface__", "tocoo"
    options = (bool, np.bool_, type(None), enum.Enum, type, np.dtype)
    tests: Sequence[tuple[Any, Role]] = [
        ((*options, torch.dtype) if torch else options, Role.OPTION),
        ((int, float, complex, np.number, np.datetime64, range), Role.NUMBER),
        ((str, bytes), Role.TEXT),
        ((FunctionType, BuiltinFunctionType, np.ufunc), Role.FUNCTION),
        (np.ndarray, Role.NUMPY),
        (cls if hasattr(cls, "__cuda_ndarray__") else (), Role.NUMPY),
        (torch.Tensor if torch else (), Role.TENSOR),
    ]
    if role := next((role for bases, role in tests if issubclass(cls, bases)), None):
        return role
    if issubclass(cls, tuple | list):
        return Role.SEQUENCE
    if issubclass(cls, dict):
        return Role.MAPPING
    if not is_registered(kind := kind_of_class(cls)):  # type: ignore[arg-type]
        if any(hasattr(cls, name) for name in array_marks):
            return Role.OTHER_ARRAY
        if kind is None and holds_no_result(cls):
            return Role.OPAQUE
    return Role.OBJECT

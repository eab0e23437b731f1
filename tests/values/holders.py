"""Every supported kind of value, each with a way to make one, add to it in place and read it."""

import array
import collections
import ctypes
import dataclasses
import types
from collections.abc import Callable

import numpy as np
import pytest

from rudatune import register_type


@dataclasses.dataclass
class Holder:
    make: Callable
    cells: Callable  # what to index, to reach the numbers

    def add(self, value, amount):
        cells = self.cells(value)
        for index in range(len(cells)):
            cells[index] += int(amount)

    def read(self, value):
        cells = self.cells(value)
        return [int(cells[index]) for index in range(len(cells))]


class Wrapper:
    """An array of an unknown library, around one of NumPy's."""

    def __init__(self, values):
        self.values = values

    @property
    def __array_interface__(self):
        return self.values.__array_interface__


class ByPointer:
    """One that keeps only an address and an owner, as an array written in C does."""

    def __init__(self, values):
        self.owner, self.__array_interface__ = lambda: values, values.__array_interface__


class Image:
    __slots__ = ("pixels", "space")

    def __init__(self, pixels, space):
        self.pixels, self.space = pixels, space


register_type(Image, lambda i: ([i.pixels], i.space), lambda space, parts: Image(*parts, space))


class Column:
    def __init__(self, frame):
        self.frame = frame

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        return self.frame.iloc[(index, 0)[: self.frame.ndim]]

    def __setitem__(self, index, value):
        self.frame.iloc[(index, 0) if self.frame.ndim == 2 else index] = value


def floats(values):
    return np.array(values, float)


def itself(value):
    return value


def plain(make, cells=itself):
    return lambda: Holder(make, cells)


def of_library(name, make, cells=itself):
    return lambda: (
        (library := pytest.importorskip(name)) and Holder(lambda v: make(library, v), cells)
    )


HOLDERS = {
    "numpy": plain(floats),
    "list": plain(list),
    "dict": plain(lambda v: dict(enumerate(v))),
    "array": plain(lambda v: array.array("d", v)),
    "bytearray": plain(bytearray),
    "memoryview": plain(lambda v: memoryview(floats(v))),
    "ctypes": plain(lambda v: (ctypes.c_double * len(v))(*v)),
    "deque": plain(lambda v: collections.deque([floats(v)]), lambda x: x[0]),
    "namespace": plain(lambda v: types.SimpleNamespace(v=floats(v)), lambda x: x.v),
    "user list": plain(collections.UserList),
    "masked": plain(lambda v: np.ma.masked_array(floats(v)), lambda x: x.data),
    "objects": plain(lambda v: np.array(v, object)),
    "wrapper": plain(lambda v: Wrapper(floats(v)), np.asarray),
    "pointer": plain(lambda v: ByPointer(floats(v)), np.asarray),
    "registered": plain(lambda v: Image(floats(v), "rgb"), lambda x: x.pixels),
    "csr": of_library(
        "scipy.sparse", lambda s, v: s.csr_array(np.diag(floats(v))), lambda x: x.data
    ),
    "lil": of_library("scipy.sparse", lambda s, v: s.lil_matrix([floats(v)]), lambda x: x.data[0]),
    "frame": of_library("pandas", lambda pd, v: pd.DataFrame({"v": floats(v)}), Column),
    "series": of_library("pandas", lambda pd, v: pd.Series(floats(v), name="v"), Column),
    "tensor": of_library("torch", lambda torch, v: torch.tensor(floats(v))),
    "sparse tensor": of_library(
        "torch", lambda torch, v: torch.tensor(floats(v)).to_sparse(), lambda x: x._values()
    ),
}

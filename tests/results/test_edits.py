"""An edit shows wherever it is in the author's own code, and nothing else looks like one."""

import importlib
import linecache
import sys

import pytest

from rudatune import Tunable, TunableSet
from rudatune.results.source_digest import source_digest
from tests.scripted import Lab, one_key

KERNELS = """
import numpy as np

SCALE = 1  # scale
SHAPE = (1, 4)  # shape
WEIGHTS = np.array([1, 5])  # weights
CACHE, calls = {}, 0

def inner(x):
    return x + 1  # inner

def scaled(x):
    return x * SCALE + SHAPE[0] + WEIGHTS[0]

def stateful(x):
    global calls
    calls += 1
    return CACHE.setdefault(x, calls)

def unrelated(x):
    return x + 1  # unrelated

TABLE = {"inner": inner}

class Kernel:
    BLOCK = 1  # block

    @staticmethod
    def forward(x):
        return x + 1  # method

    def __call__(self, x):
        return self.forward(x) * self.BLOCK
"""
LAUNCHERS = """
import functools
import edited_kernels as kernels
from edited_kernels import SCALE, TABLE, Kernel

def launch(kernel, x, times=0):
    return kernel(x)

def capturing(n):
    return lambda x: x * n

def imports_late(x):
    from edited_late import late
    return late(x)

CANDIDATES = {
    "argument": functools.partial(launch, kernels.inner),
    "keyword": functools.partial(launch, abs, times=1),  # keyword
    "module": lambda x: kernels.inner(x),
    "constants": lambda x: kernels.scaled(x),
    "imported constant": lambda x: x * SCALE,
    "table": lambda x: TABLE["inner"](x),
    "class": lambda x: Kernel.forward(x),
    "instance": Kernel(),
    "closure": capturing(1),  # closure
    "late": imports_late,
    "state": kernels.stateful,
}
"""
LATE = "def late(x):\n    return x + 1  # late\n"
TRITON = """
import triton
import triton.language as tl

WIDTH = tl.constexpr(1)  # width

@triton.jit
def helper(x):
    return x + 1  # helper

@triton.heuristics({"EVEN": lambda args: True})
@triton.jit
def kernel(pointer, EVEN: tl.constexpr):
    tl.store(pointer, helper(WIDTH) + 1)  # kernel

CANDIDATES = {"triton": lambda x: kernel[(1,)](x)}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports the modules afresh, with a 1 changed into a 2 on the line that has this comment."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    modules = {"kernels": KERNELS, "launchers": LAUNCHERS, "late": LATE, "triton": TRITON}

    def forget():
        for name in modules:
            sys.modules.pop(f"edited_{name}", None)

    def load(candidate, comment=None):
        for name, text in modules.items():
            lines = text.splitlines()
            edited = [x.replace("1", "2") if x.endswith(f"# {comment}") else x for x in lines]
            (tmp_path / f"edited_{name}.py").write_text("\n".join(edited))
        forget()
        importlib.invalidate_caches()
        linecache.clearcache()
        module = "edited_triton" if candidate == "triton" else "edited_launchers"
        return importlib.import_module(module).CANDIDATES[candidate]

    yield load
    forget()


@pytest.mark.parametrize(
    ("candidate", "comment"),
    [
        *[("argument", "inner"), ("keyword", "keyword"), ("module", "inner"), ("table", "inner")],
        *[("constants", "scale"), ("constants", "shape"), ("constants", "weights")],
        *[("imported constant", "scale"), ("closure", "closure"), ("late", "late")],
        *[("class", "method"), ("instance", "method"), ("instance", "block")],
        *[("triton", "kernel"), ("triton", "helper"), ("triton", "width")],
    ],
)
def test_an_edit_shows(load, candidate, comment):
    if candidate == "triton":
        pytest.importorskip("triton")
    before = source_digest(load(candidate)).with_captures
    assert source_digest(load(candidate, "unrelated")).with_captures == before
    assert source_digest(load(candidate, comment)).with_captures != before


def test_what_a_candidate_counts_or_caches_is_no_edit(load):
    candidate = load("state")
    before = source_digest(candidate)
    candidate(1)
    assert source_digest(candidate) == before


def test_a_set_that_captures_each_calls_arguments_is_tuned_once():
    def scaled(alpha):
        return (
            TunableSet(one_key)
            .with_(Tunable("a", lambda x: x * alpha))
            .with_(Tunable("b", lambda x: alpha * x))
        )

    lab = Lab()
    assert [lab.execute(scaled(alpha), 2) for alpha in range(5)] == [0, 2, 4, 6, 8]
    assert lab.tuner.stats.tunings == 1

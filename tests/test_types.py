"""mypy accepts a right set and a right tuned function, and rejects each line marked as wrong."""

import re
from pathlib import Path

import pytest

PROGRAM = """
from collections.abc import Callable, Sequence
from typing import assert_type

from rudatune import Decision, Device, LocalTuner, Space, Tunable, TunableSet, configure

Candidate = Tunable[Callable[[str, int], float]]

def key(text: str, count: int) -> tuple[int, bool]: return len(text), count > 0
def inputs(key: tuple[int, bool], text: str, count: int) -> tuple[str, int]: return text, count
def swapped_inputs(key: tuple[int, bool], text: str, count: int) -> tuple[int, str]: return 1, ""
def right(text: str, count: int) -> float: return 1.0
def takes_bytes(text: bytes, count: int) -> float: return 1.0
def takes_one(text: str) -> float: return 1.0
def gives_text(text: str, count: int) -> str: return ""
def make(tile: int) -> Callable[[str, int], float]: return right
def make_badly(tile: int) -> Callable[[str, int], str]: return gives_text
def guess(key: tuple[int, bool], among: Sequence[Candidate]) -> list[Candidate]: return list(among)
def guess_badly(key: str, among: Sequence[Candidate]) -> list[Candidate]: return list(among)

def build(device: Device, tile: int) -> TunableSet[tuple[int, bool], float, str, int]:
    return (
        TunableSet(key, inputs)
        .with_(Tunable("a", right))
        .with_(Tunable("b", right, meta={"tile": tile}))
        .with_space("k", Space({"tile": [tile]}), make)
        .with_heuristic(guess)
        .with_check(lambda key, got, want: abs(got.result - want.result) < got.inputs[1])
    )

tuner = LocalTuner("typed", mode="frozen")
tunables = tuner.init_for_device("cpu", build, 32)
assert_type(tuner.execute("cpu", tunables, ("x", 1)), float)
assert_type(tuner.execute("cpu", TunableSet(key).with_(Tunable("a", gives_text)), ("x", 1)), str)
assert_type(tuner.tune("cpu", tunables, ("x", 1), budget=1), Decision)

TunableSet(key).with_(Tunable("c", takes_bytes))  # wrong
tunables.with_(Tunable("c", takes_bytes))  # wrong
tunables.with_(Tunable("c", takes_one))  # wrong
tunables.with_(Tunable("c", gives_text))  # wrong
tunables.with_space("c", Space({"tile": [1]}), make_badly)  # wrong
tunables.with_heuristic(guess_badly)  # wrong
TunableSet(key, swapped_inputs)  # wrong
tuner.execute("cpu", tunables, (1, "x"))  # wrong
tuner.execute("cpu", tunables, ("x",))  # wrong
tuner.execute("cpu", tunables, ("x", 1, 2))  # wrong
tuner.lookup("cpu", tunables, (b"x", 1))  # wrong
tuner.execute("cpu", tunables, ("x", 1)).upper()  # wrong
text: str = tuner.execute("cpu", tunables, ("x", 1))  # wrong
tuner.init_for_device("cpu", build, "32")  # wrong
configure(mode="sometimes")  # wrong
"""


DECORATED = """
from rudatune import tuned

@tuned(version="1", mode="frozen")
def measure(text: str, count: int = 1) -> float: return 1.0
@measure.candidate
def same(text: str, count: int = 1) -> float: return 1.0
@measure.candidate(space={"tile": [1]}, when=lambda text, count: True)
def tiled(text: str, count: int = 1, *, tile: int) -> float: return 1.0

class Ruler:
    @tuned
    def measure(self, text: str) -> int: return 1

assert_type(measure("x", count=2), float)
assert_type(same("x") + tiled("x", tile=1), float)
assert_type(Ruler().measure("x"), int)
assert_type(Ruler().measure.tune("x"), Decision)

measure("x", count="2")  # wrong: "count"
measure()  # wrong: "text"
measure.lookup("x", cuont=2)  # wrong: "cuont"
Ruler().measure(text=1)  # wrong: "text"
@measure.candidate  # wrong: count: int
def renamed(text: str, number: int = 1) -> float: return 1.0
@measure.candidate  # wrong: Callable[[bytes, int], float]
def of_bytes(text: bytes, count: int = 1) -> float: return 1.0
@measure.candidate(name="short")  # wrong: count: int
def short(text: str) -> float: return 1.0
@measure.candidate(space={"tile": [1]})  # wrong: -> str
def to_text(text: str, count: int = 1, *, tile: int) -> str: return ""
"""


def test_mypy_accepts_a_right_set_and_rejects_wrong_candidates_inputs_and_uses(
    tmp_path, monkeypatch
):
    api = pytest.importorskip("mypy.api")
    (tmp_path / "program.py").write_text(PROGRAM + DECORATED)
    # Only the package's signatures matter here, and reading these libraries takes long.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\nfollow_imports = silent\n"
        "[mypy-numpy.*,numba.*,torch.*,cuda.*,cupy.*,redis.*,filelock.*]\n"
        "follow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MYPYPATH", str(Path(__file__).parents[1]))
    report, errors, _ = api.run(["program.py", "--no-incremental"])
    rejected = {int(line) for line in re.findall(r"^program\.py:(\d+): error", report, re.M)}
    lines = enumerate((PROGRAM + DECORATED).splitlines(), 1)
    marked = {n: line.partition("# wrong")[2][2:] for n, line in lines if "# wrong" in line}
    assert rejected == set(marked), report + errors
    for number, words in marked.items():  # what the error has to name
        assert words in "".join(re.findall(rf"^program\.py:{number}: .*", report, re.M))

import copy
import functools
import inspect
import os
import pickle
import pydoc
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import rudatune
from rudatune import LocalTuner, NotTuned, Space, Tunable, TunableSet, TuningError, tuned
from rudatune.results.sources import sources_of
from rudatune.testing import each_candidate
from tests.scripted import ramp, refuse, statuses


@tuned
def scale(x, factor=2, *, offset=0):
    """Scales and shifts."""
    return x * factor + offset


@scale.candidate
def reordered(x, factor=2, *, offset=0):
    return offset + factor * x


def doubler(**options):
    @tuned(**options)
    def double(x, factor=2):
        return x * factor

    return double


def pin(function, name, *inputs):
    function.tuner.pin("cpu", function.tunables, inputs, name)


def test_a_cold_call_checks_the_candidates_and_gives_the_references_answer():
    double = doubler()

    def added(x, factor=2):
        return sum([x] * factor)

    assert double.candidate(added) is added
    double.candidate(name="off by one")(lambda x, factor=2: x * factor + 1)
    assert double.lookup(ramp()) is None
    assert list(double(ramp(3))) == [2, 4, 6]
    assert statuses(double.lookup(ramp(3))) == {
        "double": "ok",
        "added": "ok",
        "off by one": "wrong",
    }


def test_arguments_by_keyword_by_position_or_by_default_make_one_key():
    x, before = ramp(), scale.tuner.stats.tunings
    calls = [scale(x), scale(x, 2), scale(x=x, factor=2), scale(offset=0, x=x)]
    assert all(np.array_equal(each, 2 * x) for each in calls)
    assert scale.tuner.stats.tunings == before + 1
    assert list(scale(ramp(2), 3, offset=1)) == [4, 7]


def test_every_kind_of_parameter_reaches_the_key_the_candidates_and_when():
    seen = []

    @tuned(key=lambda a, /, type=1, *rest, flag, **more: (type, len(rest), flag, tuple(more)))
    def collect(a, /, type=1, *rest, flag, **more):
        return a, type, rest, flag, more

    @collect.candidate(when=lambda *args, **kwargs: not seen.append((args, kwargs)))
    def again(a, /, type=1, *rest, flag, **more):
        return a, type, rest, flag, more

    assert collect(0, 5, 6, 7, flag=True, a=8) == (0, 5, (6, 7), True, {"a": 8})
    assert seen[0] == ((0, 5, 6, 7), {"flag": True, "a": 8})
    decision = collect.lookup(0, 5, 6, 7, flag=True, a=8)
    assert (decision.key, statuses(decision)["again"]) == ((5, 2, True, ("a",)), "ok")


def test_a_wrong_call_raises_pythons_own_error():
    with pytest.raises(TypeError, match=r"^scale\(\) missing 1 required positional argument: 'x'"):
        scale()
    with pytest.raises(TypeError, match="unexpected keyword argument 'ofset'"):
        scale.tune(ramp(), ofset=1)


def test_it_keeps_the_name_the_docstring_and_the_signature():
    assert (scale.__name__, scale.__doc__) == ("scale", "Scales and shifts.")
    assert str(inspect.signature(scale)) == "(x, factor=2, *, offset=0)"
    assert "scale(x, factor=2, *, offset=0)\n    Scales" in pydoc.plain(pydoc.render_doc(scale))
    assert isinstance(scale, rudatune.Tuned)
    assert scale.tuner.name == f"{__name__}.scale"


def test_it_pickles_by_name_and_its_decisions_pickle_too():
    assert pickle.loads(pickle.dumps(scale)) is scale is copy.deepcopy(scale)
    decision = pickle.loads(pickle.dumps(scale.tune(ramp())))
    assert (decision.key.factor, decision.key.x.shape) == (2, (8,))


def test_it_works_as_a_method():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @tuned
        def apply(self, x):
            """Scales."""
            return x * self.factor

        @apply.candidate
        def wrong(self, x):
            return x

    three, four = Scaler(3), Scaler(4)
    assert statuses(three.apply.tune(ramp(2))) == {"apply": "ok", "wrong": "wrong"}
    assert [list(three.apply(ramp(2))), list(Scaler.apply(four, ramp(2)))] == [[3, 6], [4, 8]]
    assert four.apply.lookup(x=ramp(2)).winner == "apply"
    assert four.apply.tuner.stats.tunings == 1
    assert (str(inspect.signature(four.apply)), four.apply.__doc__) == ("(x)", "Scales.")


def test_when_is_asked_on_every_call_and_false_passes_the_call_on():
    double, ran = doubler(), []

    @double.candidate(when=lambda x, factor=2: x[0] > 0)
    def positive(x, factor=2):
        ran.append(x[0])
        return abs(x) * factor

    pin(double, "positive", ramp(), 2)
    assert [double(sign * ramp())[0] for sign in (1, -1, 1)] == [2, -2, 2]
    assert ran == [1, 1]
    assert statuses(double.tune(-ramp(100)))["positive"] == "unsupported"


@pytest.mark.parametrize("space", [{"fn": [1, 2]}, Space.of([{"fn": 1}, {"fn": 2}])])
def test_a_spaces_configurations_are_passed_as_keywords(space):
    double = doubler()

    @double.candidate(space=space, when=lambda x, factor: True)
    def blocks(x, factor=2, *, fn):
        return x * fn

    found = statuses(double.tune(ramp()))
    assert found == {"double": "ok", "blocks[fn=1]": "wrong", "blocks[fn=2]": "ok"}


def test_a_candidate_that_is_added_later_is_tried():
    double = doubler()
    double(ramp())
    double.candidate(lambda x, factor: x * factor, name="late")
    double(ramp())
    assert statuses(double.lookup(ramp()))["late"] == "ok"


def test_if_no_candidate_works_the_references_own_error_is_raised():
    @tuned
    def product(a, b):
        return a @ b

    product.candidate(lambda a, b: np.einsum("i,i", a, b), name="einsum")
    with pytest.raises(ValueError, match="matmul") as raised:
        product(ramp(3), ramp(4))
    assert raised.value.__context__ is None
    assert product(ramp(3), ramp(3)) == 14


def test_other_tuning_errors_reach_the_caller_and_run_nothing_twice():
    ran, broken = [], TunableSet(lambda: 0).with_(Tunable("broken", refuse))

    @tuned(mode="off")
    def outer():
        ran.append(1)
        LocalTuner("inner").execute("cpu", broken, ())

    with pytest.raises(TuningError, match="not these inputs"):
        outer()
    assert ran == [1]
    with pytest.raises(NotTuned):
        doubler(mode="strict")(ramp())


def test_read_only_and_scratch_are_given_by_name():
    x, seen = ramp(), []

    @tuned(read_only=["x"], scratch="work", reset=list)
    def accumulate(x, out, *, work):
        seen.append(x)
        out += x

    @accumulate.candidate
    def staged(x, out, *, work):
        work[:] = x
        out += work

    out = np.zeros(8, np.float32)
    accumulate(x, out, work=np.zeros_like(x))
    assert np.array_equal(out, x) and all(each is x for each in seen)
    assert statuses(accumulate.lookup(x, out, work=out))["staged"] == "ok"


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({}, "wrong"),
        ({"tolerance": 0.1}, "ok"),
        ({"check": lambda key, got, want: abs(got.result - want.result).max() < key.factor}, "ok"),
        ({"check": False}, "ok"),
    ],
)
def test_the_tolerance_and_the_check_decide_what_passes(options, status):
    double = doubler(**options)
    double.candidate(lambda x, factor: x * factor * 1.01, name="rough")
    assert statuses(double.tune(ramp()))["rough"] == status


def test_functions_can_share_a_tuner_and_keep_their_own_results():
    tuner = LocalTuner("shared")
    first, second = doubler(tuner=tuner, name="a"), doubler(tuner=tuner, name="b")
    first(ramp())
    assert first.tuner is tuner and second.lookup(ramp()) is None
    assert doubler(tuner=tuner, name="a").lookup(ramp()).winner == "double"
    assert doubler(tuner=tuner, name="a", version="2").lookup(ramp()) is None


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: doubler(read_only=["y"]), ValueError, "'y' is none of"),
        (lambda: doubler(scratch=[0]), ValueError, "lists parameters by name"),
        (lambda: doubler(mood="off"), ValueError, "unknown setting 'mood'"),
        (lambda: doubler(tuner=LocalTuner("a"), mode="off"), ValueError, "give mode to that tuner"),
        (lambda: doubler(key=lambda x: 0), TypeError, r"`key` is called with \(x, factor\)"),
        (lambda: doubler().candidate(lambda x: x), TypeError, r"\(x, factor\), but takes \(x\)"),
        (lambda: doubler().candidate(max, when=lambda: 1), TypeError, "`when` of candidate 'max'"),
        (lambda: doubler().candidate(pow, space={"tile": [1]}), TypeError, "argument 'tile'"),
        (lambda: doubler().candidate(max, name="double"), ValueError, "already has a candidate"),
        (lambda: tuned(functools.partial(pow, 2)), TypeError, "give it a name="),
        (lambda: tuned("mylib.double"), TypeError, "must be callable, not str"),
    ],
)
def test_a_mistake_is_named_when_the_function_is_defined(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_each_candidate_runs_them_all():
    results = dict(each_candidate(lambda: scale(ramp(2), offset=1)))
    assert {name: list(each) for name, each in results.items()} == {
        "scale": [3, 5],
        "reordered": [3, 5],
    }


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_with_isolate_a_crash_costs_only_its_candidate(warned):
    @tuned(isolate=True)
    def shift(x, *, by=1):
        return x + by

    @shift.candidate(when=lambda x, by: True, space={"crashes": [False, True]})
    def risky(x, *, by, crashes):
        return os._exit(3) if crashes else x + by

    assert list(shift(ramp(2))) == [2, 3]
    assert list(statuses(shift.lookup(ramp(2))).values()) == ["ok", "ok", "failed"]
    assert not any("cannot isolate" in message for message in warned())


LIBRARY = """
import numpy as np, rudatune

@rudatune.tuned
def scale(x, *, factor=2):
    return x * factor

@scale.candidate(when=lambda x, factor: factor > 0)
def plain(x, *, factor):
    return factor * x

@scale.candidate(space={"tile": [1]})
def tiled(x, *, factor, tile):
    return x * factor * tile

class Shifter:
    @staticmethod
    @rudatune.tuned
    def shift(x, by):
        return x + by

if __name__ == "__main__":
    scale(np.ones((5, 3)), factor=100)
    Shifter.shift(np.ones(3), (1, 2, 3))
    print(scale.tuner.stats.tunings)
"""


def test_a_scripts_misses_are_recorded_tuned_offline_and_shown_with_their_fields(scripts):
    scripts.run(LIBRARY, env={"RUDATUNE_MODE": "off", "RUDATUNE_RECORD": "misses.jsonl"})
    command = "import sys, rudatune.cli; sys.exit(rudatune.cli.main(sys.argv[1:]))"
    Path(scripts.folder / "script.py").rename(scripts.folder / "program.py")
    assert "2 tuned" in scripts.run(command, "tune", "misses.jsonl", "--sets", "program.py")
    array = "Array(library='numpy', dtype='float64', shape=(8, 4), contiguous='axis 1')"
    key = f"Key(x={array}, factor=128)"
    assert key in scripts.run(command, "show", "__main__.scale")
    assert scripts.run(LIBRARY, env={"RUDATUNE_MODE": "strict"}) == "0"


def test_the_report_names_the_fields(cli):
    scale(ramp(), 3)
    assert cli("report", "-o", "report.html").status == 0
    assert "factor=3, offset=0" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_an_edit_to_any_of_the_authors_functions_shows(scripts):
    source = LIBRARY
    assert [scripts.run(source), scripts.run(source)] == ["1", "0"]
    for old in ("return factor * x", "factor > 0", "factor * tile", "return x * factor"):
        source = source.replace(old, old + " + 0", 1)
        assert scripts.run(source) == "1", old


def test_the_code_of_an_installed_package_shows_behind_the_adapters():
    def digest(fn, when):
        function = tuned(lambda text, *rest: text)
        function.candidate(fn, name="a", when=when)
        function.candidate(fn, name="b", when=when, space={"prefix": [" "]})
        return sources_of(function.tunables._spec).functions

    one, other = textwrap.indent, lambda text, prefix: text
    digests = [
        digest(one, textwrap.dedent),
        digest(one, textwrap.fill),
        digest(other, textwrap.fill),
    ]
    assert [len({each[name] for each in digests}) for name in "ab"] == [3, 3]


def test_reset_inputs_device_and_prepare_reach_the_set():
    device, seen, resets, prepared = rudatune.testing.FakeDevice(), set(), [], []

    @rudatune.tuned(
        key=lambda n, *rest, scale=1: "key",
        device=device,
        reset=lambda: resets.append(1),
        inputs=lambda key, n, *rest, scale: (len(key), 8, 9),
    )
    def total(n, *rest, scale=1):
        device.spend(2)
        return scale * (n + sum(rest))

    @total.candidate(space={"ms": [1]}, prepare=lambda key, ms: prepared.append((key, ms)))
    def quick(n, *rest, scale=1, ms):
        device.spend(ms)
        seen.add((n, rest, scale))
        return scale * (n + sum(rest))

    decision = total.tune(100, 1, scale=2)
    assert (decision.winner, decision.trials[0].seconds) == ("quick[ms=1]", 2)
    assert (seen, prepared) == ({(3, (8, 9), 2)}, [("key", 1)]) and resets

import contextlib
import json
import signal
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rudatune
from rudatune.offline.problem_file import read_problems
from rudatune.offline.replay.inputs import make_inputs
from tests.cli import toylib
from tests.cli.running import FIXTURES, TOYLIB, python, record_toy_misses, tuned_keys

LIBRARY = """
import dataclasses
import numpy as np
from rudatune import LocalTuner, Tunable, TunableSet

TUNER = LocalTuner(NAME)

@dataclasses.dataclass(frozen=True)
class Key:
    length: int

def key(x):
    return Key(len(x))

def build(device, factor=2):
    return TunableSet(key).with_(Tunable(f"times {factor}", lambda x: factor * x))
"""


@pytest.fixture
def library(request):
    """Writes a module, imports it, and records what its `call` misses. Returns its name."""
    name = "lib_" + "".join(filter(str.isalnum, request.node.name))

    def write(source):
        Path(f"{name}.py").write_text(f"NAME = {name!r}{LIBRARY}{textwrap.dedent(source)}")
        sys.path.insert(0, str(Path.cwd()))
        with rudatune.configure(mode="off", record="misses.jsonl"):
            __import__(name).call(np.arange(5.0))
        return name

    yield write
    sys.modules.pop(name, None)


def edit_misses(**changes):
    path = Path("misses.jsonl")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes) + "\n")


def test_recorded_misses_are_tuned_once_and_then_serve_strict_calls(cli):
    misses = record_toy_misses([3, 4])
    first, second = (cli("tune", misses, *TOYLIB, "--json").json for _ in range(2))
    assert [(row["winner"], row["gain"]) for row in first["results"]] == [
        ("scaling", 2.0),
        ("adding", 1.0),
    ]
    assert (first["tunings"], second["tunings"], tuned_keys()) == (2, 0, [3, 4])
    with rudatune.configure(mode="strict"):
        assert list(toylib.double(np.ones(3))) == [2, 2, 2]
    assert cli("tune", misses, *TOYLIB, "--force", "--json").json["tunings"] == 2


def test_the_deployments_mode_does_not_stop_the_command_from_storing(cli, monkeypatch):
    monkeypatch.setenv("RUDATUNE_MODE", "off")
    assert "1 tuned" in cli("tune", record_toy_misses([3]), *TOYLIB).out
    assert "1 decision" in cli("show").out


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("how", ["interrupt", "kill"])
def test_an_interrupted_run_carries_on_where_it_stopped(cli, how):
    misses = record_toy_misses([1, 2, 3, 4])
    Path(f"{how}_at_3").touch()
    # A test runner in the background inherits an ignored SIGINT.
    prelude = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)"
    program = f"{prelude}; from rudatune.cli import main; sys.exit(main())"
    ran = python("-c", program, "tune", misses, *TOYLIB)
    assert ran.status == (130 if how == "interrupt" else -signal.SIGKILL)
    assert "Traceback" not in ran.err
    assert "2 tuned, 2 already stored" in cli("tune", misses, *TOYLIB).out
    assert tuned_keys() == [1, 2, 3, 3, 4]


@pytest.mark.parametrize(
    ("call", "named"),
    [
        ("TUNER.init_for_device('cpu', build, 3)", ""),
        ("TUNER.init_for_device('cpu', build, 3)", ".py"),
        ("TUNER.init_for_device('cpu', lambda device: build(device))", ":build"),
        ("SET", ""),
        ("SET", ":SET"),
        ("build(None, 7)", ":call"),
    ],
)
def test_a_set_is_found_however_the_author_builds_it(cli, library, call, named):
    name = library(f"SET = build(None, 5)\ndef call(x): return TUNER.execute('cpu', {call}, (x,))")
    (row,) = cli("tune", "misses.jsonl", "--sets", name + named, "--json").json["results"]
    assert row["winner"] == json.loads(Path("misses.jsonl").read_text())["candidates"][0]
    with rudatune.configure(mode="strict"):
        sys.modules[name].call(np.ones(5))


def test_a_set_that_cannot_be_found_says_how_to_name_it(cli, library):
    name = library("def call(x): return TUNER.execute('cpu', build(None), (x,))")
    ran = cli("tune", "misses.jsonl", "--sets", name)
    assert ran.status == 1 and "line 1" in ran.err and "--sets MODULE:NAME" in ran.err


def test_a_scripts_own_key_classes_keep_their_names():
    main = "TUNER.execute('cpu', TUNER.init_for_device('cpu', build), (np.ones(5),)); print('ran')"
    Path("job.py").write_text(f"NAME = 'job'{LIBRARY}if __name__ == '__main__': {main}")
    assert "NotTuned" in python("job.py", RUDATUNE_MODE="strict", RUDATUNE_RECORD="misses").err
    tuned = python("-m", "rudatune", "tune", "misses", "--sets", "job.py")
    assert "1 tuned" in tuned.out and "ran\n" not in tuned.out + tuned.err
    assert python("job.py", RUDATUNE_MODE="strict").out == "ran\n"


def test_a_key_that_reads_values_is_reported_and_not_tuned_under_another(cli, library):
    name = library(
        """
        SET = TunableSet(lambda x: int(x[-1])).with_(Tunable("copy", np.copy))
        def call(x): return TUNER.execute('cpu', SET, (x,))
        """
    )
    ran = cli("tune", "misses.jsonl", "--sets", name)
    assert ran.status == 1 and "reads the inputs' values" in ran.err
    assert "No decisions" in cli("show").out


def test_a_file_cannot_have_a_module_imported(cli):
    Path("planted.py").write_text("open('imported', 'w')")
    record_toy_misses([3])
    edit_misses(builder="planted:build", inputs=[{"object": "planted:Thing", "fields": {}}])
    assert "--sets MODULE" in cli("tune", "misses.jsonl").refusal
    assert "planted:Thing" in cli("tune", "misses.jsonl", *TOYLIB).err
    assert not Path("imported").exists()


@pytest.mark.parametrize("builder", ["{name}:tidy_up", "builtins:print", "pprint:pprint"])
def test_a_file_cannot_have_just_any_function_called(cli, library, builder):
    name = library(
        """
        import pprint
        def tidy_up(device): print(repr(device))
        def call(x): return TUNER.execute('cpu', TUNER.init_for_device('cpu', build), (x,))
        """
    )
    edit_misses(builder=builder.format(name=name))
    ran = cli("tune", "misses.jsonl", "--sets", name)
    assert "no set fits" in ran.err and "cpu" not in ran.out + ran.err


def test_a_module_that_fails_to_import_is_one_line(cli):
    Path("broken.py").write_text("1 / 0")
    misses = record_toy_misses([3])
    assert "ZeroDivisionError" in cli("tune", misses, "--sets", "broken").refusal
    assert "No module named 'absent'" in cli("tune", misses, "--sets", "absent").refusal


def test_a_miss_is_tuned_with_the_thread_count_that_it_had(cli, library):
    with rudatune.configure(threads=37):
        name = library("SET = build(None)\ndef call(x): return TUNER.execute('cpu', SET, (x,))")
    assert "37 threads" in cli("tune", "misses.jsonl", "--sets", name).out
    assert "5 threads" in cli("tune", "misses.jsonl", "--sets", name, "--threads", 5).out


def test_an_authors_winner_is_timed_against_the_reference(cli):
    ran = cli("bench", record_toy_misses([3, 4]), *TOYLIB, "--against", "reference", "--json")
    assert [row["ratio"] for row in ran.json["results"]] == [2, 1]
    assert (ran.json["geometric_mean"], ran.json["minimum"]) == (pytest.approx(2**0.5), 1)
    assert (
        "--against untuned" in cli("bench", "misses.jsonl", *TOYLIB, "--against", "torch").refusal
    )


def test_joined_files_repeat_nothing_and_a_last_line_may_be_cut_short(caplog):
    text = Path(record_toy_misses([3, 4])).read_bytes()
    assert len(read_problems(text + text + text[:50])) == 2
    assert "line 5 is cut short" in caplog.text
    with pytest.raises(ValueError, match="line 3: it is not JSON"):
        read_problems(text + text[:50] + b"\n" + text)


def places_in(value):
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    for label, part in parts:
        yield value, label
        if isinstance(part, dict | list):
            yield from places_in(part)


ODD_VALUES = [None, True, -1, 0, 3, 2**70, 1.5, "", "O", "os:system", [], [1], {}, {"tuple": []}]


@settings(max_examples=400)
@given(st.data())
def test_a_mangled_miss_gives_a_job_or_a_value_error(data):
    lines = (FIXTURES / "misses_v1.jsonl").read_text().splitlines()
    miss = json.loads(data.draw(st.sampled_from(lines)))
    places = list(places_in(miss))
    container, label = places[data.draw(st.integers(0, len(places) - 1))]
    container[label] = data.draw(st.sampled_from(ODD_VALUES))
    with contextlib.suppress(ValueError):
        (job,) = read_problems(json.dumps(miss).encode())
        assert job.summary() is not None and json.dumps(job.fields())
        assert len(make_inputs(miss["inputs"], "cpu")) == len(miss["inputs"])


@pytest.mark.parametrize(
    "reformat",
    [
        json.dumps,
        lambda misses: json.dumps(misses, indent=2, sort_keys=True),
        lambda misses: "\n".join(json.dumps(miss, indent=2) for miss in misses),
    ],
    ids=["array", "indented array", "indented objects"],
)
def test_a_recording_that_a_json_tool_has_rewritten_is_read(reformat):
    lines = (FIXTURES / "misses_v1.jsonl").read_bytes()
    rewritten = reformat([json.loads(line) for line in lines.splitlines()]).encode()
    before, after = ([job.summary() for job in read_problems(x)] for x in (lines, rewritten))
    assert len(before) == 3 and after == before

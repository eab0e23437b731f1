"""An export loses nothing that its file held, unless it is asked to."""

import json
from pathlib import Path

import pytest

from rudatune import TunableSet
from tests.scripted import Lab

pytestmark = pytest.mark.usefixtures("working_folder")


def machine(*, pinned=(), **winners):
    """The only tuner in the store, in which each key has this winner."""
    lab = Lab()
    lab.tuner.clear()
    for key, winner in winners.items():
        times = {each: (1 if each == winner else 2, len) for each in "ab"}
        tunables = lab.set_of(TunableSet(str), **times)
        if key in pinned:
            lab.tuner.pin(lab.device, tunables, (key,), winner)
        else:
            lab.tune(tunables, key)
    return lab.tuner


def winners_in(path):
    return {d["key"]: d["ranking"][0] for d in json.loads(Path(path).read_text())["decisions"]}


@pytest.fixture(params=["method", "export", "import"])
def export(request, cli):
    """`export(tuner, path)` by each of the three ways. It raises `OSError` if that fails."""

    def run(tuner, path, replace=False):
        if request.param == "method":
            return tuner.export(path, replace=replace)
        words = ["export", path]
        if request.param == "import":
            tuner.export("part.json", replace=True)
            words = ["import", "part.json", "--output", path]
        if (ran := cli(*words, *["--replace"] * replace)).status:
            raise OSError(ran.err)
        return None

    return run


def test_it_merges_into_an_existing_export(export):
    export(machine(only="a", retuned="a", pin="a", pinned=["pin"]), "tuned.json")
    export(second := machine(retuned="b", pin="b", new="b"), "tuned.json")
    assert winners_in("tuned.json") == {"only": "a", "retuned": "b", "pin": "a", "new": "b"}
    export(second, "tuned.json", replace=True)
    assert winners_in("tuned.json") == {"retuned": "b", "pin": "b", "new": "b"}


@pytest.mark.parametrize("text", ["notes", '{"name": "x"}', '{"format": 99, "decisions": []}'])
def test_any_other_file_is_replaced_only_when_asked(export, text):
    Path("other").write_text(text)
    with pytest.raises(OSError, match=r"other was not written.*--replace"):
        export(tuner := machine(key="a"), "other")
    assert Path("other").read_text() == text
    export(tuner, "other", replace=True)
    assert winners_in("other") == {"key": "a"}


def test_an_empty_file_holds_nothing_to_lose(export):
    Path("made by mktemp").touch()
    export(machine(key="a"), "made by mktemp")
    assert winners_in("made by mktemp") == {"key": "a"}

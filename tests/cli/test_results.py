"""`show`, `clear`, `export`, `import` and `diff`, and the files of format 1."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import rudatune
from rudatune import LocalTuner
from tests.cli import toylib
from tests.cli.running import FIXTURES, TOYLIB, record_toy_misses, tuned_keys

EXPORT = FIXTURES / "export_v1.json"


@pytest.fixture
def store(cache_dir):
    shutil.copytree(FIXTURES / "store_v1", cache_dir, dirs_exist_ok=True)


def edited(path, **changes):
    """The fixture's decision for toylib's key 3 alone, with these fields changed."""
    decision = next(d for d in json.loads(EXPORT.read_text())["decisions"] if d["key"] == 3)
    Path(path).write_text(json.dumps({"format": 1, "decisions": [decision | changes]}))
    return path


def won_by(path, name, seconds, **changes):
    trial = {"name": name, "status": "ok", "seconds": seconds, "reason": ""}
    return edited(path, ranking=[name], trials=[trial], **changes)


def winners(cli, *words):
    return [decision["winner"] for decision in cli("show", "--json", *words).json["decisions"]]


def test_a_store_of_format_1_is_followed(store):
    with rudatune.configure(mode="strict"):
        found = [toylib.winner(length) for length in (3, 4, 5, 6)]
    assert found == ["scaling", "adding", "adding", None]


def test_an_export_of_format_1_is_followed():
    tuner = LocalTuner("toylib", "v1", shipped=EXPORT)
    assert tuner.lookup(toylib.DEVICE, toylib.tunables(), (np.ones(3),)).winner == "scaling"


def test_format_1_is_written_byte_for_byte(cli, cache_dir):
    def files_in(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.json")}

    assert "4 new" in cli("import", EXPORT).out
    assert files_in(cache_dir) == files_in(FIXTURES / "store_v1")
    assert cli("export").out == EXPORT.read_text()
    assert "4 unchanged" in cli("import", EXPORT).out


def test_show_lists_each_decision_with_its_winner(cli, store):
    lines = [line.split()[1:] for line in cli("show").out.splitlines()]
    assert ["3", "scaling", "1", "ms", "2.0x"] in lines
    assert ["5", "adding", "-", "-", "pinned"] in lines
    assert cli("show", EXPORT).out == cli("show").out
    assert (
        winners(cli, "toylib")
        == winners(cli, "--tuner", "toylib")
        == ["scaling", "adding", "adding"]
    )
    assert cli("show", "nothing-like-it").status == 1


def test_show_explains_one_decision_with_every_trial(cli, store):
    (decision,) = cli("show", "mixed", "--json").json["decisions"]
    lines = [" ".join(line.split()) for line in cli("show", decision["id"]).out.splitlines()]
    assert "tiled[size=32] ok 1 ms winner" in lines
    assert "plain ok 4 ms 4.00x the winner's time" in lines
    assert "picky unsupported needs an even length" in lines
    assert any(line.startswith("broken failed") and "ZeroDivisionError" in line for line in lines)
    assert any(line.startswith("sloppy wrong ") for line in lines)


def test_long_keys_are_shown_by_the_fields_that_tell_them_apart(cli):
    for number, shape in enumerate(["(64, 1)", "(128, 1)"]):
        text = f"Key(note='{'a, b=(' * 20}', shape={shape}, follows={number})"
        cli("import", edited("one.json", key=number, key_text=text))
    header, first, second = cli("show").out.splitlines()[1:4]
    assert header.split()[:3] == ["id", "shape", "winner"]
    assert "(64, 1)" in first and "(128, 1)" in second


def test_clear_removes_one_decision_or_a_tuners_or_all(cli, store):
    (first, *_) = cli("show", "toylib", "--json").json["decisions"]
    assert cli("clear", "toy").status == 1
    assert cli("clear", "--dry-run").out == "Would remove 4 decisions.\n"
    assert cli("clear", first["id"]).out == "Removed 1 decision.\n"
    assert cli("clear", "toylib").out == "Removed 2 decisions.\n"
    assert winners(cli) == ["tiled[size=32]"]
    assert cli("clear").out == "Removed 1 decision.\n"
    assert cli("clear").out == "Removed 0 decisions.\n"


def test_the_command_and_the_tuner_export_the_same_text(cli, store):
    toylib.TUNER.export("by_tuner.json")
    assert cli("export", "-o", "new/by_command.json", "--tuner", "toylib").status == 0
    assert Path("new/by_command.json").read_text() == Path("by_tuner.json").read_text()


def test_an_export_of_nothing_leaves_the_file_alone(cli):
    Path("tuned.json").write_text("precious")
    assert cli("export", "tuned.json").status == 1
    assert Path("tuned.json").read_text() == "precious"


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_an_export_goes_through_a_link(cli, store):
    Path("link.json").symlink_to("real.json")
    cli("export", "link.json")
    assert Path("link.json").is_symlink() and Path("real.json").read_text() == EXPORT.read_text()


def test_imported_results_need_no_tuning(cli):
    misses = record_toy_misses([3, 4])
    cli("tune", misses, *TOYLIB, "--cache-dir", "there")
    cli("export", "there.json", "--cache-dir", "there")
    cli("import", "there.json")
    assert "0 tuned, 2 already stored" in cli("tune", misses, *TOYLIB).out
    assert tuned_keys() == [3, 4]


@pytest.mark.parametrize(
    ("changes", "kept"), [({}, "quick"), ({"pinned": True}, "slow"), ({"hardware": "other"}, None)]
)
def test_merging_does_not_depend_on_the_order_of_the_files(cli, changes, kept):
    files = [won_by("a.json", "quick", 1.0), won_by("b.json", "slow", 2.0, **changes)]
    said = cli("import", *files, "-o", "ab.json").out
    cli("import", *reversed(files), "-o", "ba.json")
    assert Path("ab.json").read_text() == Path("ba.json").read_text()
    assert winners(cli, "ab.json") == ([kept] if kept else ["slow", "quick"])
    assert (f"kept {kept} over" in said) == bool(kept)
    assert winners(cli) == []


def test_an_import_replaces_a_stored_decision_but_not_a_pinned_one(cli):
    cli("import", won_by("a.json", "first", 1.0))
    assert "1 replaced" in cli("import", won_by("a.json", "second", 2.0, pinned=True)).out
    assert "1 left as stored" in cli("import", won_by("a.json", "third", 0.5)).out
    assert winners(cli) == ["second"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("m,n,k", "not JSON"), ('{"format": 2}', "format 2"), ('{"format": 1}', "no list")],
)
def test_one_bad_file_imports_nothing(cli, text, cause):
    Path("bad.json").write_text(text)
    refusal = cli("import", EXPORT, "bad.json").refusal
    assert "bad.json" in refusal and cause in refusal and winners(cli) == []


def test_an_import_that_cannot_be_stored_fails(cli):
    Path("file").touch()
    ran = cli("import", EXPORT, "--cache-dir", "file/cache")
    assert ran.status == 1 and "4 decisions could not be stored" in ran.err


@pytest.mark.parametrize("value", [None, -1, 1e-320, 1e400, "", "\ud800", [], [[]], {}, [{}]])
def test_an_odd_value_in_any_field_is_shown_or_refused(cli, value):
    decision = json.loads(EXPORT.read_text())["decisions"][0]
    first, *others = decision["trials"]
    changes = [{name: value} for name in decision]
    changes += [{"trials": [first | {name: value}, *others]} for name in first]
    for change in changes:
        Path("odd.json").write_text(json.dumps({"format": 1, "decisions": [decision | change]}))
        commands = ["show", "-v"], ["report"], ["import", "-o", "merged.json"]
        assert {cli(*words, "odd.json").status for words in commands} in ({0}, {2})


def test_diff_tells_winners_apart_and_not_times(cli, store):
    assert cli("diff", won_by("a.json", "x", 1.0), won_by("b.json", "x", 2.0)).status == 0
    assert cli("diff", EXPORT).status == 0
    ran = cli("diff", "a.json", EXPORT)
    assert ran.status == 1 and "changed  3: x (1 s) -> scaling (1 ms)" in ran.out
    assert ran.out.endswith("1 changed, 3 added, 0 removed, 0 same\n")
    changes = json.loads(cli("diff", EXPORT, "a.json", "--json").out)
    assert (changes["changed"][0]["new"], len(changes["removed"])) == ("x", 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_an_export_is_read_in_utf_16_and_with_its_keys_sorted(cli, encoding):
    clean = FIXTURES / "export_v1.json"
    Path("saved.json").write_text(
        json.dumps(json.loads(clean.read_text()), sort_keys=True), encoding
    )
    assert cli("show", "saved.json", "--json").json == cli("show", clean, "--json").json


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_misses_are_read_in_utf_16_and_with_their_keys_sorted(cli, encoding):
    clean = FIXTURES / "misses_v1.jsonl"
    lines = [
        json.dumps(json.loads(line), sort_keys=True) for line in clean.read_text().splitlines()
    ]
    Path("saved").write_text("\n".join(lines), encoding)
    listed = [cli("tune", path, "--dry-run", "--json").json for path in ("saved", clean)]
    assert listed[0] == listed[1]
    assert not cli("tune", "saved", *TOYLIB, "--only", "line 3").status

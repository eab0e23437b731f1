import shutil
from pathlib import Path

import pytest

from tests.cli.running import ROOT, python

BUILD = (
    "import os; from setuptools import build_meta; os.chdir('src'); build_meta.build_wheel('..')"
)


@pytest.mark.slow
def test_record_tune_export_install_and_run_strictly():
    pytest.importorskip("setuptools", minversion="70.1")
    pytest.importorskip("pip")
    shutil.copytree(ROOT / "examples" / "shipped_package", "src")
    shipped = Path("src/rownorms/tuned.json")
    shipped.write_text('{"format": 1, "decisions": []}')

    recorded = python("-m", "rownorms", PYTHONPATH="src", RUDATUNE_RECORD="misses.jsonl")
    assert recorded.out.count("untuned") == 2 and "tunings: 0" in recorded.out

    tuned = python("-m", "rudatune", "tune", "misses.jsonl", "--sets", "src/rownorms/__init__.py")
    assert "2 tuned" in tuned.out, tuned.err
    assert python("-m", "rudatune", "export", shipped, "--tuner", "rownorms").status == 0

    built = python("-c", BUILD)
    assert built.status == 0, built.err
    (wheel,) = Path().glob("*.whl")
    offline = "--no-index", "--no-deps", "--disable-pip-version-check"
    installed = python("-m", "pip", "install", *offline, "--target", "elsewhere", wheel)
    assert installed.status == 0, installed.err
    shutil.rmtree("src")

    # Nothing can be written under a regular file, not even by root.
    Path("file").touch()
    cache = {"RUDATUNE_MODE": "strict", "RUDATUNE_CACHE_DIR": "file/cache"}
    ran = python("-m", "rownorms", PYTHONPATH="elsewhere", **cache)
    assert (ran.status, ran.err) == (0, "")
    assert ran.out.count("(shipped)") == 2 and "tunings: 0" in ran.out


def test_the_examples_own_file_holds_its_keys(cli):
    decisions = cli("show", ROOT / "examples/shipped_package/rownorms/tuned.json", "--json").json
    assert sorted(d["key"][:2] for d in decisions["decisions"]) == [[64, 4096], [32768, 4]]

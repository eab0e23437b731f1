"""The code in the docs runs: each page's `python` blocks in order, in a process of its own."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rudatune
import rudatune.testing
from rudatune.settings import SettingsArguments

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


def program_in(page):
    """With blank lines for the prose, so that a traceback gives the page's line numbers."""
    text, program = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    return program


def run_python(folder, *arguments):
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    finished = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.mark.usefixtures("warm_kernels")
@pytest.mark.parametrize("page", [*filter(program_in, PAGES)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    program, launcher = program_in(page), []
    needed = set(
        re.findall(r"^\s*(?:import|from) (torch|triton|redis|ray)\b", program, re.MULTILINE)
    )
    if page.name.startswith(("cuda", "emulator")):
        if sys.platform != "linux":
            pytest.skip("the emulator needs Linux")
        launcher = ["-m", "rudatune.emulator"]
        needed.add("numba_cuda")
    for package in needed:
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
    (script := tmp_path / "page.py").write_text(program, encoding="utf-8")
    run_python(tmp_path, *launcher, script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text(encoding="utf-8")))
    links = [link.partition("#")[::2] for link in re.findall(r"\]\(([^):]+)\)", prose)]
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [path for path, _ in targets if not path.exists()] == []
    assert [(path, at) for path, at in targets if at and at not in anchors_in(path)] == []


def anchors_in(page):
    text = FENCED.sub("", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_api_page_has_every_public_name_and_setting():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    methods = [*vars(rudatune.LocalTuner), *vars(rudatune.TunableSet)]
    names = [*rudatune.__all__, *rudatune.testing.__all__, *SettingsArguments.__annotations__]
    names += [name for name in methods if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []


@pytest.mark.slow
def test_the_softmax_example_tunes_once(tmp_path):
    example = ROOT / "examples" / "softmax.py"
    assert run_python(tmp_path, example).endswith("2 keys tuned, 0 loaded from the store\n")
    assert run_python(tmp_path, example).endswith("0 keys tuned, 2 loaded from the store\n")

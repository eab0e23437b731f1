import io
import re
import sys
from pathlib import Path

import pytest

import rudatune
from rudatune.cli.program import COMMANDS, main
from rudatune.cli.terminal import progress
from tests.cli.running import ROOT, TOYLIB, python, record_toy_misses
from tests.scripted import Lab


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(cli, command):
    ran = cli(command, "--help")
    assert ran.status == 0 and f"usage: rudatune {command}" in ran.out
    assert command in cli("--help").out


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_names_every_option(cli, command):
    pages = ["emulator.md"] if command == "emulate" else ["cli.md", "fleets.md"]
    manual = "".join((ROOT / "docs" / page).read_text() for page in pages)
    first_spellings = re.findall(r"^  (--[a-z0-9-]+)", cli(command, "--help").out, re.M)
    assert [option for option in first_spellings if option not in manual] == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tunes", "invalid choice: 'tunes'"),
        ("tune", "SOURCE"),
        ("tune resnet51", "neither a file nor a network (resnet50)"),
        ("tune resnet50 --op sideways", "expected forward, dgrad, wgrad, matmul"),
        ("tune resnet50 --op matmul", "the problems are for forward, dgrad, wgrad"),
        ("tune resnet50 --dtype int8", "expected float32"),
        ("tune resnet50 --batch 0", "--batch"),
        ("tune resnet50 --batch -3", "--batch"),
        ("tune resnet50 --budget nan", "budget must be"),
        ("tune resnet50 --device tpu", "unknown device 'tpu'"),
        ("tune resnet50 --only conv9", "no name holds conv9"),
        ("tune resnet50 --max-multiply-adds 10", "leaves nothing"),
        ("tune resnet50 --ray nowhere", "HOST:PORT"),
        ("tune .", "Is a directory"),
        ("bench resnet50 --against numpy", "only matrix products"),
        ("bench resnet50 --against jax", "invalid choice"),
        ("show --store postgres://me:hunter2@localhost", "store must be"),
        ("import absent.json", "absent.json: No such file"),
        ("diff absent.json", "absent.json: No such file"),
        ("report .", "Is a directory"),
    ],
)
def test_bad_input_is_one_line_that_names_the_cause(cli, line, cause):
    refusal = cli(*line.split()).refusal
    assert cause in refusal and "hunter2" not in refusal


def test_a_bad_variable_is_named(cli, monkeypatch):
    monkeypatch.setenv("RUDATUNE_PRESET", "quick")
    assert "RUDATUNE_PRESET" in cli("tune", "resnet50").refusal


def test_a_password_in_a_misplaced_url_is_not_echoed(cli):
    assert "hunter2" not in cli("tune", "redis://:hunter2@localhost").refusal


def test_with_no_command_it_lists_them(cli):
    ran = cli()
    assert ran.status == 2 and "bench" in ran.err


def test_looking_at_results_loads_no_compiler():
    ran = python("-X", "importtime", "-m", "rudatune", "show")
    assert ran.out == "No decisions are stored.\n"
    assert not re.search(r"\| +(numba|torch|ray|redis)$", ran.err, re.M)


@pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux")
def test_emulate_runs_a_script_with_its_arguments_and_status():
    pytest.importorskip("numba_cuda")
    Path("job.py").write_text(
        "import sys, rudatune\nprint(rudatune.get_device('cuda').arch, sys.argv[1:])\nsys.exit(3)"
    )
    ran = python("-m", "rudatune", "emulate", "--arch", "sm_80", "job.py", "--json")
    assert (ran.status, ran.out) == (3, "sm_80 ['--json']\n")


def test_a_terminal_gets_a_bar_in_which_names_are_text(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "160")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress("tuning", 2) as advance:
        advance("[/bold]\x1b]0;title")
    assert "1/2" in terminal.getvalue() and r"[/bold]\x1b]0;title" in terminal.getvalue()


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_closed_stream_is_no_error(cli, monkeypatch, stream):
    with monkeypatch.context() as patch:
        patch.setattr(sys, stream, None)
        assert main(["tune", record_toy_misses([1]), *TOYLIB]) == 0
        getattr(sys, stream).close()


def test_a_report_on_the_standard_output_is_in_utf_8_whatever_the_locale(monkeypatch):
    lab = Lab("café")
    lab.tune(lab.set_of(a=1))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), "cp1252"))
    assert main(["report", "-"]) == 0 and "café" in output.getvalue().decode()


def test_the_version_is_the_changelogs_first(cli):
    changes = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert changes.split("\n## ")[1].split()[0] == rudatune.__version__
    assert cli("--version").out == f"rudatune {rudatune.__version__}\n"

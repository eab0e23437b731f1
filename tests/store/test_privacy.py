"""The cache folder and recordings are private, unless their user has made them otherwise."""

import os

import pytest

from rudatune import configure
from rudatune.kernels.code_cache import write_code
from tests.scripted import Lab, ramp

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs file modes")


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0o002)
    yield
    os.umask(before)


def mode_of(path):
    return path.stat().st_mode & 0o777


def tune(folder):
    with configure(cache_dir=folder):
        (lab := Lab()).execute(lab.set_of(a=1, b=2))


def pin(folder):
    with configure(cache_dir=folder):
        (lab := Lab()).tuner.pin(lab.device, lab.set_of(a=1), (ramp(),), "a")


def compile_a_kernel(folder):
    write_code(folder / "kernels" / "cpu" / "one.routine", b"code")


@pytest.mark.parametrize("first_use", [tune, pin, compile_a_kernel])
def test_a_new_cache_folder_is_private_and_an_existing_one_can_be_shared(first_use, tmp_path):
    first_use(new := tmp_path / "deep" / "new")
    (shared := tmp_path / "shared").mkdir()
    first_use(shared)
    assert mode_of(new) == 0o700
    assert {mode_of(path) for path in [shared, *shared.rglob("*")] if path.is_dir()} == {0o775}


def test_a_new_recording_is_private_and_an_existing_one_keeps_its_mode(tmp_path):
    (shared := tmp_path / "shared.jsonl").touch()
    for path in shared, tmp_path / "new.jsonl":
        (lab := Lab(mode="off", record=path)).execute(lab.set_of(a=1))
        assert path.read_text()
    assert (mode_of(shared), mode_of(tmp_path / "new.jsonl")) == (0o664, 0o600)

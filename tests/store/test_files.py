"""The store cannot hurt."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from rudatune import TunableSet, configure
from rudatune.testing import FakeDevice
from tests.scripted import Lab, ramp, stored_files


def tunings(sizes=(8,), **options):
    """How many a new process makes. It must answer rightly, with the winner."""
    lab = Lab(**options)
    tunables = lab.set_of(TunableSet(len), a=2, b=1)
    for size in sizes:
        assert lab.execute(tunables, ramp(size)).tolist() == (2 * ramp(size)).tolist()
        assert lab.calls[-1] == "b"
    return lab.tuner.stats.tunings


def changed(**fields):
    return lambda data: json.dumps(json.loads(data) | fields).encode()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b"\xff\xfe" + data,
        lambda data: b"[1, 2]",
        lambda data: b"null",
        lambda data: b'{"winner": "a"}',
        lambda data: b"[" * 100_000,
        changed(ranking="b"),
        changed(ranking=[["b"]]),
        changed(trials=[{"name": "b", "status": "ok", "seconds": "fast"}]),
        changed(key=9),
    ],
)
def test_a_damaged_file_costs_one_warning_and_is_mended(damage, cache_dir, warned):
    tunings()
    (path,) = stored_files(cache_dir)
    path.write_bytes(damage(path.read_bytes()))
    assert (tunings(), tunings(), len(warned())) == (1, 0, 1)


def test_a_later_format_is_left_alone(cache_dir, warned):
    tunings()
    (path,) = stored_files(cache_dir)
    path.write_bytes(later := changed(format=2)(path.read_bytes()))
    assert (tunings((8, 8)), len(warned())) == (1, 1)
    Lab().tuner.clear()
    assert path.read_bytes() == later


def test_under_a_regular_file_each_key_is_tuned_once_with_one_warning(tmp_path, warned):
    (tmp_path / "file").touch()
    with configure(cache_dir=tmp_path / "file" / "cache"):
        assert tunings((1, 2, 1, 2)) == 2
    assert ["RUDATUNE_CACHE_DIR" in message for message in warned()] == [True]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_costs_one_warning_and_leaves_no_part(
    code, cache_dir, warned, monkeypatch
):
    def write_a_part(path, data):
        path.write_text("{")
        raise OSError(code, "no")

    tunings((3,))
    monkeypatch.setattr(Path, "write_bytes", write_a_part)
    assert (tunings((1, 2, 3, 1, 2)), len(warned())) == (2, 1)
    assert len([p for p in (cache_dir / "decisions").rglob("*") if p.is_file()]) == 1


def test_odd_names_and_versions_stay_inside_the_folder_and_never_collide(tmp_path):
    names = [
        "../../up",
        "/abs",
        "a/b",
        "a_b",
        "a b",
        "A b",
        "..",
        ".",
        "x" * 300,
        "名前",
        "\0",
        "*",
    ]
    folder = tmp_path / "deep" / "er" / "cache"
    with configure(cache_dir=folder):
        for expected in (1, 0):
            for name in names:
                assert tunings(name=name) == tunings(version=name) == expected
    assert all(folder in path.parents for path in tmp_path.rglob("*") if path.is_file())
    assert len({str(path).lower() for path in stored_files(folder)}) == 2 * len(names)


def test_a_key_leaves_one_file_and_no_lock(cache_dir):
    tunings(range(1, 6))
    suffixes = [path.suffix for path in cache_dir.rglob("*") if path.is_file()]
    assert sorted(suffixes) == [".json"] * 5 + [".lock"]  # the device's


def test_a_look_up_opens_one_file_and_lists_no_folder(monkeypatch):
    tunings(range(1, 6))
    read, real = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or real(path))
    with monkeypatch.context() as patch:
        patch.delattr("os.scandir")
        patch.delattr("os.listdir")
        assert tunings((3,)) == 0
    assert len(read) == 1


def test_an_export_raises_and_keeps_its_file_if_the_store_cannot_be_read(tmp_path, monkeypatch):
    def fail(path):
        raise OSError(errno.EIO, "Input/output error")

    tunings((1, 2))
    Lab().tuner.export(path := tmp_path / "tuned.json")
    before = path.read_text()
    for method in "read_bytes", "iterdir":
        with monkeypatch.context() as patch, pytest.raises(OSError, match="was not written"):
            patch.setattr(Path, method, fail)
            Lab().tuner.export(path)
    assert path.read_text() == before


def test_a_damaged_record_stops_only_an_export_that_would_lose_it(tmp_path, cache_dir, cli):
    tunings((1, 2))
    Lab().tuner.export("tuned.json")
    stored_files(cache_dir)[0].write_text("{")
    with pytest.raises(OSError, match="is damaged"):
        Lab().tuner.export("tuned.json", replace=True)
    assert cli("export", "tuned.json", "--replace").status == 2
    assert cli("export", "tuned.json").status == cli("export", "new.json").status == 0


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_an_export_keeps_its_files_mode(tmp_path, mode):
    tunings()
    (path := tmp_path / "tuned.json").touch()
    path.chmod(mode)
    Lab().tuner.export(path)
    assert path.stat().st_mode & 0o777 == mode and path.read_text()


def test_clearing_one_key_reads_only_its_records_and_those_not_yet_indexed(cache_dir, monkeypatch):
    tunings(range(1, 11))
    shutil.rmtree(cache_dir / "keys")  # as the first release left it
    tunings(range(11, 21))
    tunings((3, 13), device=FakeDevice("other"))
    read, real = set(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.add(path) or real(path))
    for key, reads in (3, 11), (13, 2):
        read.clear()
        Lab().tuner.clear(key=key)
        assert len(read) == reads
    assert len(stored_files(cache_dir)) == 18


def test_a_pin_made_during_a_tuning_stands():
    def pins(x):
        other.tuner.pin(other.device, tunables, (x,), "a")
        return x * 2

    lab, other = Lab(), Lab()
    tunables = lab.set_of(a=2, b=(1, pins))
    assert lab.tune(tunables).winner == Lab().lookup(tunables).winner == "a"


def test_a_replace_waits_for_a_reader_as_on_windows(monkeypatch, warned):
    refusals, real = [PermissionError(errno.EACCES, "Access is denied")] * 3, Path.replace

    def replace(path, target):
        if refusals:
            raise refusals.pop()
        return real(path, target)

    monkeypatch.setattr(Path, "replace", replace)
    assert (tunings(), tunings(), refusals, warned()) == (1, 0, [], [])


@pytest.mark.skipif(os.name != "posix", reason="only there can a folder be opened")
def test_a_name_that_nfs_remembers_as_missing_is_found(cache_dir, monkeypatch):
    def hiding(real):
        def call(path, *args, **options):
            return real(f"{path}.hidden" if str(path) in hidden else path, *args, **options)

        return call

    def opening(path, *args):
        if Path(path) == decision.parent:
            hidden.clear()
        return real_open(path, *args)

    tunings()
    (decision,) = stored_files(cache_dir)
    hidden, real_open = {str(decision)}, os.open
    for name, function in ("stat", hiding(os.stat)), ("access", hiding(os.access)):
        monkeypatch.setattr(os, name, function)
    monkeypatch.setattr(os, "open", opening)
    assert tunings() == 0 and not hidden

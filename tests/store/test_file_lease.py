"""Locks in the cache folder, among real processes."""

import errno
import sys
from pathlib import Path

import pytest

from rudatune.store import file_lease
from rudatune.store.files import FileStore
from tests.scripted import Lab, wait_until

fcntl = pytest.importorskip("fcntl")

HOLDER = """
    import errno, fcntl, os, pathlib, platform, socket, sys
    platform.node = socket.gethostname = lambda: "another-container"

    def no_flock(*_):
        raise OSError(int(sys.argv[1]), "no flock")

    if int(sys.argv[1]):
        fcntl.flock = no_flock
    from rudatune.store import file_lease, files
    file_lease.MARKER_LIFE_SECONDS = 1.0
    lease = files.FileStore(pathlib.Path(os.environ["RUDATUNE_CACHE_DIR"])).device_lease("cpu")
    print(lease.acquire(), flush=True)
    sys.stdin.read()
"""


def holder(scripts, code=0):
    process = scripts.start(HOLDER, code)
    assert process.stdout.readline() == "True\n"
    return process


@pytest.mark.skipif(sys.platform != "linux", reason="containers are Linux's")
def test_containers_that_share_a_folder_share_a_devices_lock(scripts, cache_dir):
    holder(scripts)
    assert not FileStore(cache_dir).device_lease("cpu").acquire()


@pytest.mark.skipif(sys.platform != "linux", reason="the holder has another host name")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_holder_excludes_others_until_it_is_killed(
    scripts, cache_dir, monkeypatch, code
):
    def no_flock(*_):
        raise OSError(code, "no flock")

    monkeypatch.setattr(fcntl, "flock", no_flock)
    monkeypatch.setattr(file_lease, "MARKER_LIFE_SECONDS", 1.0)
    process, lease = holder(scripts, code), FileStore(cache_dir).device_lease("cpu")
    assert not lease.acquire()
    process.kill()
    wait_until(lease.acquire)
    lease.release()
    assert not list(cache_dir.rglob("*.marker"))


def test_lock_files_that_nobody_holds_are_swept(scripts, cache_dir):
    holder(scripts)
    (held,) = (cache_dir / "locks").iterdir()
    for number in range(20):
        Path(cache_dir, "locks", f"{number}.lock").touch()
    lab = Lab()
    lab.tune(lab.set_of(a=1))
    assert held.exists() and len(list((cache_dir / "locks").iterdir())) == 2

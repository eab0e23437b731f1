"""An interrupt at any moment of taking or releasing a tuning's locks leaves none held."""

import itertools
import sys
import threading

import pytest

from rudatune import TunableSet
from rudatune.locking import device_lock, tuning_lock
from rudatune.locking.tuning_lock import TuningLock
from rudatune.settings import resolve
from rudatune.store.choose import open_store
from tests.scripted import Lab, ramp
from tests.store.conftest import server  # noqa: F401

pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning"
)


def is_interrupted(action, moment, error):
    """Raises `error` at that function entry or return from C, which is where handlers run."""
    moments, raised = itertools.count(), []

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(moments) == moment:
            raised.append(error())  # kept, with its frames, as a notebook keeps the last error
            raise raised[0]

    try:
        sys.setprofile(profile)
        action()
        sys.setprofile(None)
    except error:
        pass
    return raised


def is_free_for_another_thread(request, store):
    lock, taken = [], []

    def attempt():
        lock.append(TuningLock(request, store))
        taken.append(lock[0].releasing_after(lock[0].acquire))

    (thread := threading.Thread(target=attempt, daemon=True)).start()
    thread.join(30)
    return taken == [True]


def check_every_moment(error, step):
    lab, store = Lab(), open_store(resolve())
    request = lab.tuner._request(lab.device, lab.set_of(TunableSet(len), a=1), (ramp(),))
    assert is_free_for_another_thread(request, store)
    for moment in range(0, 100_000, step):
        lock = TuningLock(request, store)
        raised = is_interrupted(lambda: lock.releasing_after(lock.acquire), moment, error)  # noqa: B023
        assert not tuning_lock._held and not any(device_lock._holders.values()), moment
        assert is_free_for_another_thread(request, store), moment
        if not raised:
            break
    return moment


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_no_file_stays_locked(error):
    assert check_every_moment(error, 1) > 100


@pytest.mark.slow
@pytest.mark.usefixtures("server")
def test_no_lease_stays_on_the_server():
    assert check_every_moment(KeyboardInterrupt, 3) > 100


@pytest.mark.parametrize("entry", ["execute", "tune"])
def test_a_call_that_is_interrupted_as_it_releases_still_releases(entry, monkeypatch):
    interrupts, real = [KeyboardInterrupt], TuningLock.release

    def release(lock):
        if interrupts:
            raise interrupts.pop()
        real(lock)

    lab = Lab()
    monkeypatch.setattr(TuningLock, "release", release)
    with pytest.raises(KeyboardInterrupt):
        getattr(lab, entry)(lab.set_of(a=2, b=1))
    assert not tuning_lock._held

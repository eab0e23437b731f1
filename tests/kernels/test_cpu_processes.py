"""The CPU kernels across threads and processes, and their cache of compiled code."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import rudatune
from rudatune.kernels import code_cache
from rudatune.kernels.code_cache import read_code, write_code
from rudatune.kernels.cpu import blas
from rudatune.kernels.cpu.parallel import threads
from rudatune.ops import conv_forward

CONVOLVE = """
    import logging, os, sys
    import numpy as np
    import rudatune
    from rudatune.ops import ConvOptions, conv_dgrad

    def convolve():
        grad, weights = np.ones((8, 40, 40, 64), np.float32), np.ones((64, 1, 1, 64), np.float32)
        with rudatune.configure(mode="off", threads=2):
            return (conv_dgrad(grad, weights, grad.shape) == 64).all()
"""
COUNT_COMPILES = f"""{CONVOLVE}
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("rudatune").addHandler(handler)
    logging.getLogger("rudatune").setLevel(logging.DEBUG)
    assert convolve()
    print(sum(line.startswith("compiling") for line in lines))
"""


@pytest.mark.slow
def test_a_second_process_compiles_only_what_is_damaged(scripts, cache_dir):
    assert int(scripts.run(COUNT_COMPILES)) >= 2
    assert scripts.run(COUNT_COMPILES) == "0"
    damaged = next(cache_dir.rglob("*.routine"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert scripts.run(COUNT_COMPILES) == "1"


@pytest.mark.slow
def test_a_first_call_works_with_no_writable_cache(scripts, tmp_path):
    (tmp_path / "file").write_text("")
    nowhere = str(tmp_path / "file" / "cache")
    env = {"RUDATUNE_CACHE_DIR": nowhere, "NUMBA_CACHE_DIR": nowhere, "HOME": nowhere}
    assert scripts.run(f"{CONVOLVE}\n    print(convolve())", env=env) == "True"


def test_threaded_kernels_work_after_a_fork_from_threads_and_at_exit(scripts, warm_kernels):
    source = f"""{CONVOLVE}
    import atexit
    from concurrent.futures import ThreadPoolExecutor

    assert convolve()
    if os.fork() == 0:
        os._exit(0 if convolve() else 1)
    with ThreadPoolExecutor(4) as pool, rudatune.configure(mode="off"):
        print(os.wait()[1], all(pool.map(lambda _: convolve(), range(8))))
    atexit.register(lambda: print(convolve()))
    """
    assert scripts.run(source).split() == ["0", "True", "True"]


def threaded_product():
    """A call on four threads, and the array that it fills with 128."""
    x, weights = np.ones((4, 32, 32, 128), np.float32), np.ones((64, 1, 1, 128), np.float32)
    out = np.zeros((4, 32, 32, 64), np.float32)
    return lambda: conv_forward(x, weights, out=out, algorithm="implicit_gemm"), out


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="it needs POSIX signals")
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_an_interrupted_caller_waits_for_its_workers(error, warm_kernels):
    call, out = threaded_product()
    is_armed, interrupts, stop = False, 0, threading.Event()

    def handler(*_):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise error

    def send():
        while not stop.wait(0.0003):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before, sender = signal.signal(signal.SIGUSR1, handler), threading.Thread(target=send)
    with rudatune.configure(threads=4):
        call()
        sender.start()
        try:
            while interrupts < 40:
                out[...] = 0
                try:
                    is_armed = True
                    call()
                    is_armed = False
                except error:
                    interrupts += 1
                assert out.min() == out.max()  # it had not begun, or it has ended
        finally:
            is_armed = False
            stop.set()
            sender.join()
            signal.signal(signal.SIGUSR1, before)


def test_callers_get_whole_results_when_no_more_threads_can_start(warm_kernels, monkeypatch):
    def is_whole(_):
        call, out = threaded_product()
        call()
        return (out == 128).all()

    with rudatune.configure(threads=2):
        assert is_whole(0)
    monkeypatch.setattr(threads, "_start_thread", lambda *_: -1)
    workers = threads.pool_size.value
    with rudatune.configure(threads=workers + 3), ThreadPoolExecutor(3) as callers:
        assert all(callers.map(is_whole, range(30)))
    assert threads.pool_size.value == workers > 0


def test_blas_gets_its_threads_back_after_overlapping_calls():
    def counts():
        return [each.num_threads for each in blas._libraries()]

    first, second = blas._limited(1), blas._limited(1)
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        before = counts()
        one.submit(first.__enter__).result()
        other.submit(second.__enter__).result()
        one.submit(first.__exit__, None, None, None).result()
        assert set(other.submit(counts).result()) <= {1}
        other.submit(second.__exit__, None, None, None).result()
        assert counts() == before
        with threadpoolctl.threadpool_limits(1, "blas"):  # the program is in control again
            assert set(counts()) <= {1}


@pytest.mark.slow
@pytest.mark.parametrize("busy_in", ["compile_extra", "resolve_name"])
def test_a_child_forked_during_a_compile_or_an_import_works(scripts, busy_in):
    source = f"""{CONVOLVE}
    import signal, threading, time, traceback

    first = threading.Thread(target=convolve)
    first.start()
    while frame := sys._current_frames().get(first.ident):
        if any(each.f_code.co_name == {busy_in!r} for each, _ in traceback.walk_stack(frame)):
            break
        time.sleep(0.001)
    if os.fork() == 0:
        signal.alarm(280)
        os._exit(0 if convolve() else 1)
    print(bool(frame), os.wait()[1])
    """
    assert scripts.run(source) == "True 0"


@pytest.mark.skipif(code_cache.USER is None, reason="files have no POSIX owner")
def test_code_is_read_only_from_a_file_that_no_other_user_could_write(tmp_path, monkeypatch):
    path = tmp_path / "code"
    write_code(path, b"machine code")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "code").symlink_to(path)
    assert read_code(tmp_path / "links" / "code") is None
    assert read_code(path.rename(tmp_path / "other code")) is None
    write_code(path, b"machine code")
    with monkeypatch.context() as patch:
        patch.setattr(code_cache, "USER", code_cache.USER + 1)
        assert read_code(path) is None
    assert read_code(path) == b"machine code"
    path.chmod(0o664)
    assert read_code(path) is None


def test_code_is_read_back_only_if_it_is_whole(tmp_path):
    path = tmp_path / "new folder" / "code"
    assert read_code(path) is None
    write_code(path, b"machine code")
    assert read_code(path) == b"machine code"
    assert list(path.parent.iterdir()) == [path]
    path.write_bytes(path.read_bytes()[:-1])
    assert read_code(path) is None

"""The CPU kernels across threads and processes, and their cache of compiled code."""

import threading

import pytest

from rudatune.kernels.code_cache import read_code, write_code
from rudatune.kernels.cpu.parallel.threads import run_in_parallel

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


def test_an_interrupted_caller_waits_for_its_helpers():
    caller, started, interrupted, finished = (
        threading.current_thread(),
        *(threading.Event() for _ in range(3)),
    )

    def work():
        if threading.current_thread() is caller:
            assert started.wait(30)
            threading.Timer(0.05, interrupted.set).start()
            raise KeyboardInterrupt
        started.set()
        interrupted.wait(30)
        finished.set()

    with pytest.raises(KeyboardInterrupt):
        run_in_parallel(work, 2)
    assert finished.is_set()


def test_code_is_read_back_only_if_it_is_whole(tmp_path):
    path = tmp_path / "new folder" / "code"
    assert read_code(path) is None
    write_code(path, b"machine code")
    assert read_code(path) == b"machine code"
    assert list(path.parent.iterdir()) == [path]
    path.write_bytes(path.read_bytes()[:-1])
    assert read_code(path) is None

"""A child that is forked while another thread makes its first tuned call can make its own."""

import os

import pytest

FORKING = """
import os, signal, sys, threading, time
import numpy as np
import rudatune

@rudatune.tuned
def total(x):
    return x.sum()

total.candidate(lambda x: x[::-1].sum(), name="backwards")

class SlowImport:  # NumPy imports this module when a tuning first saves the generator's state
    def find_spec(self, name, path, target):
        if name == "numpy.random" and not started.is_set():
            started.set()
            time.sleep(0.3)
            sys.modules["logging"].getLogger("as many modules do")

started = threading.Event()
sys.meta_path.insert(0, SlowImport())
threading.Thread(target=total, args=(np.ones(8),)).start()
assert started.wait(60)
signal.alarm(25)  # sooner than the fork would give up waiting
if os.fork() == 0:
    signal.alarm(30)
    os._exit(int(total(np.ones(99))))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_fork_waits_for_an_import_that_a_tuned_call_began(scripts):
    assert scripts.run(FORKING) == "99"

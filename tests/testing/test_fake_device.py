import time

import pytest

from rudatune import Device
from rudatune.testing import FakeDevice
from tests.scripted import Lab


def test_now_is_the_total_spent():
    device = FakeDevice("model")
    device.spend(1)
    device.spend(0.5)
    assert (device.now, device.name, isinstance(device, Device)) == (1.5, "model", True)
    with pytest.raises(ValueError, match="0 or more"):
        device.spend(-1)


def test_samples_and_budgets_read_the_scripted_clock_alone():
    lab = Lab(budget=0.001)
    sleepy = lambda x: time.sleep(0.002) or x * 2  # noqa: E731
    decision = lab.tune(lab.set_of(a=0.02, sleepy=(0.01, sleepy), c=0.03))
    assert (decision.winner, decision.finished) == ("sleepy", True)

"""Tools for testing sets of candidates, and code that tunes."""

from rudatune.testing.candidates import each_candidate
from rudatune.testing.fake_device import FakeDevice

__all__ = ["FakeDevice", "each_candidate"]

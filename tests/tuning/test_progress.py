import pytest

from tests.scripted import Lab


@pytest.mark.parametrize(("ms", "warnings"), [(500, 0), (8_000, 1), (100_000, 1)])
def test_a_tuning_that_holds_a_call_for_over_30_s_says_so_once(ms, warnings, warned):
    lab = Lab()
    lab.execute(lab.set_of(a=2 * ms, b=ms))
    assert (lab.tuner.stats.seconds > 30) == bool(warnings)
    assert ["has held up its call" in message for message in warned()] == [True] * warnings

import pytest

from pdsim.core.timings import TransportTimings, WriteTiming

pytestmark = pytest.mark.real


def test_a_write_is_charged_with_the_excess_of_the_steps_that_it_met():
    from pdsim_backends.calibration.transfers import with_card_time

    timings = TransportTimings(0, [WriteTiming(1, 1, 1)] * 2)
    steps = [(0, 1), (1, 2.25), (3, 4), (4, 5.5), (5.5, 7)]
    charged = with_card_time(timings, [(1.5, 2), (5, 6)], steps)
    assert [write.card_ms for write in charged.writes] == [250, 1000]

from pdsim_backends.launch.merge import Merge

from pdsim.core.events import Reached


def released(merge, now_ns):
    return [(at_ns, node) for at_ns, node, _ in merge.release(merge.complete_until_ns(now_ns))]


def test_an_event_waits_for_every_source_that_might_have_an_earlier_one():
    merge = Merge()
    merge.add(50, 1, Reached("a"))
    merge.promise(1, 60)
    merge.promise(2, 10)
    assert released(merge, 100) == []
    merge.add(20, 2, Reached("b"))
    merge.promise(2, 70)
    assert released(merge, 100) == [(20, 2), (50, 1)]


def test_a_silent_source_holds_nothing_up_for_long_and_time_never_goes_back():
    merge = Merge()
    merge.promise(2, 0)
    merge.add(50, 1, Reached("a"))
    assert released(merge, 60 * 10**9) == [(50, 1)]
    merge.add(20, 2, Reached("late"))
    assert released(merge, 60 * 10**9) == [(50, 2)]

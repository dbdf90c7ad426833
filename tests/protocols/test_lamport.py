import pytest

from tests.protocols.cases import check, verdict

SC = {"memory_model": "sc", "tearing": "none"}
CHANGING = [2, 1, 1, 2]


def findings(**keys):
    return {verdict(**keys, ignore=[other]) for other in ("deadlock", "corruption")} - {"ok"}


@pytest.mark.parametrize(
    ("ranks", "memory"), [(2, SC), (2, {}), pytest.param(3, SC, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, set()),
        ({"calls": CHANGING}, set()),
        ({"calls": CHANGING, "clear_extent": "current"}, {"corruption"}),
        ({"buffers": 2}, {"deadlock"}),
        ({"buffers": 2, "clear": "same-call", "calls": CHANGING}, set()),
        ({"buffers": 1, "calls": [1, 1]}, {"deadlock", "corruption"}),
        ({"buffers": 1, "calls": [1, 1], "clear": "same-call"}, {"deadlock", "corruption"}),
        ({"init": ["fill", "barrier"]}, {"deadlock"}),
        ({"init": ["fill", "device_sync"]}, {"deadlock"}),
        ({"init": ["fill", "blocking_copy", "barrier"]}, set()),
        ({"init": ["fill", "barrier", "device_sync"]}, {"deadlock"}),
    ],
    # A set prints in an order of its process's own, and pytest's workers must agree on each id.
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_rotation_and_creation(keys, expected, ranks, memory):
    assert findings(**keys, **memory, ranks=ranks) == expected


def test_leftovers_are_summed_by_the_fourth_call():
    assert "call 3: wrong sum" in check(calls=CHANGING, clear_extent="current").finding.summary


def test_a_missing_sync_hangs_the_first_call_because_the_fill_erases_a_push():
    finding = check(init=["fill", "barrier"], calls=[1]).finding
    assert "call 0: poll" in finding.summary
    assert "(call 0: push to rank 1, buffer 0), then by rank 1 (fill)" in finding.details[0]


def test_a_fill_on_another_stream_gives_a_wrong_sum_that_a_blocking_copy_cannot_mask():
    keys = {"fill_stream": 1, "calls": [1]}
    assert verdict(**keys) == "ok"
    assert verdict(**keys, init=["fill", "blocking_copy", "barrier"]) == "corruption"


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("poll", ["word", "element"])
@pytest.mark.parametrize("fill", ["word", "element", "half", "none", "garbage"])
def test_fill_and_poll(fill, poll, dtype):
    """Only a fill whose words have no sentinel for the poll to see is wrong."""
    keys = {"fill": "none", "allocator": "dirty"} if fill == "garbage" else {"fill": fill}
    fills_halves = fill == "half" or (fill == "element" and dtype != "fp32")
    polls_halves = poll == "element" and dtype != "fp32"
    wrong = fill in ("none", "garbage") or (fills_halves and not polls_halves)
    assert verdict(**keys, poll=poll, dtype=dtype) == ("corruption" if wrong else "ok")


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"sanitize": False}, "ok"),
        ({"sanitize": False, "inputs": "positive-zeros"}, "ok"),
        ({"sanitize": False, "inputs": "signed-zeros"}, "deadlock"),
        ({"inputs": "signed-zeros", "algorithm": "lamport-two-shot"}, "ok"),
        ({"inputs": "signed-zeros", "sentinel": "positive-zero"}, "ok"),
        ({"inputs": "positive-zeros", "compare": "float"}, "deadlock"),
        ({"inputs": "subnormals", "compare": "signbit"}, "ok"),
        ({"inputs": "subnormals", "compare": "signbit", "fast_math": True}, "deadlock"),
        ({"inputs": "subnormals", "fast_math": True}, "ok"),
    ],
    ids=str,
)
def test_values_that_resemble_the_sentinel(keys, expected, dtype):
    assert verdict(**keys, dtype=dtype, calls=[1]) == expected


def test_polling_one_word_is_wrong_only_if_packets_tear():
    assert verdict(poll="first-word") == "corruption"
    assert verdict(poll="first-word", tearing="none") == "ok"


@pytest.mark.parametrize("multicast", [False, True])
def test_algorithms_alternate_only_if_the_clear_follows_the_recorded_stages(multicast):
    calls = [{"algorithm": "lamport-two-shot"}, 1, 1, {"algorithm": "lamport-two-shot"}]
    keys = {"calls": calls, "multicast": multicast, "ranks": 3}
    assert verdict(**keys) == "ok"
    assert verdict(**keys, clear_extent="current") == "corruption"


def test_blocks_share_a_call_and_the_grid_may_change():
    assert verdict(calls=[{"packets": 2, "blocks": 2}, 1, {"blocks": 2}, 2]) == "ok"

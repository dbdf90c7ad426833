import pytest

from pdsim.core.errors import InputError
from tests.protocols.cases import check, verdict

RESTORED = [1, "checkpoint", "restore", 1]


@pytest.mark.parametrize(
    ("algorithm", "left_out", "expected"),
    [
        ("lamport-one-shot", None, "ok"),
        ("lamport-one-shot", "fill", "corruption"),
        ("lamport-one-shot", "device_sync", "deadlock"),
        ("phase-two-shot", None, "ok"),
        ("phase-two-shot", "reset_control", "corruption"),
    ],
)
def test_restore_repeats_creation_and_resets_the_control_words(algorithm, left_out, expected):
    steps = ["fill", "zero_flags", "reset_control", "device_sync", "barrier"]
    restore = [step for step in steps if step != left_out]
    assert verdict(algorithm=algorithm, calls=RESTORED, restore=restore) == expected


def test_a_repeated_checkpoint_or_restore_does_nothing():
    doubled = [1, "checkpoint", "checkpoint", "restore", "restore", 1]
    assert check(calls=doubled).states == check(calls=RESTORED).states


def test_a_graph_replay_bypasses_the_check_for_a_detached_workspace():
    assert verdict(calls=[{"graph": "g"}, "checkpoint", {"graph": "g"}]) == "crash"


def test_host_round_state_is_wrong_only_in_a_graph():
    assert verdict(round_state="host", calls=[2, 1, 1, 2]) == "ok"
    assert verdict(round_state="host", calls=[{"graph": "g"}] * 2) == "corruption"


def test_an_unchecked_message_can_leave_the_allocation():
    finding = check(calls=[1, 1, 2], workspace_packets=1, validate_size=False).finding
    assert (finding.verdict, finding.mechanism) == ("crash", "illegal address")


def test_a_multicast_query_hangs_only_if_some_ranks_raise():
    keys = {"multicast_query": "always", "ignore": ["crash"]}
    assert verdict(**keys, multicast_support=False) == "ok"
    assert verdict(**keys, multicast_support=[True, False]) == "deadlock"
    assert verdict(multicast="auto", multicast_support=[True, False]) == "ok"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"calls": [1, 3], "workspace_packets": 2}, "calls.1: .* larger than the workspace of 2"),
        ({"calls": [{"bytes": 24}]}, "24 bytes is misaligned"),
        ({"calls": [{"bytes": 16, "packets": 1}]}, "not both"),
        ({"multicast": True, "multicast_support": [True, False]}, "rank 1 does not support it"),
        ({"multicast_support": [True]}, "one for each of 2 ranks"),
        ({"calls": [{"algorithm": "flag-one-shot"}]}, "cannot share a workspace"),
        ({"calls": ["checkpoint", 1]}, "detached"),
        ({"calls": ["checkpoint"]}, "there is no call"),
        ({"calls": [{"graph": "g"}, {"graph": "g", "packets": 2}]}, "captured with another size"),
        ({"ranks": 4, "world_size": 2}, "less than ranks"),
        ({"ranks": 64, "calls": [4096]}, "MiB of modelled memory"),
        ({"kind": "window", "steps": [{"all_reduce": "x"}]}, "not allocated"),
        ({"kind": "window", "steps": [{"allocate": "x", "packets": [1]}]}, "one for each"),
        ({"kind": "window", "steps": [{}]}, "either `allocate` or `all_reduce`"),
        ({"kind": "protocol"}, "file.py:ClassName"),
    ],
    ids=str,
)
def test_impossible_keys_are_refused_with_the_cause(keys, cause):
    with pytest.raises(InputError, match=cause):
        check(**keys)

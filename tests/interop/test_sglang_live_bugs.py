"""The bugs that are live in the newest SGLang. Each has a control, and a fix that makes it pass."""

import pytest

import pdsim
from tests.interop.releases import CURRENT, PYTHONS, needs_current, with_statements

pytestmark = [pytest.mark.interop, needs_current]

DECODE, PREFILL = "srt/disaggregation/decode.py", "srt/disaggregation/prefill.py"
MOONCAKE, COMMON = "srt/disaggregation/mooncake/conn.py", "srt/disaggregation/common/conn.py"

REJECT_WHAT_CANNOT_BE_ADMITTED = """
if pre_alloc_fill_len(req) + self.num_reserved_decode_tokens > self.max_total_num_tokens:
    prepare_abort(req, "no room for the reserve", status_code=HTTPStatus.BAD_REQUEST)
    self.request_retirer.retire_unadmitted(req)
    return True
"""
PROBE_ON_DEMAND = """
session = info.mooncake_session_id
if session in self.failed_sessions and self._send_probe(session) == 0:
    with self.session_lock:
        self._unblacklist_session(session)
"""
DROP_AN_UNKNOWN_ROOM = """
if notification.room not in self.request_status:
    self.transfer_infos.pop(notification.room, None)
    self.req_to_decode_prefix_len.pop(notification.room, None)
"""
REMEMBER_A_REJECTION = """
if is_unadmitted_reject(req):
    vars(self.kv_manager).setdefault("rejected_rooms", set()).add(req.bootstrap_room)
"""
ANSWER_FOR_A_REJECTION = """
if info.room in getattr(self, "rejected_rooms", ()):
    self.request_status[info.room] = KVPoll.Bootstrapping
    to = [(info.endpoint, info.dst_port)]
    self.conclude_failure(bootstrap_room=info.room, failure_reason="rejected", targets=to)
    del self.request_status[info.room]
    return
"""
# By scenario: the verdict, and the statements with which some functions are to begin.
BUGS = {
    "sglang-oversized-prompt": (
        "stall",
        [(DECODE, "_check_if_req_exceed_kv_capacity", REJECT_WHAT_CANNOT_BE_ADMITTED)],
    ),
    "sglang-late-write": (
        "corruption",
        [(DECODE, "_defer_release", "self.deferred_kv_release_timeout = float('inf')")],
    ),
    "sglang-stale-routes": (
        "stall",
        [(COMMON, "_setup_bootstrap_infos", "self.kv_mgr.connection_pool.clear()")],
    ),
    "sglang-denied-session": ("stall", [(MOONCAKE, "_on_transfer", PROBE_ON_DEMAND)]),
    "sglang-late-destinations": (
        "leak",
        [(MOONCAKE, "_on_abort_notification", DROP_AN_UNKNOWN_ROOM)],
    ),
    "sglang-prompt-too-long-for-prefill": (
        "stall",
        [
            (PREFILL, "add", REMEMBER_A_REJECTION),
            (MOONCAKE, "_on_transfer", ANSWER_FOR_A_REJECTION),
        ],
    ),
}
OVERRIDES = [f"scheduler={CURRENT}"]


def run(name, **options):
    return pdsim.run(
        name, OVERRIDES, backend="sglang", engine_python=PYTHONS[CURRENT], **options
    ).result


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if "late-w" in name else pytest.mark.slow) for name in BUGS],
)
def test_a_live_bug_is_confirmed_over_mooncake_beside_a_clean_control(name):
    confirmation = pdsim.confirm(name, OVERRIDES, engine_python=PYTHONS[CURRENT])
    assert (confirmation.status, confirmation.verdict) == ("confirmed", BUGS[name][0])
    assert confirmation.control_result.verdict == "ok"


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_a_live_bug_goes_with_its_fix(name, tmp_path):
    assert run(name, engine_path=str(with_statements(tmp_path, BUGS[name][1]))).verdict == "ok"


@pytest.mark.parametrize("name", ["sglang-room-leak", "sglang-retraction-deadlock"])
def test_a_bug_of_0_5_23_that_has_been_repaired_is_gone(name):
    assert run(name, transport="memory").verdict == "ok"


def test_a_write_into_freed_pages_is_found_though_nobody_reads_them():
    alone = "workload.script=[{input_tokens: 40, output_tokens: 4}]"
    options = {"backend": "sglang", "engine_python": PYTHONS[CURRENT], "transport": "memory"}
    finding = pdsim.run("sglang-late-write", [*OVERRIDES, alone], **options).result.finding
    assert finding.mechanism == "a write lands in pages that decode has freed"

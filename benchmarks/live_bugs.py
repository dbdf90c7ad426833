"""The bugs that are live in the newest engines, and whether a search finds them by itself.

`python -m benchmarks.live_bugs ENGINE --out DIR` searches the unmodified engine. With --explain, it
runs every counterexample in DIR under each fix in turn, and says which fix makes it go.
"""

import argparse
import ast
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pdsim_backends.engines.engine import unchanging_trees

import pdsim
from pdsim.backends.engines import set_up
from pdsim.core.findings import Finding
from pdsim.search.shrink import is_same_bug

Edit = tuple[str, str, str]  # a file, a function in it, and statements with which it is to begin


class Bug(NamedTuple):
    verdict: str
    fix: list[Edit]


DECODE, PREFILL = "srt/disaggregation/decode.py", "srt/disaggregation/prefill.py"
MOONCAKE, COMMON = "srt/disaggregation/mooncake/conn.py", "srt/disaggregation/common/conn.py"
NIXL_CONN = "srt/disaggregation/nixl/conn.py"
NIXL = "distributed/kv_transfer/kv_connector/v1/nixl/"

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
REMEMBER_THE_ROOM = 'vars(self.kv_manager).setdefault("rooms", set()).add(req.bootstrap_room)'
IGNORE_A_CLEARED_ROOM = """
if info.room in getattr(self, "rooms", ()) and info.room not in self.request_status:
    return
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
PAIR_LAYERS_BY_THE_STAGES_OFFSET = """
if n_src < n_dst and not (self.kv_args.kv_layer_ids or self.is_mla_backend):
    keys = [self.kv_args.prefill_start_layer + layer for layer in range(n_src // 2)]
    return keys + [n_dst // 2 + key for key in keys]
"""
READ_HEARTBEATS_FIRST = "self._expired_send_reqs.update(self._get_new_notifs())"
NOTE_AN_UNSENT_NOTIFICATION = """
if (request.kv_transfer_params or {}).get("do_remote_prefill"):
    self.steps_until = time.perf_counter() + 6
"""
STEP_UNTIL_IT_IS_SENT = "return time.perf_counter() < getattr(self, 'steps_until', 0)"

# By bundled scenario.
BUGS = {
    "sglang-oversized-prompt": Bug(
        "stall", [(DECODE, "_check_if_req_exceed_kv_capacity", REJECT_WHAT_CANNOT_BE_ADMITTED)]
    ),
    "sglang-late-write": Bug(
        "corruption",
        [(DECODE, "_defer_release", "self.deferred_kv_release_timeout = float('inf')")],
    ),
    "sglang-stale-routes": Bug(
        "stall", [(COMMON, "_setup_bootstrap_infos", "self.kv_mgr.connection_pool.clear()")]
    ),
    "sglang-denied-session": Bug("stall", [(MOONCAKE, "_on_transfer", PROBE_ON_DEMAND)]),
    "sglang-late-destinations": Bug(
        "leak",
        [(PREFILL, "add", REMEMBER_THE_ROOM), (MOONCAKE, "_on_transfer", IGNORE_A_CLEARED_ROOM)],
    ),
    "sglang-prompt-too-long-for-prefill": Bug(
        "stall",
        [
            (PREFILL, "add", REMEMBER_A_REJECTION),
            (MOONCAKE, "_on_transfer", ANSWER_FOR_A_REJECTION),
        ],
    ),
    "sglang-pipeline-over-nixl": Bug(
        "crash", [(NIXL_CONN, "_build_transfer_dst_indices", PAIR_LAYERS_BY_THE_STAGES_OFFSET)]
    ),
    "vllm-lease-outrun": Bug(
        "corruption", [(NIXL + "base_worker.py", "_step_housekeeping", READ_HEARTBEATS_FIRST)]
    ),
    "vllm-notification-stranded": Bug(
        "leak",
        [
            (NIXL + "pull_scheduler.py", "request_finished", NOTE_AN_UNSENT_NOTIFICATION),
            (NIXL + "base_scheduler.py", "has_pending_push_work", STEP_UNTIL_IT_IS_SENT),
        ],
    ),
}


def bugs_of(engine: str) -> dict[str, Bug]:
    return {name: bug for name, bug in BUGS.items() if name.startswith(f"{engine}-")}


def edited_tree(package: Path, folder: Path, edits: Iterable[Edit]) -> Path:
    """Links to an installed engine, but for the edited files."""
    folder.mkdir(exist_ok=True)
    (folder / package.name).symlink_to(package)
    for file, function, code in edits:
        path = folder / package.name
        for part in Path(file).parts:
            if path.is_symlink():
                children = [each for each in path.resolve().iterdir() if each.name != "__pycache__"]
                path.unlink()
                path.mkdir()
                for child in children:
                    (path / child.name).symlink_to(child)
            path /= part
        tree = ast.parse(path.read_text())
        [found] = [node for node in ast.walk(tree) if getattr(node, "name", "") == function]
        found.body[:0] = ast.parse(code).body
        path.unlink()  # or the installation would be written to
        path.write_text(ast.unparse(tree))
    return folder


def hunt(arguments: argparse.Namespace) -> None:
    with unchanging_trees():
        for seed in arguments.seeds:
            result = pdsim.fuzz(
                {"model": "toy"},
                arguments.set,
                backend=arguments.engine,
                examples=arguments.examples,
                keep_going=True,
                seed=seed,
                out=arguments.out / f"seed-{seed}",
            )
            print(f"seed {seed}: {result.executions} executions, {result.engine}", flush=True)
            for bug in result.findings:
                print(f"  at {bug.first_execution}, {bug.hits} times: {bug.finding.mechanism}")
            if result.interrupted:
                break


def explain(arguments: argparse.Namespace, package: Path) -> None:
    cases = sorted(arguments.out.glob("*/*-*.yaml"))

    def findings(tree: Path) -> list[Finding | None]:
        options = {"backend": arguments.engine, "transport": "memory", "engine_path": tree}
        with unchanging_trees():
            return [pdsim.run(case, **options).result.finding for case in cases]

    before, cures = findings(package.parent), {case: [] for case in cases}
    for name, bug in bugs_of(arguments.engine).items():
        with tempfile.TemporaryDirectory() as scratch:
            after = findings(edited_tree(package, Path(scratch), bug.fix))
        for case, old, new in zip(cases, before, after, strict=True):
            if old and not (new and is_same_bug(new, old)):
                cures[case].append(f"{name} (then {new.verdict if new else 'ok'})")
    for case, finding in zip(cases, before, strict=True):
        print(f"{case}: {finding and finding.mechanism}: {', '.join(cures[case]) or 'no fix'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("sglang", "vllm"))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--examples", type=int, default=5000, help="executions of each search")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--explain", action="store_true")
    arguments = parser.parse_args()
    package = Path(set_up(arguments.engine, print)["package_dir"])
    if arguments.explain:
        explain(arguments, package)
    else:
        hunt(arguments)


if __name__ == "__main__":
    main()

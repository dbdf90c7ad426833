"""An engine with queues of its own needs no change to the judge, the search or the reports."""

import csv
from dataclasses import replace as replace_field

import pytest
from msgspec.structs import replace

from pdsim.core import events
from pdsim.core.findings import Stuck
from pdsim.core.life_cycle import LifeCycle, Queue, Stage
from pdsim.core.messages import Abort, Generate, LegEnded
from pdsim.core.result import RunOptions
from pdsim.judge.judge import Judge
from pdsim.judge.tokens import placeholder_token
from pdsim.judge.view import WorldView
from pdsim.patches.load import load_parts
from pdsim.report.store import write_run
from pdsim.scenario.load import load_scenario
from pdsim.scenario.resolve import resolve
from pdsim.search.execution import executor_for
from pdsim.search.explore import Budget
from pdsim.search.serving_fuzz import fuzz_serving
from pdsim.sim.run import Driver
from pdsim.sim.world import World
from pdsim.workloads import open_workload

LIFE_CYCLE = LifeCycle(
    queues=tuple(
        queue
        for role in ("prefill", "decode")
        for queue in (
            Queue(f"{role}.lobby", "", (f"{role}.oven", f"{role}.gone"), is_entry=True),
            Queue(f"{role}.oven", "", (f"{role}.gone",), is_abortable=True),
            Queue(f"{role}.gone", ""),
        )
    ),
    stages=(Stage("in_lobby", "decode", "decode.oven"), Stage("in_oven", "decode", "decode.gone")),
    ttft_path={"in_lobby": "in_lobby", "in_oven": None},
    rare_points=("aborted_in_the_oven", "never_reached"),
)
SCENARIO = {
    "model": "toy",
    "workload": {"script": [{"input_tokens": 4, "output_tokens": 3}]},
    "fuzz": {"fault_kinds": ["abort"], "reject_first_token": False},
}


class Bakery(World):
    """Each request waits 5 ms, and then holds a tray for 20."""

    leaks_on_abort = False

    def start_rank(self, place, ports):
        ports.host.spawn("scheduler", self.take_in(place.role, ports))

    async def take_in(self, role, ports):
        aborted = set()
        while True:
            await ports.mailbox.wait()
            for message in ports.mailbox.drain():
                if isinstance(message, Generate):
                    ports.host.spawn("baker", self.bake(role, ports, message, aborted))
                elif isinstance(message, Abort):
                    aborted.add(message.rid)

    async def bake(self, role, ports, leg, aborted):
        rid, emit = leg.rid, ports.emit
        emit(events.Moved(rid, f"{role}.lobby"))
        await ports.host.sleep(5_000_000)
        if rid not in aborted:
            emit(events.Moved(rid, f"{role}.oven"))
            emit(events.Acquired("trays", rid))
            self.judge.busy(ports.host.now_ns(), ports.host.now_ns() + 20_000_000)
            await ports.host.sleep(20_000_000)
            if rid in aborted:
                emit(events.Reached("aborted_in_the_oven", rid))
            elif role == "decode":
                emit(events.FirstToken(rid, placeholder_token(leg.request, rid)))
                for _ in range(min(leg.request.output_tokens, leg.request.max_new_tokens) - 1):
                    emit(events.Streamed([rid], []))
            if not (self.leaks_on_abort and rid in aborted and role == "decode"):
                emit(events.Released("trays", rid))
        emit(events.Moved(rid, f"{role}.gone"))
        await ports.mailbox.send(ports.router, LegEnded(rid, role, "completed"), None)

    def stuck(self) -> list[Stuck]:
        return []


def backend(life_cycle=LIFE_CYCLE, leaks_on_abort=False):
    def run(deployment, workload, options):
        deployment = replace(deployment, life_cycle=life_cycle)
        judge = Judge(
            deployment, WorldView("bakery", has_tokens=False, is_in_order=True), options.observers
        )
        world = Bakery(deployment, judge, computes_tokens=False)
        world.leaks_on_abort = leaks_on_abort
        world.start(load_parts(deployment.scenario), workload)
        Driver(world, workload, options).run()
        world.close()
        return judge.conclude()

    return run


def run_once(**keys):
    scenario = load_scenario(SCENARIO)
    return backend(**keys)(resolve(scenario), open_workload(scenario), RunOptions())


def search(**keys):
    executor = executor_for("bakery", backend(**keys), RunOptions())
    return fuzz_serving(load_scenario(SCENARIO), Budget(examples=60), executor)


def test_its_own_stages_are_timed_and_stored(tmp_path):
    run = run_once()
    assert run.result.verdict == "ok"
    assert run.result.ttft_breakdown_ms == pytest.approx({"in_lobby": 5.01, "in_oven": 20})
    write_run(tmp_path, run)
    [row] = csv.DictReader((tmp_path / "requests.csv").read_text().splitlines())
    assert float(row["in_oven_ms"]) == 20


def test_the_search_reports_its_rare_states():
    result, _ = search()
    assert (result.verdict, list(result.reached)) == ("ok", ["aborted_in_the_oven"])
    assert result.not_reached == ["never_reached"]


def test_the_search_aims_at_its_queues():
    result, [case] = search(leaks_on_abort=True)
    assert result.finding.mechanism == "decode leaks trays"
    [abort] = case.faults
    assert abort.when.point in LIFE_CYCLE.by_name


@pytest.mark.parametrize("lists_every_move", [True, False])
def test_a_move_that_the_table_lacks(lists_every_move):
    queues = tuple(
        replace_field(queue, leads_to=("decode.gone",)) if queue.name == "decode.lobby" else queue
        for queue in LIFE_CYCLE.queues
    )
    lacking = replace_field(LIFE_CYCLE, queues=queues, lists_every_move=lists_every_move)
    result = run_once(life_cycle=lacking).result
    told = result.finding.summary if lists_every_move else result.notes[0]
    assert result.verdict == ("corruption" if lists_every_move else "ok")
    assert "from decode.lobby to decode.oven" in told


def test_a_table_that_names_what_it_lacks_is_refused():
    with pytest.raises(ValueError, match=r"decode\.attic"):
        LifeCycle(queues=(Queue("decode.lobby", "", ("decode.attic",)),))

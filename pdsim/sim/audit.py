"""A look inside the engine once all is over, for what no event would show."""

from collections.abc import Iterable, Iterator
from typing import Any

from pdsim.core.findings import Finding
from pdsim.core.keys import ns_from_s
from pdsim.core.result import RequestRecord
from pdsim.engine.parts import Part
from pdsim.engine.scheduler import Scheduler
from pdsim.scenario.workload_schema import Scripted


def leftovers(role: str, name: str, node: Part) -> Iterator[Finding]:
    """Every request has ended, so the tables that the engine keeps for them must be empty."""
    for part in (node, *(each for each in vars(node).values() if isinstance(each, Part))):
        for table in part.request_tables:
            if count := _entries(getattr(part, table, ())):
                what = f"{type(part).__name__}.{table.rpartition('__')[2]}"
                yield _leak(f"{name} still has {count} in {what}", f"{role} never clears {what}")
    if isinstance(node, Scheduler):
        kv = node.kv
        if lost := kv.pages.size - kv.available_pages():
            yield _leak(f"{name} can neither use nor evict {lost} pages", f"{role} loses pages")
        if kv.rows_in_use:
            yield _leak(f"{name} counts {kv.rows_in_use} rows in use", f"{role} loses rows")


def early_arrivals(
    script: tuple[Scripted, ...], records: Iterable[RequestRecord]
) -> Iterator[Finding]:
    for record in records if script else ():
        if 0 <= record.arrived_ns < ns_from_s(script[record.id].at_s):
            summary = f"request {record.id} was sent before its time, so another workload ran"
            yield Finding(
                verdict="inconclusive", summary=summary, mechanism="a request comes early"
            )


def _entries(table: Any) -> int:
    values = table.values() if isinstance(table, dict) else table
    return sum(len(each) if isinstance(each, dict) and each is not table else 1 for each in values)


def _leak(what: str, mechanism: str) -> Finding:
    return Finding(
        verdict="leak", summary=f"every request has ended, but {what}", mechanism=mechanism
    )

"""Makes a failing scenario as small as it can be while it fails in the same way.

It works on the scenario itself, since faults refer to requests and pools must tighten as requests
go: a shrinker that saw only the draws would keep neither in step.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import NODEFAULT
from msgspec.structs import fields, replace

from pdsim.core.errors import InputError
from pdsim.core.findings import Finding
from pdsim.core.pages import pages_for, round_up
from pdsim.scenario.faults import Fault
from pdsim.scenario.schema import Scenario
from pdsim.scenario.workload_schema import Scripted
from pdsim.search.execution import Execution, Executor
from pdsim.search.feature_plans import toy_like
from pdsim.search.keys import checked_ranges, get_key, with_keys
from pdsim.search.plans import PLAINEST, plainest

_POOLS = ("decode.max_total_tokens", "prefill.max_total_tokens")
_BUDGET = ("decode.max_total_tokens", "decode.num_reserved_decode_tokens")
_IN_TOKENS = (
    *_POOLS,
    "page_size",
    "context_length",
    "prefill.chunked_prefill_size",
    "prefill.max_prefill_tokens",
    "decode.clip_max_new_tokens",
    "decode.num_reserved_decode_tokens",
)
_QUIRKS = (
    "samples",
    "reject_first_token",
    "max_new_tokens",
    "prefix_tokens",
    "at_s",
    "adapter",
    "priority",
)
_FEW_REQUESTS = 3  # no more than this are worth a costly pass


class Shrinker:
    def __init__(self, failing: Execution, base: Scenario, executor: Executor) -> None:
        assert failing.finding
        self.scenario, self.finding = failing.scenario, failing.finding
        self.executions = 0
        self._execute = executor
        self._tried: set[str] = set()
        ranges = checked_ranges(base)
        self._pinned = set(ranges)
        self._plainest = plainest(base) | {key: values[0] for key, values in ranges.items()}
        if "model" not in ranges and not failing.deployment.model.is_toy:
            # Real processes can run a toy on any machine.
            self._plainest["model"] = toy_like(failing.deployment.model)

    def run(self, most_executions: int) -> None:
        self._most_executions = most_executions
        passes = (
            self._fewer_faults,
            self._fewer_requests,
            self._smaller_pages,
            self._plainer_keys,
            self._plainer_items,
            self._fewer_requests_rebudgeted,
        )
        before = None
        while before is not self.scenario:
            before = self.scenario
            for candidates in passes:
                while any(self._keeps(candidate) for candidate in candidates()):
                    pass

    def _keeps(self, candidate: Scenario) -> bool:
        name = repr(candidate)
        if name in self._tried or self.executions >= self._most_executions:
            return False
        self._tried.add(name)
        try:
            finding = self._execute(candidate, True).finding
        except InputError:
            return False
        self.executions += 1
        if finding is None or not is_same_bug(finding, self.finding):
            return False
        self.scenario, self.finding = candidate, finding
        return True

    def _fewer_faults(self) -> Iterator[Scenario]:
        faults = self.scenario.faults
        for index in range(len(faults)):
            yield replace(self.scenario, faults=faults[:index] + faults[index + 1 :])

    def _fewer_requests(self) -> Iterator[Scenario]:
        for smaller, gone in self._less_one_request():
            yield smaller
            yield from self._tightened(smaller, gone.input_tokens, gone.output_tokens)

    def _less_one_request(self) -> Iterator[tuple[Scenario, Scripted]]:
        script = self.scenario.workload.script or ()
        for index in reversed(range(len(script) if len(script) > 1 else 0)):
            faults = (_without_request(fault, index) for fault in self.scenario.faults)
            changes = {"workload.script": script[:index] + script[index + 1 :]}
            smaller = with_keys(self.scenario, changes | {"faults": tuple(filter(None, faults))})
            yield smaller, script[index]

    def _fewer_requests_rebudgeted(self) -> Iterator[Scenario]:
        """A request may be there only for its share of decode's budget. Try the budgets nearby."""
        tokens, reserved = (get_key(self.scenario, key) for key in _BUDGET)
        is_crowded = len(self.scenario.workload.script or ()) > _FEW_REQUESTS
        if not is_crowded or self._pinned & {*_BUDGET} or tokens in (None, PLAINEST[_BUDGET[0]]):
            return
        page = self.scenario.page_size
        for more in (0, 1, 2):
            for smaller, gone in self._less_one_request():
                share = gone.input_tokens + max(gone.output_tokens, reserved)
                for pool in range(
                    max(page, tokens - round_up(share, page)), tokens + 3 * more * page + 1, page
                ):
                    yield with_keys(
                        smaller, {_BUDGET[0]: pool, _BUDGET[1]: reserved + more * max(1, page // 4)}
                    )

    def _tightened(self, scenario: Scenario, *amounts: int) -> Iterator[Scenario]:
        for key in _POOLS:
            tokens = get_key(scenario, key)
            if key not in self._pinned and tokens and tokens != PLAINEST[key]:
                for less in dict.fromkeys(
                    round_up(n, scenario.page_size) for n in (amounts[0], sum(amounts))
                ):
                    if tokens > less:
                        yield with_keys(scenario, {key: tokens - less})

    def _smaller_pages(self) -> Iterator[Scenario]:
        """Every length shrinks with the page."""
        scenario = self.scenario
        for factor in (scenario.page_size, 4, 2) if "page_size" not in self._pinned else ():
            if factor > 1 and scenario.page_size % factor == 0:
                keys = [
                    key
                    for key in _IN_TOKENS
                    if get_key(scenario, key) not in (None, -1, PLAINEST[key])
                ]
                values: dict[str, Any] = {
                    key: pages_for(get_key(scenario, key), factor) for key in keys
                }
                script = tuple(_scaled(each, factor) for each in scenario.workload.script or ())
                if self._pinned.isdisjoint(values):
                    yield with_keys(scenario, values | {"workload.script": script})

    def _plainer_keys(self) -> Iterator[Scenario]:
        for key, value in self._plainest.items():
            if get_key(self.scenario, key) not in (value, None):
                yield with_keys(self.scenario, {key: value})

    def _plainer_items(self) -> Iterator[Scenario]:
        scenario = self.scenario
        script, faults = scenario.workload.script or (), scenario.faults
        for index, request in enumerate(script):
            for plainer, saved_tokens in _plainer_requests(request, scenario.page_size):
                smaller = with_keys(scenario, {"workload.script": _put(script, index, plainer)})
                yield smaller
                if saved_tokens:
                    yield from self._tightened(smaller, saved_tokens)
        for index, fault in enumerate(faults):
            for changed in _plainer_faults(fault):
                yield replace(scenario, faults=_put(faults, index, changed))


def is_same_bug(smaller: Finding, larger: Finding) -> bool:
    """A hang's mechanism lists where things are stuck, and loses entries as bystanders go."""
    if smaller.verdict != larger.verdict:
        return False
    ours, theirs = (each.mechanism.partition(": ") for each in (smaller, larger))
    return ours[0] == theirs[0] and set(ours[2].split(", ")) <= set(theirs[2].split(", "))


def _scaled(request: Scripted, factor: int) -> Scripted:
    keys = ("input_tokens", "output_tokens", "max_new_tokens", "prefix_tokens")
    return replace(
        request, **{key: pages_for(n, factor) for key in keys if (n := getattr(request, key))}
    )


def _plainer_requests(request: Scripted, page_size: int) -> Iterator[tuple[Scripted, int]]:
    for key in _QUIRKS:
        if getattr(request, key) != getattr(Scripted(), key):
            yield replace(request, **{key: getattr(Scripted(), key)}), 0
    for key in ("output_tokens", "input_tokens"):
        tokens = getattr(request, key)
        for fewer in dict.fromkeys(
            (1, tokens // 2, tokens - page_size, tokens - 1 if tokens < 32 else tokens * 7 // 8)
        ):
            if 1 <= fewer < tokens:
                yield replace(request, **{key: fewer}), tokens - fewer


def _plainer_faults(fault: Fault) -> Iterator[Fault]:
    for field in fields(fault):
        is_optional = field.default is not NODEFAULT and field.name not in ("when", "request")
        if is_optional and getattr(fault, field.name) != field.default:
            yield replace(fault, **{field.name: field.default})
    if fault.when:
        for change in ({"rank": None}, {"visit": 1}):
            if (anchor := replace(fault.when, **change)) != fault.when:
                yield replace(fault, when=anchor)


def _without_request(fault: Any, gone: int) -> Any:
    """The fault with later requests renumbered, or None if it is about the one that goes."""
    request = getattr(fault, "request", None)
    if request == gone:
        return None
    if request is not None and request > gone:
        fault = replace(fault, request=request - 1)
    if anchor := getattr(fault, "when", None):
        anchor = _without_request(anchor, gone) or replace(anchor, request=None)
        fault = replace(fault, when=anchor)
    return fault


def _put(items: tuple[Any, ...], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])

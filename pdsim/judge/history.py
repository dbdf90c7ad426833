"""The digest of all events, and the latest of them, from which findings are explained."""

from collections import deque
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from itertools import chain

import msgspec

from pdsim.core import events
from pdsim.core.events import CACHE, Event
from pdsim.core.findings import Moment
from pdsim.core.pages import describe
from pdsim.core.request import request_of, rid_label, rids_label
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.faults import BaseFault, ReplicaFault

Stamped = tuple[int, int, Event]

# The digest is taken a page at a time. Older pages are kept encoded, which is kinder to the CPU's
# cache than keeping the objects.
PAGE_EVENTS = 384
_PAGES_KEPT = 64
_TIMELINE_LINES = 24
_PAGE_POOLS = ("pages", "window_pages", "states", "host_pages")  # numbered in one space


class History:
    def __init__(self, deployment: Deployment) -> None:
        self.page: list[Stamped] = []
        self._deployment = deployment
        self._turned: deque[bytes] = deque(maxlen=_PAGES_KEPT)
        self._turned_events = 0
        self._hash = sha256()
        self._kinds: set[type[Event]] | None = set()

    def take_kinds(self) -> set[type[Event]]:
        """Of every event so far, forgotten ones too. After this they are no longer collected."""
        kinds, self._kinds = self._kinds or set(), None
        return kinds | {type(event) for _, _, event in self.page}

    def turn_page(self) -> None:
        if self._kinds is not None:
            self._kinds.update(type(event) for _, _, event in self.page)
        self._turned.append(msgspec.msgpack.encode(self.page))
        self._hash.update(_items(self._turned[-1]))
        self._turned_events += len(self.page)
        self.page.clear()

    @property
    def count(self) -> int:
        return self._turned_events + len(self.page)

    @property
    def recent(self) -> list[Stamped]:
        return [*chain.from_iterable(map(_decoder().decode, self._turned)), *self.page]

    def digest(self) -> str:
        whole = self._hash.copy()
        whole.update(_items(msgspec.msgpack.encode(self.page)))
        return whole.hexdigest()[:32]

    def owners(self, node: int, page: int) -> list[str]:
        owners = []
        for at_ns, where, event in self.recent:
            if where != node or not isinstance(event, events.Acquired | events.Cached):
                continue
            is_cached = isinstance(event, events.Cached)
            owner = CACHE if isinstance(event, events.Cached) else event.owner
            if (is_cached or getattr(event, "pool", "") in _PAGE_POOLS) and any(
                first <= page < first + count for first, count in event.runs
            ):
                who = "the prefix cache" if owner == CACHE else rid_label(owner)
                owners.append(f"{who} from {at_ns / 1e6:.3f} ms")
        return owners[-4:]

    def first_difference(self) -> str | None:
        """The first decision on which two ranks that should act as one did not."""
        groups: dict[tuple[str, int, int], dict[int, list[Stamped]]] = {}
        for place in self._deployment.places:
            groups.setdefault((place.role, place.replica, place.dp_rank), {})[place.node] = []
        by_node = {node: each for group in groups.values() for node, each in group.items()}
        recent = self.recent
        for stamped in recent:
            if stamped[1] and isinstance(stamped[2], events.Moved | events.Launched):
                by_node[stamped[1]].append(stamped)
        differences = [
            difference
            for group in groups.values()
            for leader, *others in [list(group.values())]
            for other in others
            if (difference := self._compare(leader, other, is_whole=len(recent) == self.count))
        ]
        return min(differences)[1] if differences else None

    def _compare(
        self, ours: list[Stamped], theirs: list[Stamped], is_whole: bool
    ) -> tuple[int, str] | None:
        if not is_whole:
            # Old events are gone, so start from a move that both ranks are known to have made.
            places = {each[2]: i for i, each in enumerate(theirs) if type(each[2]) is events.Moved}
            for index, (_, _, event) in enumerate(ours):
                if type(event) is events.Moved and event in places:
                    ours, theirs = ours[index:], theirs[places[event] :]
                    break
            else:
                return None
        name = self._deployment.name
        for one, other in zip(ours, theirs, strict=False):
            if one[2] != other[2]:
                return one[0], (
                    f"ranks first differed at {min(one[0], other[0]) / 1e6:.3f} ms: "
                    f"{name(one[1])}: {self.tell(one[2])}; {name(other[1])}: {self.tell(other[2])}"
                )
        shared = min(len(ours), len(theirs))
        for at_ns, node, event in ours[shared:] or theirs[shared:]:
            return at_ns, (
                f"ranks first differed at {at_ns / 1e6:.3f} ms: "
                f"{name(node)}: {self.tell(event)}; another rank did not follow"
            )
        return None

    def timeline(self, rids: Iterable[int]) -> list[Moment]:
        """The faults and what happened to these requests, with ranks that did alike on one line."""
        requests = {request_of(rid) for rid in rids}
        lines: dict[tuple[int, str], list[str]] = {}
        for at_ns, node, event in sorted(self.recent, key=lambda stamped: stamped[0]):
            if isinstance(event, events.Submitted):
                rid = event.request.id
            else:
                rid = getattr(event, "rid", getattr(event, "owner", -1))
            is_relevant = rid >= 0 and (not requests or request_of(rid) in requests)
            if (is_relevant or isinstance(event, _ALWAYS_TOLD)) and (what := self.tell(event)):
                actors = lines.setdefault((at_ns, what), [])
                actors += [self._deployment.name(node)] * (
                    self._deployment.name(node) not in actors
                )
        moments = [
            Moment(at / 1e6, _together(actors), what) for (at, what), actors in lines.items()
        ]
        surplus = len(moments) - _TIMELINE_LINES
        return [
            moment
            for index, moment in enumerate(moments)
            if index >= surplus or moment.what.startswith("fault")
        ][-2 * _TIMELINE_LINES :]

    def tell(self, event: Event) -> str:
        """In words, or nothing for an event that would only be noise."""
        name = self._deployment.name
        match event:
            case events.Submitted(request):
                return f"request {request.id} arrives, with a prompt of {request.input_tokens}"
            case events.Resolved(rid, outcome, reason):
                return f"{rid_label(rid)} is {outcome}" + (f" ({reason})" if reason else "")
            case events.Moved(rid, queue):
                return f"{rid_label(rid)} moves to {queue}"
            case events.Launched(kind, rids, _):
                return f"launches a {kind} batch of {rids_label(rids)}"
            case events.Acquired("pages", owner, runs) if owner != CACHE:
                return f"{rid_label(owner)} takes pages {describe(runs)}"
            case events.Released("pages", owner, runs) if owner != CACHE:
                return f"{rid_label(owner)} frees pages {describe(runs)}"
            case events.ReadStarted(rid, owner, "kv", runs):
                return (
                    f"starts reading {rid_label(rid)} from {name(owner)} to pages {describe(runs)}"
                )
            case events.ReadEnded(rid, owner, part, ok) if part == "kv" or not ok:
                fate = "has read" if ok else "fails to read"
                return f"{fate} the {part} of {rid_label(rid)} from {name(owner)}"
            case events.WriteStarted(rid, to, "kv", runs):
                return f"starts writing {rid_label(rid)} to pages {describe(runs)} of {name(to)}"
            case events.WriteEnded(rid, to, part, ok) if part == "kv" or not ok:
                fate = "lands on" if ok else "fails to reach"
                return f"the {part} of {rid_label(rid)} {fate} {name(to)}"
            case events.AbortSeen(rid):
                return f"sees the abort of {rid_label(rid)}"
            case events.TimedOut(rid, timer):
                return f"the {timer} timer of {rid_label(rid)} runs out"
            case events.PoolReset(pool):
                return f"resets its {pool}"
            case events.FaultStarted(index):
                return f"fault {index}: {_fault_words(self._deployment.scenario.faults[index])}"
            case events.ReplicaRestarted(role, replica):
                return f"{role}{replica} is back"
            case events.Crashed(error):
                return f"raises {error}"
        return ""


_ALWAYS_TOLD = (events.FaultStarted, events.ReplicaRestarted, events.Crashed, events.PoolReset)


def _fault_words(fault: BaseFault) -> str:
    """Its line stands on the node that sets it off, so say whom it strikes."""
    words = str(fault.__struct_config__.tag)
    if isinstance(fault, ReplicaFault):
        rank = getattr(fault, "rank", None)
        words += f" of {fault.role}{fault.replica}" + f"/rank{rank}" * (rank is not None)
    for word in ("by", "for"):
        if length_ms := getattr(fault, f"{word}_ms", None):
            words += f" {word} {length_ms:,g} ms"
    return words


def _items(page: bytes) -> bytes:
    """Without MessagePack's array header, so that it is no matter where pages were turned."""
    return page[{0xDC: 3, 0xDD: 5}.get(page[0], 1) :]


@cache
def _decoder() -> msgspec.msgpack.Decoder[list[Stamped]]:
    return msgspec.msgpack.Decoder(list[Stamped])


def _together(names: list[str]) -> str:
    replica = names[0].partition("/")[0]
    if len(names) > 1 and all(name.startswith(f"{replica}/") for name in names):
        ranks = sorted(int(name.rpartition("rank")[2]) for name in names)
        return f"{replica}/rank{','.join(map(str, ranks))}"
    return ", ".join(names)

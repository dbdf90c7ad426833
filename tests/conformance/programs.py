"""What the ports promise, as coroutines that run on every rank of any backend.

Each is given its rank's ports, its place, and every rank's address by node. None may assume that
anything is fast: only that what must come later does.
"""

from pdsim.core.batch import Batch, Output, Row, Turn
from pdsim.core.messages import (
    Abort,
    Address,
    Ballot,
    Cancel,
    Control,
    Destinations,
    Generate,
    HeadSlice,
    Note,
    Status,
)
from pdsim.core.metadata import Metadata
from pdsim.core.pages import cut, pages_for
from pdsim.core.ports import KVWrite
from pdsim.core.request import Request
from pdsim.scenario import toy

MS = 1_000_000
PATIENT_NS = 60_000 * MS
PAGE_SIZE = 4


async def receive(ports, count):
    messages = []
    while len(messages) < count:
        await ports.mailbox.wait()
        messages += ports.mailbox.drain()
    assert len(messages) == count, messages
    return messages


def other_side(place, addresses):
    """With one replica a side, prefill's nodes come first."""
    size = place.layout.world_size
    nodes = sorted(addresses)
    return [addresses[n] for n in (nodes[size:] if place.role == "prefill" else nodes[:-size])]


async def tell(ports, addresses, name):
    for address in addresses:
        assert await ports.mailbox.send(address, Note(name), None)


async def time_and_signals(ports, place, addresses):
    host = ports.host
    started_ns = host.now_ns()
    await host.sleep(3 * MS)
    assert host.now_ns() - started_ns >= 3 * MS

    signal = host.signal("test")
    assert await signal.wait(2 * MS) is False
    signal.set()
    signal.set()
    assert await signal.wait(2 * MS) is True
    assert await signal.wait(2 * MS) is False  # the first wait took it

    async def set_later():
        await host.sleep(2 * MS)
        signal.set()

    host.spawn("setter", set_later())
    assert await signal.wait() is True


async def locks(ports, place, addresses):
    host, log = ports.host, []
    lock, done = host.lock("test"), host.signal("done")

    async def contend(name):
        await lock.acquire()
        log.append(f"{name} in")
        await host.sleep(MS)
        log.append(f"{name} out")
        lock.release()
        if len(log) == 6:
            done.set()

    for name in "abc":
        host.spawn(name, contend(name))
    await done.wait()
    assert log == ["a in", "a out", "b in", "b out", "c in", "c out"]


async def resting(ports, place, addresses):
    """Every rank of a replica rests together, as schedulers do."""
    host, ran = ports.host, []

    async def other_task():
        ran.append(True)

    host.spawn("other", other_task())
    assert await host.rest(False, None, None) is None
    assert ran
    deadline_ns = host.now_ns() + 5 * MS
    while not (await everyone(ports, host.now_ns() >= deadline_ns)):
        await host.rest(True, deadline_ns if host.now_ns() < deadline_ns else None, None)


async def everyone(ports, fact):
    votes = await ports.tp.all_reduce_min("everyone", [int(fact)], ())
    return (await ports.pp.all_reduce_min("everyone", votes, ()))[0]


async def messages_keep_their_order(ports, place, addresses):
    assert ports.mailbox.address == addresses[place.node]
    peers = other_side(place, addresses)
    if place.rank != 0:
        return
    me = addresses[1]
    request = Request(3, ((0, 5), (2, 9)), 9, 2, 4, input_ids=tuple(range(9)))
    messages = [
        Generate(3, 2**62, request, 0, 0),
        Destinations(3, 9, me, 2, ((4, 2), (0, 1)), HeadSlice(0, 1, 1), None),
        Status(3, 9, me, True),
        Cancel(3, 9, me),
        Control(1, "flush_cache"),
        Note("large", values=tuple(range(50_000))),
        *(Abort(rid) for rid in range(200)),
    ]
    if place.role == "prefill":
        assert all(ports.mailbox.try_send(peers[0], message) for message in messages)
    else:
        assert await receive(ports, len(messages)) == messages
        assert ports.mailbox.drain() == []


async def collectives(ports, place, addresses):
    for group, rank in ((ports.tp, place.tp_rank), (ports.attn_tp, place.attn_tp_rank)):
        assert group.rank == rank
        for messages in ([], [Abort(1)], [Note("large", values=tuple(range(5000))), Abort(2)]):
            assert await group.broadcast("test", [] if rank else messages) == messages
        for length in (0, 3, 3000):
            votes = [[(i + 2 * r) % 5 for i in range(length)] for r in range(group.size)]
            lowest = [min(column) for column in zip(*votes, strict=True)]
            assert await group.all_reduce_min("test", votes[rank], range(length)) == lowest
        gathered = await group.all_gather("test", [rank, 2**40])
        assert gathered == [[r, 2**40] for r in range(group.size)]
    assert (ports.tp.size, ports.pp.size) == (place.layout.tp_size, place.layout.pp_size)
    assert (ports.attn_tp is ports.tp) == (place.layout.dp_size == 1)


async def pipeline_sends(ports, place, addresses):
    pp, host = ports.pp, ports.host
    turns = [
        Turn(),
        Turn([Abort(1)], [Ballot("a", (1, 2), (4, 0))], [], Output([5], [1]), bytes(100_000)),
    ]
    if pp.size == 1:
        return
    if pp.rank == 0:
        for turn in turns:
            await pp.send(1, turn)
        await pp.recv(1)
        await pp.send(1, Turn(), blocking=True)
        returned_ns = host.now_ns()
        assert returned_ns >= int((await pp.recv(1)).hidden)
    elif pp.rank == 1:
        assert [await pp.recv(0) for _ in turns] == turns
        await pp.send(0, Turn())
        await host.sleep(20 * MS)
        receiving_ns = host.now_ns()
        await pp.recv(0)
        await pp.send(0, Turn(hidden=str(receiving_ns).encode()))


async def routes(ports, place, addresses):
    peers = other_side(place, addresses)
    if place.role == "prefill":
        await receive(ports, len(peers))
        await ports.routes.register()
        await tell(ports, peers, "registered")
        return
    assert await ports.routes.lookup(0, PATIENT_NS) is None
    assert await ports.routes.probe(0, PATIENT_NS) == 0
    await tell(ports, peers, "looked")
    await receive(ports, len(peers))
    assert await ports.routes.lookup(0, None) == tuple(peers)


async def metadata(ports, place, addresses):
    """A delayed write is overtaken, and True means that it has landed."""
    transport, peers = ports.transport, other_side(place, addresses)
    full = Metadata(2**62, 77, True, 12, toy.details_of(77))
    bare = Metadata(5, 6, False, 0)
    if place.rank != 0:
        return
    if place.role == "decode":
        assert transport.load_metadata(2) is None
        await tell(ports, peers[:1], "ready")
        await receive(ports, 1)
        assert [transport.load_metadata(slot) for slot in (1, 2, 3)] == [None, full, bare]
        transport.store_metadata(2, None)
        assert transport.load_metadata(2) is None
        return
    await receive(ports, 1)
    transport.store_metadata(0, full)
    transport.store_metadata(1, bare)
    assert transport.load_metadata(0) == full
    started_ns = ports.host.now_ns()
    delayed = transport.write_metadata(peers[0], 1, 0, 2, delay_ns=30 * MS)
    unawaited = transport.write_metadata(peers[0], 2, 1, 3)
    assert await delayed is True
    assert ports.host.now_ns() - started_ns >= 30 * MS
    assert await unawaited is True
    another_life = Address(peers[0].node, 7, peers[0].endpoint)
    assert await transport.write_metadata(another_life, 1, 0, 1) is False
    await tell(ports, peers[:1], "written")


async def metadata_reads(ports, place, addresses):
    """A read takes what the slot holds when it goes on the wire, and a wiped slot as empty."""
    transport, peers = ports.transport, other_side(place, addresses)
    full = Metadata(2**62, 77, True, 12, toy.details_of(77))
    if place.rank != 0:
        return
    if place.role == "prefill":
        transport.store_metadata(1, full)
        await tell(ports, peers[:1], "stored")
        await receive(ports, 1)
        transport.store_metadata(1, None)
        await tell(ports, peers[:1], "wiped")
        await receive(ports, 1)
        return
    await receive(ports, 1)
    started_ns = ports.host.now_ns()
    assert await transport.read_metadata(peers[0], 1, 1, 2, delay_ns=30 * MS) is True
    assert ports.host.now_ns() - started_ns >= 30 * MS
    assert [transport.load_metadata(slot) for slot in (1, 2)] == [None, full]
    await tell(ports, peers[:1], "read")
    await receive(ports, 1)
    assert await transport.read_metadata(peers[0], 1, 1, 2) is True
    assert transport.load_metadata(2) is None
    another_life = Address(peers[0].node, 7, peers[0].endpoint)
    assert await transport.read_metadata(another_life, 1, 1, 2) is False
    await tell(ports, peers[:1], "done")


async def kv_transfer(ports, place, addresses, case):
    """Prefill in two chunks, write or read, then decode, with a trip to the host between two steps.

    The tokens are checksums of the KV that was read, so the caller compares them with the oracle.
    """
    request = request_of(case)
    pages = pages_for(request.input_tokens, PAGE_SIZE)
    source, target, moved = (tuple(map(tuple, case[key])) for key in ("source", "target", "moved"))
    peers = other_side(place, addresses)
    if place.role == "prefill":
        half = pages // 2 * PAGE_SIZE
        for start, end in ((0, half), (half, request.input_tokens)):
            output = await run_stage(ports, Row(request.id, request, source, start, end - start))
        writes = []
        for peer, decode_heads in zip(peers, case["decode_heads"], strict=True):
            mine = place.shard.kv_heads
            if "prefill_heads" not in case and (heads := head_slice(mine, range(*decode_heads))):
                write = KVWrite(request.id, cut(source, 0, pages), cut(target, 0, pages), heads)
                writes.append(ports.transport.write_kv(peer, write))
        assert [await write for write in writes] == [True] * len(writes)
        for peer in peers:
            ports.mailbox.try_send(peer, Note("written", values=tuple(output.tokens)))
        await receive(ports, len(peers))
        return output.tokens
    (first,) = {token for note in await receive(ports, len(peers)) for token in note.values}
    reads = []
    for peer, prefill_heads in zip(peers, case.get("prefill_heads", ()), strict=False):
        if heads := head_slice(range(*prefill_heads), place.shard.kv_heads):
            read = KVWrite(request.id, cut(source, 0, pages), cut(target, 0, pages), heads)
            reads.append(ports.transport.read_kv(peer, read))
    assert [await read for read in reads] == [True] * len(reads)
    await tell(ports, peers, "here")
    executor, length = ports.executor, request.input_tokens
    steps = [
        executor.launch(Batch("decode", [Row(request.id, request, target, length, 1, first)])),
        executor.launch(Batch("decode", [Row(request.id, request, target, length + 1, 1)])),
    ]
    tokens = [first] + [(await step).tokens[0] for step in steps]
    await executor.restore(await executor.offload(target, length + 2), moved)
    row = Row(request.id, request, moved, length + 2, 1, tokens[-1])
    last = await executor.launch(Batch("decode", [row]))
    assert last.ended == [request.id]
    return tokens + last.tokens


def request_of(case):
    return Request(1, ((0, case["tokens"]),), case["tokens"], 4, 4)


async def run_stage(ports, row):
    pp = ports.pp
    hidden = (await pp.recv(pp.rank - 1)).hidden if pp.rank else b""
    output = await ports.executor.launch(Batch("prefill", [row], hidden=hidden))
    if pp.rank + 1 < pp.size:
        await pp.send(pp.rank + 1, Turn(hidden=output.hidden))
    return output


def head_slice(mine, theirs):
    first, last = max(mine.start, theirs.start), min(mine.stop, theirs.stop)
    if first < last:
        return HeadSlice(first - mine.start, first - theirs.start, last - first)
    return None

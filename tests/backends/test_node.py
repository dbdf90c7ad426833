"""The mailbox and the route server, in one process and on loopback."""

import asyncio
import http.client

import msgspec
import pytest

from pdsim.core.messages import Abort, Address
from pdsim.core.ports import REFUSED, SILENT

pytestmark = pytest.mark.real

LOOPBACK = "127.0.0.1"
PATIENT_NS = 30 * 10**9


@pytest.fixture
def host():
    from pdsim_backends.node.host import LoopHost, new_loop

    loop = new_loop()
    crashes = []
    host = LoopHost(loop, crashes.append)
    host.crashes = crashes
    yield host
    loop.run_until_complete(host.stop())
    loop.close()


def run(host, awaitable):
    async def bounded():
        async with asyncio.timeout(60):
            return await awaitable

    return host.loop.run_until_complete(bounded())


@pytest.fixture
def mailboxes(host):
    from pdsim_backends.node.mailbox import ZmqMailbox

    pair = [ZmqMailbox(host, LOOPBACK, node, 0, buffer_messages=4) for node in (1, 2)]
    yield pair
    for mailbox in pair:
        mailbox.close()


def test_a_malformed_message_is_refused_and_the_next_is_read(host, mailboxes):
    import zmq

    _, mailbox = mailboxes
    encode = msgspec.msgpack.encode
    malformed = [
        b"",
        b"\xc1 not MessagePack",
        encode(["NoSuchMessage", 1]),
        encode(["Abort", "seven"]),
        encode(Abort(7))[:-1],
        b"\x92\xa4Note\xa2\xff\xfe",
        b"\x93\xa5Abort\x01" + b"\x91" * 100_000,
    ]
    with zmq.Context() as context, context.socket(zmq.PUSH) as push:
        push.connect(mailbox.address.endpoint)
        for frame in [*malformed, encode(Abort(7))]:
            push.send(frame)
        run(host, mailbox.wait())
    assert mailbox.drain() == [Abort(7)]
    assert mailbox.refused == len(malformed)


def test_messages_to_a_dead_node_fill_the_buffer(host, mailboxes):
    from pdsim_backends.node.routes import RouteServer

    sender, _ = mailboxes
    reserved = RouteServer(host.loop, LOOPBACK, [])  # a port of ours that nobody listens on
    dead = Address(3, 0, "tcp://{}:{}".format(*reserved.address))
    sender.connect([dead])
    assert [sender.try_send(dead, Abort(rid)) for rid in range(6)] == [True] * 4 + [False] * 2
    assert run(host, sender.send(dead, Abort(6), timeout_ns=5_000_000)) is False
    reserved.close()


def test_the_endpoint_in_a_message_is_never_connected_to(host, mailboxes):
    sender, receiver = mailboxes
    sender.connect([receiver.address])
    assert sender.try_send(Address(2, 1, receiver.address.endpoint), Abort(1))  # another life
    assert sender.try_send(receiver.address, Abort(2))
    run(host, receiver.wait())
    assert receiver.drain() == [Abort(2)]


def test_a_task_that_raises_is_reported_with_its_line(host):
    async def faulty():
        await host.sleep(0)
        raise KeyError("room")

    host.spawn("faulty", faulty())
    run(host, host.sleep(1_000_000))
    (crash,) = host.crashes
    assert crash.error == "KeyError: 'room'"
    assert "test_node.py" in crash.traceback[-1]
    assert crash.traceback[-1].endswith("in faulty")


@pytest.fixture
def server(host):
    from pdsim_backends.node.routes import RouteServer

    server = RouteServer(host.loop, LOOPBACK, nodes=[1])
    server.start(epoch=0)
    yield server
    server.close()


def routes_of(host, server, epoch=0):
    from pdsim_backends.node.routes import HttpRoutes

    return HttpRoutes(host, [server.address], 0, Address(1, epoch, "here"))


def test_the_route_server_keeps_its_address_but_not_its_table_over_a_restart(host, server):
    routes = routes_of(host, server)
    run(host, routes.register())
    assert run(host, routes.lookup(0, PATIENT_NS)) == (Address(1, 0, "here"),)
    server.stop()
    assert run(host, routes.probe(0, PATIENT_NS)) == REFUSED
    assert run(host, routes.lookup(0, PATIENT_NS)) is None
    server.start(epoch=1)
    assert run(host, routes.probe(0, PATIENT_NS)) == 1
    assert run(host, routes.lookup(0, PATIENT_NS)) is None


def test_a_server_that_does_not_answer_is_silent_not_dead(host, server):
    host.loop.remove_reader(server._server.fileno())
    assert run(host, routes_of(host, server).probe(0, 20_000_000)) == SILENT


@pytest.mark.parametrize("body", [b"{", b'["one"]', b'[2, 0, "x"]', b'[1, 5, "x"]', b"\xff\xfe"])
def test_a_bad_registration_is_refused(host, server, body):
    def put():
        connection = http.client.HTTPConnection(*server.address, timeout=30)
        connection.request("PUT", "/route", body)
        status = connection.getresponse().status
        connection.close()
        return status

    assert run(host, asyncio.to_thread(put)) == 400
    assert run(host, routes_of(host, server).lookup(0, PATIENT_NS)) is None

"""Imports SGLang once, which takes seconds, and forks a rank for each request, which does not."""

import ctypes
import fcntl
import gc
import os
import signal
import socket
import struct
import sys
import tempfile
import traceback
from collections.abc import Iterator
from itertools import cycle

from pdsim_backends.engines.sglang.wire import Channel, Fork, Imported, Kill, Order, RankSpec

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
# Below the ports that the kernel hands out, and above Mooncake's.
_BOOTSTRAP_PORTS = range(20000, 30000)


def serve(descriptor: int) -> None:
    channel: Channel[Order] = Channel(socket.socket(fileno=descriptor), Order)
    isolated = _isolate()
    # A scheduler that dies sends its parent SIGQUIT. On Ctrl-C, pdsim closes the channel.
    signal.signal(signal.SIGQUIT, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    from pdsim_backends.engines.sglang.inside.stand_ins import import_sglang

    version = import_sglang()

    from pdsim_backends.engines.sglang.inside.rank import run_rank

    gc.freeze()  # or each child's first collection would copy every page
    channel.send(Imported(version, isolated))
    ports, children = _free_ports(), set()
    try:
        while True:
            order = channel.receive()
            if isinstance(order, Fork):
                if not (pid := os.fork()):
                    channel.close()
                    try:
                        _prepare_child(order.spec)
                        run_rank(order.spec)
                    except BaseException:
                        traceback.print_exc()
                    os._exit(1)
                children.add(pid)
                channel.send(pid)
            elif isinstance(order, Kill):
                children.remove(order.pid)
                channel.send(_kill(order.pid))
            else:
                channel.send(next(ports))
    except (EOFError, ConnectionError):
        for pid in children:
            _kill(pid)
        os._exit(0)


def _isolate() -> bool:
    """Mooncake listens on every interface, so leave it only loopback where the kernel allows."""
    unshare = ctypes.CDLL(None).unshare
    user, group = os.getuid(), os.getgid()
    if unshare(_CLONE_NEWNET):
        if unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
            return False
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return True


def _free_ports() -> Iterator[int]:
    first = os.getpid() * 97 % len(_BOOTSTRAP_PORTS)
    for port in cycle([*_BOOTSTRAP_PORTS[first:], *_BOOTSTRAP_PORTS[:first]]):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        yield port


def _prepare_child(spec: RankSpec) -> None:
    os.environ.update(spec.environment)
    tempfile.tempdir = spec.folder
    log = os.open(spec.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())


def _kill(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

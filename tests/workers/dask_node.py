"""A Dask scheduler, or with an address a worker, that cannot reach past this machine.

Left to its defaults, Dask listens on every interface and finds its address by a route to a public
host. So every address is given, and a socket that names any other is refused.
"""

import asyncio
import sys

LOOPBACK = "127.0.0.1"


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto"):
        address = arguments[1]
        if isinstance(address, tuple) and address[0] not in (LOOPBACK, "::1"):
            raise RuntimeError(f"{event} to {address} would leave the loopback")


async def main(folder, scheduler=None):
    from distributed import Scheduler, Worker

    keys = {"host": LOOPBACK, "port": 0, "dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}
    if scheduler:
        node = Worker(scheduler, nthreads=1, local_directory=folder, **keys)
    else:
        node = Scheduler(**keys)
    async with node:
        print(node.address, flush=True)
        await node.finished()


if __name__ == "__main__":
    sys.addaudithook(refuse_other_hosts)
    asyncio.run(main(*sys.argv[1:]))

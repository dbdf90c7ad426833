"""Runs a program on every simulated rank, as `WarmRanks.call` does on real ones."""

from pdsim.core.keys import ROLES
from pdsim.judge.judge import Judge
from pdsim.sim.world import World, simulated

MOST_STEPS = 200_000


def call_simulated(deployment, program, argument=None):
    judge = Judge(deployment, simulated(True))
    world, returned, errors = World(deployment, judge), {}, []
    all_ports = [ports for role in ROLES for ports in world.replica_ports(role, 0)]
    addresses = {ports.mailbox.address.node: ports.mailbox.address for ports in all_ports}
    arguments = () if argument is None else (argument,)

    async def run(ports, place):
        try:
            returned[place.name] = await program(ports, place, addresses, *arguments)
        except Exception as error:
            errors.append(error)

    for ports, place in zip(all_ports, deployment.places, strict=True):
        ports.host.spawn("scheduler", run(ports, place))
    for _ in range(MOST_STEPS):
        if errors or judge.finding or len(returned) == len(all_ports):
            break
        world.kernel.env.step()
    world.close()
    if errors:
        raise errors[0]
    assert judge.finding is None
    return returned

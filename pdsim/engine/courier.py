"""Control messages that are never lost and never block the scheduler."""

from collections import deque

from pdsim.core.events import Reached
from pdsim.core.messages import Address, Message
from pdsim.core.ports import NodePorts
from pdsim.engine.parts import Part


class Courier(Part):
    def __init__(self, ports: NodePorts) -> None:
        self.ports = ports
        self.backlogs: dict[Address, deque[Message]] = {}

    def post(self, to: Address, message: Message) -> None:
        if self.backlogs and to in self.backlogs:
            self.ports.emit(Reached("socket_full"))
            self.backlogs[to].append(message)
        elif not self.ports.mailbox.try_send(to, message):
            self.ports.emit(Reached("socket_full"))
            self.backlogs[to] = deque([message])
            self.ports.host.spawn("courier", self.work_off(to))

    async def work_off(self, to: Address) -> None:
        """Each peer has its own task, so a dead one holds up nobody else."""
        backlog = self.backlogs[to]
        while backlog:
            await self.ports.mailbox.send(to, backlog[0], None)
            backlog.popleft()
        del self.backlogs[to]

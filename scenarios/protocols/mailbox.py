"""A protocol of your own: one rank posts a word and then a flag, and another reads them."""

from pdsim.protocols.model import Actors, Protocol
from pdsim.protocols.ops import Fail, Fence, Load, Program, Store, number, word
from pdsim.scenario.protocol import CustomScenario


class Mailbox(Protocol[CustomScenario]):
    def setup(self) -> None:
        self.data = self.region("data", 4)
        self.flag = self.region("flag", 4)

    def actors(self) -> Actors:
        return {"rank 0": self.sender, "rank 1": self.receiver}

    def sender(self) -> Program:
        yield Store("post the data", {self.data.at(): word(42)})
        if self.keys.parameters.get("fence"):
            yield Fence()
        yield Store("raise the flag", {self.flag.at(): word(1)})

    def receiver(self) -> Program:
        yield Load("poll the flag", self.flag.at(), until=any, waits_for=("rank 0",))
        data = number((yield Load("read the data", self.data.at())))
        if data != 42:
            yield Fail("corruption", f"read {data}, not 42")

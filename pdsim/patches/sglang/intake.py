"""What SGLang's two sides share: the allocator, the length limits, and a thread for peers."""

from typing import Any

from msgspec.structs import replace

from pdsim.core.messages import Cancel, Destinations, Generate, Message, Note, Status
from pdsim.core.points import NOTE
from pdsim.patches import Patch, Scheduler
from pdsim.patches.sglang.pool import SortingPool

_SPARE_TOKENS = 5


class Intake(Patch):
    class Rank(Scheduler[Any]):
        def make_page_pool(self) -> SortingPool:
            return SortingPool("pages", self.capacity.pages, self.emit)

        def setup(self) -> None:
            super().setup()
            self._inbox: list[Message] = []
            self.host.spawn("listener", self._listen())

        async def _listen(self) -> None:
            """A peer's message is acted on at once, even while the scheduler is blocked."""
            while True:
                await self.ports.mailbox.wait()
                for message in self.ports.mailbox.drain():
                    if isinstance(message, Note):
                        self.reach(NOTE + message.name, message.rid)
                        self.on_note(message)
                    elif isinstance(message, Destinations | Cancel | Status):
                        self.on_peer_message(message)
                    else:
                        self._inbox.append(message)
                self.wake()

        def read_inbox(self) -> list[Message]:
            self.now_ns = self.host.now_ns()
            messages, self._inbox = self._inbox, []
            return messages

        def on_generate(self, leg: Generate) -> None:
            request, context = leg.request, self.deployment.model.context_length
            room_tokens = min(context, self.pool_tokens) - 1 - request.input_tokens
            if request.input_tokens + request.max_new_tokens > context:
                self.answer(self.make_req(leg), "rejected", "it exceeds the context")
            elif room_tokens <= _SPARE_TOKENS:
                self.on_overlong_prompt(leg)
            else:
                max_new_tokens = min(request.max_new_tokens, room_tokens - 1)
                request = replace(request, max_new_tokens=max_new_tokens)
                super().on_generate(replace(leg, request=request))

        def on_overlong_prompt(self, leg: Generate) -> None:
            self.answer(self.make_req(leg), "rejected", "the prompt is too long")

"""SGLang's decode batch. It grows page by page, and a request leaves it one iteration late."""

from pdsim.core.batch import Batch, Output
from pdsim.core.pages import cut, pages_for
from pdsim.core.queues import DECODE_FINISHING, DECODE_RETRACTED, DECODE_RUNNING
from pdsim.engine.scheduler import Flight
from pdsim.patches import DecodeMemory, DecodeReq, DecodeScheduler, Patch
from pdsim.patches.sglang.constants import STARVED_POINT
from pdsim.patches.sglang.pool import prepare


class DecodeLoop(Patch):
    class Memory(DecodeMemory):
        def setup(self) -> None:
            super().setup()
            self.prebuilt: list[DecodeReq] = []  # in `running`, but not yet merged into the batch
            self.lingering: list[DecodeReq] = []  # ended, but not yet filtered out of the batch

        def batch(self) -> list[DecodeReq]:
            merged = [req for req in self.running.values() if req not in self.prebuilt]
            return merged + self.lingering

        def known_tokens(self, req: DecodeReq) -> int:
            """Its prompt, and the output that the host has seen."""
            is_ahead = req.queue != DECODE_RETRACTED and self.scheduler.is_in_flight(req)
            return req.kv_tokens + 1 - is_ahead

        def reservation_tokens(self) -> int:
            requests = len(self.batch()) + len(self.transfer) + len(self.waiting)
            return self.reserved_tokens * requests

        def retractable_tokens(self) -> int:
            return sum(map(self.known_tokens, self.batch()))

        def admission_budget(self, retractable_tokens: int) -> int:
            longest = max(map(self.longest_tokens, self.batch()), default=0)
            kept = max(self.reservation_tokens(), longest - retractable_tokens)
            return self.resume_budget() + self.reservation_tokens() - kept

        def resume_budget(self) -> int:
            return super().resume_budget() - self.reserved_tokens * len(self.prebuilt)

        def grow(self) -> None:
            full = self.full_requests()
            prepare(self.kv.pages, len(full))
            for req in full:
                self.kv.take_pages(req, 1)

        def seniority(self, req: DecodeReq) -> tuple[int, int]:
            return self.known_tokens(req) - req.input_tokens, -req.input_tokens

        def pick_victim(self) -> DecodeReq:
            """On a tie, the last in the batch."""
            return min(reversed(self.running.values()), key=self.seniority)

    class Decode(DecodeScheduler):
        memory: "DecodeLoop.Memory"

        async def next_batch(self) -> tuple[Batch | None, list[DecodeReq]]:
            memory = self.memory
            memory.prebuilt = []
            room = self.capacity.max_running - len(self.running) - len(memory.lingering)
            joining = list(self.waiting.values())[: max(0, room)]
            for req in joining:
                self.join(req)
            if joining and self.joins_in_an_iteration_of_its_own():
                memory.prebuilt = [req for req in joining if req.queue == DECODE_RUNNING]
                return None, []
            self.changed |= bool(memory.lingering)
            memory.lingering = []
            await self.make_room()
            return self.next_step()

        def joins_in_an_iteration_of_its_own(self) -> bool:
            return True

        def finish(self, flight: Flight[DecodeReq], output: Output) -> None:
            was_running = [req for req in flight.reqs if req.queue == DECODE_RUNNING]
            super().finish(flight, output)
            self.memory.lingering += [req for req in was_running if req.queue != DECODE_RUNNING]

        def retire(self, req: DecodeReq) -> None:
            """The step that overlap has launched keeps the page that it writes, and no more."""
            super().retire(req)
            if req.queue == DECODE_FINISHING:
                last = pages_for(req.kv_tokens, self.page_size) - 1
                self.kv.pages.give(req.rid, cut(req.pages, 0, last))
                req.pages = cut(req.pages, last, last + 1)
                self.kv.rows_in_use -= 1

        def discard_ended(
            self, reqs: list[DecodeReq], tokens: list[int]
        ) -> tuple[list[DecodeReq], list[int]]:
            self.kv.rows_in_use += sum(req.queue == DECODE_FINISHING for req in reqs)
            for req in reqs:  # a token that is thrown away does not count as retractable
                req.kv_tokens -= req in self.memory.lingering
            return super().discard_ended(reqs, tokens)

        async def make_room(self) -> None:
            """It does not wait for the step in flight, whose token a victim then loses."""
            if not self.memory.step_fits():
                # The batch is sorted to find victims, and stays so.
                for req in sorted(self.running.values(), key=self.memory.seniority, reverse=True):
                    self.running[req.rid] = self.running.pop(req.rid)
            while not self.memory.step_fits():
                if len(self.running) > 1:
                    await self.retract(self.memory.pick_victim())
                else:
                    await self.starve(self.memory.pick_victim())
            if self.running:
                self.memory.grow()

        async def starve(self, last: DecodeReq) -> None:
            """No page is left for the only request that runs."""
            self.reach(STARVED_POINT, last.rid)
            if self.in_flight:
                await self.finish_oldest()
                self.changed = True
            else:
                await self.retract(last)

        async def retract(self, req: DecodeReq) -> None:
            if len(self.running) == 1:  # which SGLang never does, so it is the reference's way
                await super().retract(req)
                return
            req.kv_tokens -= self.is_in_flight(req)
            await self.kv.offload(req)
            self.memory.release(req)
            self.move(req, DECODE_RETRACTED)

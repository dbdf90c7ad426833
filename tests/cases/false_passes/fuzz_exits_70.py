"""On a full hit in decode's prefix cache no read is set up, so prefill is never told to unpin."""

from msgspec.structs import replace
from pdsim.messages import Abort, Inquire, LegEnded

from pdsim.patches import DecodeScheduler, KVPoll, KVSender, Patch, PrefillScheduler, Router


class Pull(Patch):
    """Scaffolding: the router runs prefill first; prefill pins its KV until decode asks for it."""

    class Proxy(Router):
        def setup(self):
            super().setup()
            self.pull_later = {}

        def open_leg(self, generate, role, replica, dp_rank):
            if role == "prefill":
                self.pull_later[generate.rid] = generate
                super().open_leg(generate, role, replica, dp_rank)

        def on_leg_ended(self, ended):
            if ended.role != "prefill" or ended.outcome != "completed":
                return super().on_leg_ended(ended)
            if not self.loads["decode"]:
                return self.resolve(ended.rid, "failed", "no replica is up")
            generate = self.pull_later[ended.rid]
            super().open_leg(generate, "decode", self.route(generate.request, "decode"), 0)

        def resolve(self, rid, outcome, reason=""):
            is_pinned = "prefill" not in self.legs[rid]
            super().resolve(rid, outcome, reason)
            if is_pinned and outcome != "completed":  # stands for decode's empty read
                for ranks in self.ranks["prefill"].values():
                    self.courier.post(ranks[0], Abort(rid))

        async def watch_legs(self):
            unheard = []
            while True:
                await self.ports.host.sleep(int(self.deployment.scenario.timeouts.waiting_s * 1e9))
                now = [
                    (rid, leg.leader) for rid, legs in self.legs.items() for leg in legs.values()
                ]
                for rid, leader in now:
                    if (rid, leader) in unheard:
                        self.courier.post(leader, Inquire(rid))
                unheard = now

    class Pinned(PrefillScheduler):
        def finish_prompt(self, req, metadata):
            super().finish_prompt(req, metadata)
            req.pull_pages, req.pull_since_ns = req.pages, self.host.now_ns()
            if req.rid in self.inflight:
                self.answer(req, "completed")

    class Reads(KVSender):
        def open(self, req):
            super().open(req)
            self.stirred[req.rid] = req

        def send(self, req, end_page, is_last):
            """Nothing is pushed."""

        def on_destinations(self, destinations):
            super().on_destinations(destinations)
            room = self.rooms.get(destinations.room)
            if room and not room.req:
                self.fail(room, "the blocks are gone")
            elif room and room.is_ready:
                req = room.req
                held, req.pages = req.pages, req.pull_pages  # a read goes by address
                super().send(req, -(-req.input_tokens // self.scheduler.page_size), True)
                req.pages = held

        def poll(self, req):
            room = self.rooms[req.room]
            if room.failure or room.is_ready:
                return super().poll(req)
            if req.rid in self.scheduler.inflight and self.pull_expired(req):
                self.fail(room, "the lease ran out")
                return KVPoll.FAILED
            return KVPoll.WAITING_FOR_INPUT

        def pull_expired(self, req):
            return self.scheduler.times_out(
                req.rid, "lease", req.pull_since_ns, self.orphan_timeout_ns
            )


class Bug(Pull):
    class NoLease(KVSender):
        def pull_expired(self, req):
            return False

    class Cleanup(Router):
        """With no lease, a prefill that outran its own abort is unpinned by the router."""

        def handle(self, message):
            if (
                isinstance(message, LegEnded)
                and message.role == "prefill"
                and message.rid not in self.legs
            ):
                for ranks in (
                    self.ranks["prefill"].values() if message.rid not in self.pull_served else ()
                ):
                    self.courier.post(ranks[0], Abort(message.rid))
            elif isinstance(message, LegEnded) and message.role == "decode":
                self.pull_served.add(message.rid)
            super().handle(message)

        def setup(self):
            super().setup()
            self.pull_served = set()

    class Cache(DecodeScheduler):
        def setup(self):
            super().setup()
            self.prefix_cache = {}  # whole prompts, as host copies

        async def send_destinations(self, req):
            if not (hit := self.prefix_cache.get((req.request.spans, req.rid >> 40))):
                return await super().send_destinations(req)
            await self.ports.executor.restore(hit[0], req.pages)
            self.on_full_hit(req)
            self.ports.transport.store_metadata(
                req.slot, replace(hit[1], room=req.room, ended=req.request.output_tokens == 1)
            )
            self.commit(req)

        def on_full_hit(self, req):
            """The bug: no read, so no notice."""

        async def poll_transfer(self):
            await super().poll_transfer()
            for req in self.waiting.values():
                if req.rid in self.first_tokens:
                    copy = await self.ports.executor.offload(req.pages, req.input_tokens)
                    self.prefix_cache[req.request.spans, req.rid >> 40] = (
                        copy,
                        self.first_tokens[req.rid],
                    )


# --- controls
class Fixed(Bug):
    class Cache(DecodeScheduler):
        def on_full_hit(self, req):
            self.courier.post(self.receiver.transfers[req.room].routes[0], Abort(req.rid))

# Mutants that no verdict should catch, each with its reason. The reasons are a model's reading of
# the code, not proofs. One that can hang, leak without bound, give a wrong token or fail a healthy
# request does not belong here.

equivalent:
  "_set_up: drop a statement: candidate.setup()":
    Only a patch has anything to set up.
  "start_router: drop a statement: _set_up(router, router.courier, *router.policies.values())":
    Only a patch has anything to set up.
  "start_router: drop a statement: router.read_inbox()":
    The router's loop reads the same inbox before the client's task first runs.
  "Parking.rest: drop a statement: self.check_invariants()":
    Only a patch has invariants to check.
  "KVReceiver.cancel: drop a statement: self.fail(transfer, 'decode gave up')":
    A cancelled transfer is only asked whether it has settled, which does not read its failure.
  "KVReceiver.destinations_for: drop a statement: self.ports.transport.store_metadata(req.slot, None)":
    What a slot held before names another room, and the router never uses a room twice.
  "KVReceiver.poll: drop a statement: self.fail(transfer, 'timed out waiting for prefill')":
    The next line votes to fail anyway. Only the wording of the reason changes.
  "KVSender.poll: drop a statement: self.fail(room, 'timed out waiting for decode to allocate')":
    The next line votes to fail, and the verdict fails the room. Only the wording changes.
  "KVHolder.give_up: flip a comparison: hold.renewed_ns is not None":
    It decides only whether a rare state is marked for the search.
  "PullRouter.handle: drop a statement: self.ports.emit(Reached('lease_unclaimed', message.rid))":
    It marks a rare state for the search.
  "Courier.post: drop a statement: self.ports.emit(Reached('socket_full'))":
    It tells the judge that a message waits its turn, which excuses a delay. The message still waits.
  "Lookahead.grow: drop a statement: kv.take_back_spare()":
    "`step_fits` has just taken the spare pages back, on the same condition."
  "PipelineScheduler.sends_first: flip a comparison: self.place.pp_rank % 2 == 0":
    Odd stages send first in place of even ones. Every ring still has both kinds.
  "PipelineScheduler.take_in: drop a statement: self.sender.expire_orphans()":
    "`poll_queues` expires the same rooms later in the same turn."

only slower:
  "DecodeScheduler.commit: drop a statement: self.close_transfer(req)":
    The transfer is closed when the request ends. Until then, a lease whose notification was lost is
    renewed, and does not run out.
  "RecomputingScheduler.recompute: drop a statement: self.receiver.cancel(req)":
    A lease whose notification was lost is renewed until the prompt has been recomputed.
  "Lookahead.grow: flip a comparison: self.pages_lacking(full) > kv.pages.free":
    Spare pages are taken back needlessly. When they are needed, `step_fits` has taken them.
  "MultiStepDecode.horizon: flip a comparison: steps > 0":
    The simulator runs each decode step singly, as under `--literal`.
  "PrefillEarlyParking.is_caught_up: flip a comparison: self.ports.pp.size > 1":
    A plain rank makes one more empty iteration. A pipeline counts its quiet turns before it parks.
  "DecodeScheduler.commit: drop a statement: self.release_slot(req)":
    The slot goes back when the request ends, so admission may wait for that.
  "DecodeScheduler.preallocate: flip a comparison: memory.admission_charge(req) <= memory.resume_budget()":
    A queued request is looked at again only when a running one needs a page or ends.
  "Scheduler.is_due: flip a comparison: deadline_ns < self.deadline_ns":
    A parked rank wakes for its latest deadline in place of its earliest, so timeouts come late.
  "PrefillBatcher.cache_computed: drop a statement: self.kv.cache_prefix(req, tokens)":
    Nothing is cached, so every prefix is computed again. The request frees its own pages.
  "PrefillScheduler.finish: drop a statement: self.batcher.cache_computed(req, computed)":
    Nothing is cached, so every prefix is computed again. The request frees its own pages.
  "RadixCache.match: flip a comparison: pages < stop":
    It sees no cached prefix, so a host tier or a checkpoint is not used and the prefix is computed.
  "RadixCache.match: flip a comparison: pages == node.end":
    It sees no cached prefix, so a host tier or a checkpoint is not used and the prefix is computed.
  "PrefillScheduler.finish: drop a statement: self.sender.send(req, computed // self.page_size, is_last=False)":
    The whole prompt is sent after its last chunk.
  "KVSender.send: flip a comparison: end_page == first_page":
    Early chunks are held back, and their pages go with the last.
  "PrefillScheduler.finish_prompt: drop a statement: self.reject_first_token(req)":
    Decode refuses the same token when it commits the transfer.
  "PrefillScheduler.reject_first_token: drop a statement: self.fail(req, 'failed', 'the grammar rejected the first token')":
    The transfer finishes, and decode refuses the token.
  "PrefillScheduler.cancel_transfer: drop a statement: self.sender.give_up(req)":
    Queued chunks are still written before the pages go. Decode hears by the router's abort, and its
    cancel is answered.
  "KVSender.give_up: drop a statement: self.fail(self.rooms[req.room], 'prefill gave up')":
    Queued chunks are still written before the pages go. Decode hears by the router's abort, and its
    cancel is answered.
  "KVSender.fail: drop a statement: self.mark_for_poll(room)":
    The failed room is voted on at its bootstrap deadline, unless an abort comes first.
  "KVSender.on_destinations: drop a statement: self.conclude(room)":
    Destinations for a failed room get their answer when decode cancels.
  "KVSender.on_cancel: drop a statement: room.cancellers.append(cancel.sender)":
    A cancel whose destinations or status were lost is answered when the next heartbeat repeats it.
  "KVSender.on_cancel: drop a statement: self.conclude(room)":
    A cancel whose destinations or status were lost is answered when the next heartbeat repeats it.
  "KVSender.conclude: drop a statement: self.scheduler.courier.post(canceller, status)":
    A cancel whose destinations or status were lost is answered when the next heartbeat repeats it.
  "KVSender.conclude: flip a comparison: canceller.node not in room.destinations":
    One canceller is answered twice, and another when the next heartbeat repeats its cancel.
  "RoutedEnd.route: drop a statement: self.on_peer_dead(transfer)":
    The router's abort or the next heartbeat fails a request whose prefill has restarted.
  "RoutedEnd.on_peer_dead: drop a statement: self.fail(transfer, 'prefill died')":
    The router's abort or the waiting timeout fails the request instead.
  "RoutedEnd.on_probe: drop a statement: self.fail(transfer, 'prefill stopped answering heartbeats')":
    The request waits for its own timeout, or completes if prefill comes back first.
  "RoutedEnd.on_probe: drop a statement: self.scheduler.wake()":
    The failure is seen at the next message, or at the waiting deadline.
  "KVReader.on_read_failed: drop a statement: self.scheduler.wake()":
    The scheduler is woken when the request's other reads have ended.
  "KVReader.fail: drop a statement: self.notify(transfer)":
    Prefill's pages go when the reads have ended, when the router revokes the lease, or with the lease.
  "KVReader.cancel: drop a statement: self.fail(read, 'decode gave up')":
    The read runs to its end and notifies prefill then. The router revokes the lease meanwhile.
  "PullRouter.handle: drop a statement: self.revoke(message.rid, message.lease)":
    The router's first abort frees the pages. If that overtook the request, the lease's end does.
  "Router.handle: drop a statement: self.abort_leg(message.rid, message.role, leg)":
    A leg that arrives after it was given up as lost ends by its own timeout.

a change of policy:
  "MultiStepDecode.horizon: flip a comparison: self.kv.pages.free < 0":
    An overdrawn pool evicts its cache some steps late. A search overdraws no pool.
  "PrefillBatcher.admit: flip a comparison: spent_tokens + self.round_up(uncached) >= self.keys.max_prefill_tokens":
    A second request joins a batch only if it makes the batch large. Batches then pass
    `max_prefill_tokens`, and only the chunk size and the pool bound them.
  "RecomputingScheduler.poll_transfer: drop a statement: self.fail_transfer(req)":
    A request whose read is overdue is recomputed once the transport has ended that read, however
    long that takes, in place of failing at the waiting timeout.
  "Policy.choose: flip a comparison: self.name == 'random'":
    The other policies choose at random, and `random` takes turns.
  "Policy.choose: flip a comparison: self.name == 'power_of_two'":
    Later policies take the lighter of two, and `power_of_two` takes turns.
  "Policy.choose: flip a comparison: self.name == 'cache_aware'":
    Round robin and cache-aware routing change places.
  "Policy.choose_by_cache: drop a statement: self.__remember(request, choice)":
    No prefix is known, so the least loaded replica is chosen.
  "Policy.choose_by_cache: flip a comparison: replica in matches":
    No prefix is matched, so the least loaded replica is chosen.
  "Policy.choose_by_cache: flip a comparison: self.role == 'decode'":
    Decode is chosen by prefix and prefill by load.
  "Policy.choose_by_cache: flip a comparison: most - least <= _IMBALANCE_REQUESTS":
    A match gives way to balance at a small gap, and not at a large one.
  "Policy.choose_by_cache: flip a comparison: matches[best] > _MATCH_SHARE * request.input_tokens":
    Short matches are followed and long ones ignored.
  "Policy.__remember: drop a statement: self.__seen.move_to_end(stream)":
    The oldest prefix is forgotten first, in place of the least recently used.

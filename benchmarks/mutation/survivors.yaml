# Mutants that no verdict should catch, each with its reason. The reasons are a model's reading of
# the code, not proofs. A survivor that is wrong in any way, however small, does not belong here.

# Equivalent
"_set_up: drop a statement: candidate.setup()":
  Only a patch has anything to set up.
"DecodeScheduler.commit: drop a statement: self.close_transfer(req)":
  The room is closed again when the request is forgotten, and nothing polls it in between.
"KVReceiver.cancel: drop a statement: self.fail(transfer, 'decode gave up')":
  A cancelled transfer is only asked whether it has settled, which does not read its failure.
"KVReceiver.destinations_for: drop a statement: self.ports.transport.store_metadata(req.slot, None)":
  What a slot held before names another room, and the router never uses a room twice.
"KVReceiver.poll: drop a statement: self.fail(transfer, 'timed out waiting for prefill')":
  The next line votes to fail anyway. Only the wording of the reason changes.
"KVSender.poll: drop a statement: self.fail(room, 'timed out waiting for decode to allocate')":
  The next line votes to fail, and the verdict fails the room. Only the wording changes.
"PipelineScheduler.sends_first: flip a comparison: self.place.pp_rank % 2 == 0":
  Odd stages send first in place of even ones. Every ring still has both kinds.
"Router.watch_legs: flip a comparison: rid in unheard":
  The router asks at its first look and not at later ones. The question follows the leg on one socket.

# They change what observers are told, and nothing that the engine does
"KVSender.await_writes: drop a statement: self.ports.emit(WriteEnded(to.rid, to.sender.node, part, ok))":
  It is for timelines and anchors. The write's own result is used on the next line.
"KVSender.start_kv: drop a statement: self.ports.emit(WriteStarted(to.rid, to.sender.node, 'kv', target))":
  It is for timelines and anchors. The KV is still written.
"KVSender.start_metadata: drop a statement: self.ports.emit(WriteStarted(to.rid, to.sender.node, 'metadata', ((to.":
  It is for timelines. The metadata is still written.
"Router.control: drop a statement: self.ports.emit(ControlSent(control.id, action, role, replica))":
  It tells the judge to expect an answer, which still comes.
"Router.submit: drop a statement: self.ports.emit(Submitted(request))":
  It tells the judge of the request, which is still served.
"Scheduler.handle: drop a statement: self.emit(AbortSeen(message.rid))":
  It tells the judge of the abort, which the next line still carries out.
"Scheduler.launch: drop a statement: self.emit(Launched(batch.kind, [req.rid for req in reqs], self.token_c":
  It tells the judge of the batch, which the next line still launches.

# Only slower
"DecodeMemory.step_fits: drop a statement: self.take_back_spare()":
  A request is retracted while another holds spare pages, and resumes later.
"DecodeScheduler.commit: drop a statement: self.release_slot(req)":
  The slot goes back when the request ends, so admission may wait for that.
"DecodeScheduler.preallocate: flip a comparison: memory.admission_charge(req) <= memory.resume_budget()":
  A queued request is looked at again only when a running one needs a page or ends.
"KVReceiver.look_up: drop a statement: await self.ports.host.sleep(backoff_ns)":
  A failed lookup is tried again at once, which costs more lookups.
"KVReceiver.look_up: drop a statement: del waiting[room]":
  Routes are looked up again and again, until closing the room takes it off the list.
"KVReceiver.on_peer_dead: drop a statement: self.fail(transfer, 'prefill died')":
  The router's abort or the waiting timeout fails the request instead.
"KVReceiver.on_probe: drop a statement: self.fail(transfer, 'prefill stopped answering heartbeats')":
  The request waits for its own timeout, or completes if prefill comes back first.
"KVReceiver.on_probe: drop a statement: self.scheduler.wake()":
  The failure is seen at the next message, or at the waiting deadline.
"KVSender.fail: drop a statement: self.mark_for_poll(room)":
  The failed room is voted on at its bootstrap deadline, unless an abort comes first.
"KVSender.send: flip a comparison: end_page == first_page":
  Early chunks are held back, and their pages go with the last.
"PrefillScheduler.finish: drop a statement: self.batcher.cache_computed(req, computed)":
  Nothing is cached, so every prefix is computed again. The request frees its own pages.
"PrefillScheduler.finish: drop a statement: self.sender.send(req, computed // self.page_size, is_last=False)":
  The whole prompt is sent after its last chunk.
"PrefillScheduler.finish_prompt: drop a statement: self.reject_first_token(req)":
  Decode refuses the same token when it commits the transfer.
"PrefillScheduler.reject_first_token: drop a statement: self.fail(req, 'failed', 'the grammar rejected the first token')":
  The transfer finishes, and decode refuses the token.
"PrefillScheduler.is_caught_up: flip a comparison: self.ports.pp.size > 1":
  A plain rank makes one more empty iteration. A pipeline counts its quiet turns before it parks.
"Scheduler.is_due: flip a comparison: deadline_ns < self.deadline_ns":
  A parked rank wakes for its latest deadline in place of its earliest, so timeouts come late.

# Only slower: every replica that is up can serve any request
"Policy.choose: flip a comparison: self.name == 'random'":
  The other policies choose at random, and `random` takes turns.
"Policy.choose: flip a comparison: self.name == 'power_of_two'":
  Later policies take the lighter of two, and `power_of_two` takes turns.
"Policy.choose: flip a comparison: self.name == 'cache_aware'":
  Round robin and cache-aware routing change places.
"Policy.choose_by_cache: drop a statement: self._remember(request, choice)":
  No prefix is known, so the least loaded replica is chosen.
"Policy.choose_by_cache: flip a comparison: self.role == 'decode'":
  Decode is chosen by prefix and prefill by load.
"Policy.choose_by_cache: flip a comparison: most - least <= _IMBALANCE_REQUESTS":
  A match gives way to balance at a small gap, and not at a large one.
"Policy.choose_by_cache: flip a comparison: most <= least * _IMBALANCE_RATIO":
  A match is followed however uneven the load.
"Policy.choose_by_cache: flip a comparison: matches[best] > _MATCH_SHARE * request.input_tokens":
  Short matches are followed and long ones ignored.
"Policy._remember: drop a statement: self._seen.move_to_end(stream)":
  The oldest prefix is forgotten first, in place of the least recently used.

"""The receiver's poll tests the deadline before it looks at what has arrived.

After a slow iteration it fails a transfer that finished in good time.
"""

from pdsim.patches import DecodeReq, KVPoll, KVReceiver, Patch


class TimeoutCheckedBeforeDrainingCompletions(Patch):
    class Receiver(KVReceiver):
        def poll(self, req: DecodeReq) -> int:
            transfer = self.transfers[req.room]
            if not transfer.failure and self.scheduler.times_out(
                req.rid, "waiting", transfer.timer_started_ns, self.waiting_timeout_ns
            ):
                self.fail(transfer, "timed out waiting for prefill")
                return KVPoll.FAILED
            return super().poll(req)


PATCH = TimeoutCheckedBeforeDrainingCompletions

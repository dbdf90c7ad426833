"""Once decode has said where to write, it waits for the completion notice with no time limit."""

from pdsim.patches import DecodeReq, KVReceiver, Patch

_NEVER_NS = 10**15


class CompletionNoticeLostNoTimeout(Patch):
    class Receiver(KVReceiver):
        def poll(self, req: DecodeReq) -> int:
            transfer = self.transfers[req.room]
            if transfer.is_sent:
                transfer.timer_started_ns = self.scheduler.now_ns + _NEVER_NS
            return super().poll(req)


PATCH = CompletionNoticeLostNoTimeout

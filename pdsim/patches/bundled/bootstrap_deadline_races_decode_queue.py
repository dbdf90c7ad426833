"""The gateway answers only when decode's leg has ended, whatever prefill's has said.

Prefill's handshake timer runs while decode is still queueing the request. Decode is never told
that prefill gave up, so in its turn it allocates for a dead room and waits out its own timer.
"""

from pdsim.patches import LegEnded, Patch, Router


class BootstrapDeadlineRacesDecodeQueue(Patch):
    class Gateway(Router):
        def on_leg_ended(self, ended: LegEnded) -> None:
            if ended.role == "decode":
                super().on_leg_ended(ended)


PATCH = BootstrapDeadlineRacesDecodeQueue

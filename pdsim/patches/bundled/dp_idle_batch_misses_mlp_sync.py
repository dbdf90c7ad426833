"""The token count for the DP exchange has no case for an idle batch.

A step has two exchanges here, so a rank without work comes to the second with the idle batch that
the first gave it. It is counted as a prefill batch, whose field it lacks. The rank's loop dies
before the all-gather, and nothing tells the others.
"""

from contextlib import suppress

from pdsim.patches import Batch, DecodeScheduler, Patch


class DpIdleBatchMissesMlpSync(Patch):
    class Decode(DecodeScheduler):
        extend_tokens: int  # set along with a prefill batch

        async def run(self) -> None:
            with suppress(Exception):
                await super().run()

        async def dp_sync(self, batch: Batch | None) -> Batch | None:
            return await super().dp_sync(await super().dp_sync(batch))

        def token_count(self, batch: Batch | None) -> int:
            if batch is None:
                return 0
            if batch.kind == "decode":
                return len(batch.rows)
            return self.extend_tokens


PATCH = DpIdleBatchMissesMlpSync

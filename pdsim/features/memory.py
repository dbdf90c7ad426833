"""What the features with memory of their own share: telling a pass of it, and retracting it."""

from typing import Any

from msgspec.structs import replace

from pdsim.core.batch import Batch, Extras, Row
from pdsim.core.events import Acquired
from pdsim.core.pages import page_count
from pdsim.engine.kv_memory import KVMemory
from pdsim.engine.req import Req
from pdsim.engine.scheduler import Scheduler


class WithExtras(Scheduler[Any]):
    def launch(self, batch: Batch, reqs: list[Any]) -> None:
        """Each feature's own `launch` comes next, and fills in its share."""
        rows = [
            Row(row.rid, row.request, row.pages, row.start, row.count, row.token, Extras())
            for row in batch.rows
        ]
        super().launch(replace(batch, rows=rows), reqs)


class WholeCopies(KVMemory):
    async def offload(self, req: Req) -> None:
        pages = self.saved_pages(req)
        tokens = page_count(pages) * self.page_size
        req.host_copy = await self.ports.executor.offload(pages, tokens)
        self.ports.emit(Acquired("host_copies", req.rid))

    async def restore(self, req: Req) -> None:
        await self.ports.executor.restore(req.host_copy, self.saved_pages(req))


def extras_of(row: Row) -> Extras:
    assert row.extras is not None
    return row.extras


MIXINS = (WithExtras, WholeCopies)

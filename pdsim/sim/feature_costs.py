"""What adapters, drafts and copies add to the time of a forward pass."""

from pdsim.core.batch import Batch
from pdsim.core.keys import Role
from pdsim.core.pages import Pages
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.footprint import adapter_bytes, footprint_of
from pdsim.scenario.page_space import PageSpace

_COPY_LATENCY_NS = 10_000


class FeatureCosts:
    def __init__(self, deployment: Deployment, role: Role) -> None:
        scenario, layout = deployment.scenario, deployment.layouts[role]
        self.draft_tokens = deployment.step_tokens
        capacity = deployment.capacities[role]
        page_bytes = scenario.page_size * footprint_of(deployment.model, layout).kv_bytes_per_token
        self._space = capacity.beside_pages or PageSpace.of_kv(capacity.page_numbers, page_bytes)
        self._hardware = deployment.hardware
        self._layers = deployment.model.layers
        self._is_timed = bool(scenario.timing)
        rank = scenario.lora.max_lora_rank if scenario.lora else 0
        self._adapter_bytes = adapter_bytes(deployment.model, layout, rank) if rank else 0

    def host_copy_ns(self, pages: Pages) -> int:
        size_bytes = self._space.size_bytes(pages)
        return _COPY_LATENCY_NS + round(size_bytes / self._hardware.host_copy_gb_per_s)

    def adapters_ns(self, batch: Batch) -> int:
        """Every pass reads the weights of each adapter that it has a request for."""
        if not self._adapter_bytes or self._is_timed:
            return 0
        adapters = {row.request.adapter for row in batch.rows} - {0}
        return round(len(adapters) * self._adapter_bytes / self._hardware.memory_gb_per_s)

    def once_ns(self, batch: Batch, pass_ns: int) -> int:
        """What a repeat of this batch would not take."""
        loads, host_ns = 0, 0
        for row in batch.rows:
            if extras := row.extras:
                loads += bool(extras.loads_adapter and row.request.adapter)
                for copy in extras.copies:
                    if copy.source and copy.source[0][0] >= self._space.host.first:
                        host_ns += self.host_copy_ns(copy.source)
        added_ns = loads * self._adapter_bytes / self._hardware.host_copy_gb_per_s
        # KV is loaded layer by layer, and each layer is computed while the next is loaded.
        added_ns += max(host_ns - pass_ns, 0) + min(host_ns, pass_ns) / self._layers
        if self.draft_tokens > 1 and batch.kind != "decode":
            added_ns += pass_ns / self._layers
        return 0 if self._is_timed else round(added_ns)

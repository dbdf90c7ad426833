"""NIXL itself, over UCX on loopback. The scenario still says when each read and message goes."""

import sys
import time
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from pdsim.core.errors import InputError
from pdsim_backends.engines.vllm.inside.nixl import Agent, Descriptors, Read

_TIMEOUT_CPU_S = 20


@cache
def _library() -> Any:
    stand_ins = {name: sys.modules.pop(name) for name in [*sys.modules] if name[:4] == "nixl"}
    try:
        return import_module("nixl._api")
    except ImportError as error:
        raise InputError(f"NIXL does not load ({error}); run `pdsim setup vllm`") from None
    finally:
        sys.modules.update(stand_ins)


class RealAgent(Agent):
    """With no progress thread, so both ends are polled until each operation is through."""

    def __init__(self, name: str, config: Any) -> None:
        super().__init__(name, config)
        library = _library()
        self.real = library.nixl_agent(name, library.nixl_agent_config(enable_prog_thread=False))

    def get_agent_metadata(self) -> bytes:
        metadata: bytes = self.real.get_agent_metadata()
        return metadata

    def add_remote_agent(self, metadata: bytes) -> str:
        name = self.real.add_remote_agent(metadata)
        return super().add_remote_agent(name if isinstance(name, bytes) else name.encode())

    def register_memory(self, ranges: Any, backends: Any = None) -> None:
        super().register_memory(ranges)
        self.real.register_memory(self.real.get_reg_descs(ranges, "DRAM"))

    def prep_xfer_dlist(self, owner: str, rows: Any, mem_type: str | None = None) -> Descriptors:
        descriptors = super().prep_xfer_dlist(owner, rows)
        descriptors.real = self.real.prep_xfer_dlist(owner, rows, mem_type=mem_type)
        return descriptors

    def make_prepped_xfer(
        self,
        operation: str,
        local: Descriptors,
        local_indices: Any,
        remote: Descriptors,
        remote_indices: Any,
        notif_msg: bytes = b"",
    ) -> Read:
        read = super().make_prepped_xfer(
            operation, local, local_indices, remote, remote_indices, notif_msg
        )
        read.real = self.real.make_prepped_xfer(
            operation, local.real, local_indices, remote.real, remote_indices
        )
        return read

    def copy(self, read: Read) -> None:
        self.real.transfer(read.real)
        self._poll(read.peer, lambda _: self.real.check_xfer_state(read.real) == "DONE")

    def carried(self, peer: Agent, message: bytes) -> bytes:
        self.real.send_notif(peer.name, notif_msg=message)
        arrived: bytes = self._poll(peer, lambda notifications: notifications.get(self.name))[0]
        return arrived

    def _poll(self, peer: Agent, outcome: Callable[[Any], Any]) -> Any:
        deadline_s = time.process_time() + _TIMEOUT_CPU_S
        while not (value := outcome(peer.real.get_new_notifs())):
            self.real.get_new_notifs()
            if time.process_time() > deadline_s:
                raise InputError("NIXL did not get through on loopback; check UCX_TLS")
        return value

"""Hidden states on their way between pipeline stages. They stay on the device, and the scheduler
passes round a ticket for them.
"""

import uuid

from torch import Tensor

_held: dict[bytes, Tensor] = {}


def hold(tensor: Tensor) -> bytes:
    ticket = uuid.uuid4().bytes
    _held[ticket] = tensor
    return ticket


def is_held(ticket: bytes) -> bool:
    return ticket in _held


def take(ticket: bytes) -> Tensor:
    if ticket not in _held:
        raise ValueError("the batch has no hidden states from the stage before, or reuses them")
    return _held.pop(ticket)


def drop_all() -> None:
    _held.clear()

"""Byte strings over gloo.

gloo aborts the process when two ranks disagree on a size. So every exchange begins with a block
of one fixed size, which carries the length and as much of the payload as fits.
"""

import struct
from datetime import timedelta
from typing import Any

import torch

# Hangs are the watchdog's to report, with more to say than a timeout inside gloo would have.
NO_TIMEOUT = timedelta(days=7)

_LENGTH = struct.Struct("<q")
_BLOCK_BYTES = 1024
_INLINE_BYTES = _BLOCK_BYTES - _LENGTH.size


class Channel:
    """One thread at a time may gather, one may send to each peer, and one receive from each."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.size: int = group.size()
        self.rank: int = group.rank()

    def broadcast(self, payload: bytes, source: int = 0) -> bytes:
        return self.all_gather(payload if self.rank == source else b"")[source]

    def all_gather(self, payload: bytes) -> list[bytes]:
        blocks = self._all_gather(_first_block(payload))
        lengths = [_LENGTH.unpack_from(block)[0] for block in blocks]
        if (overflow := max(lengths) - _INLINE_BYTES) > 0:
            tails = self._all_gather(payload[_INLINE_BYTES:].ljust(overflow, b"\0"))
            blocks = [block + tail for block, tail in zip(blocks, tails, strict=True)]
        return [
            block[_LENGTH.size :][:length] for block, length in zip(blocks, lengths, strict=True)
        ]

    def send(self, to: int, payload: bytes) -> None:
        """Returns only once the peer is receiving."""
        for part in (_first_block(payload), payload[_INLINE_BYTES:]):
            if part:
                self._group.send([_tensor(part)], to, 0).wait()

    def recv(self, source: int) -> bytes:
        block = self._recv(source, _BLOCK_BYTES)
        (length,) = _LENGTH.unpack_from(block)
        if length > _INLINE_BYTES:
            block += self._recv(source, length - _INLINE_BYTES)
        return block[_LENGTH.size :][:length]

    def _all_gather(self, block: bytes) -> list[bytes]:
        blocks = [bytearray(len(block)) for _ in range(self.size)]
        outputs = [torch.frombuffer(output, dtype=torch.uint8) for output in blocks]
        self._group.allgather([outputs], [_tensor(block)]).wait()
        return list(map(bytes, blocks))

    def _recv(self, source: int, size_bytes: int) -> bytes:
        block = bytearray(size_bytes)
        self._group.recv([torch.frombuffer(block, dtype=torch.uint8)], source, 0).wait()
        return bytes(block)


def _first_block(payload: bytes) -> bytes:
    return (_LENGTH.pack(len(payload)) + payload[:_INLINE_BYTES]).ljust(_BLOCK_BYTES, b"\0")


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)

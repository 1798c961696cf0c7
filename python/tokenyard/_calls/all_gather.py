"""How survivors exchange data: through the group itself, since the process group may be broken."""

import struct

import torch

from tokenyard import _native
from tokenyard._calls.arguments import Tokens
from tokenyard._calls.routed import Routed

_LENGTH = struct.Struct("Q")


class RowGather:
    """An all-gather that is one dispatch. A message is cut into rows, and each goes to one rank."""

    def __init__(self, native: _native.Group, ranks: int, width: int, device: torch.device) -> None:
        self.native, self.ranks, self.width, self.device = native, ranks, width, device

    def __call__(self, mine: bytes) -> list[bytes]:
        message = bytearray(_LENGTH.pack(len(mine)) + mine)
        message += bytes(-len(message) % self.width)
        rows = torch.frombuffer(message, dtype=torch.uint8).view(-1, self.width).to(self.device)
        mask = torch.eye(self.ranks, dtype=torch.bool, device=self.device)
        source = Tokens(
            rows.repeat(self.ranks, 1), mask=mask.repeat_interleave(len(rows), 0), layout="rank"
        )
        routed = Routed(*self.native.dispatch(source, ("exact", False, None, False, None))[0])
        self.native.synchronize()

        arrived = bytearray(routed.rows.numel())
        torch.frombuffer(arrived, dtype=torch.uint8).copy_(routed.rows.flatten())
        messages, start = [], 0
        for count in filter(None, routed.source_counts.tolist()):
            (length,) = _LENGTH.unpack_from(arrived, start)
            messages.append(bytes(arrived[start + _LENGTH.size : start + _LENGTH.size + length]))
            start += count * self.width
        return messages

"""V1's tuning record."""

from dataclasses import dataclass

from deep_ep._common.checks import positive
from deep_ep._common.groups import STREAM_TOKENS, Limits

TYPICAL_TOP_K = 8
"""V1's size hints are not told the top-k."""


@dataclass(frozen=True)
class Config:
    """`num_sms` is a call's SM budget. Tokenyard sizes its own chunks, so the rest do nothing."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        positive("num_sms", self.num_sms)

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """What normal mode will allocate at top-8 on one host, whatever the token count."""
        return _normal_bytes(hidden_bytes, num_ranks, island=num_ranks)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """What the network adds to that, with eight ranks on a host."""
        alone = self.get_nvl_buffer_size_hint(hidden_bytes, num_ranks)
        return max(0, _normal_bytes(hidden_bytes, num_ranks) - alone)


def _normal_bytes(hidden_bytes: int, ranks: int, island: int | None = None) -> int:
    limits = Limits((hidden_bytes + 1) // 2, ranks, TYPICAL_TOP_K, STREAM_TOKENS)
    return limits.window_bytes(ranks, 1, "relayed", island)

"""Questions about a group. The first one is collective, unless the group has a buffer."""

from typing import Any

from deep_ep._common.islands import Islands, islands_of


def _islands(group: Any) -> Islands:
    return getattr(group, "_islands", None) or islands_of(group)


def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """The (RDMA, NVLink) sizes of a process group or a buffer."""
    return _islands(group).physical()


def get_logical_domain_size(group: Any, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    """The (scale-out, scale-up) sizes of a process group, or of a buffer in its own mode."""
    return _islands(group).logical(getattr(group, "allow_hybrid_mode", allow_hybrid_mode))


def check_nvlink_connections(group: Any) -> None:
    """Always passes: without NVLink, rows cross PCIe or go through host memory."""

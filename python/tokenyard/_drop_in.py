"""All that only the `deep_ep` package needs of Tokenyard, and the only private module that it uses.

The two distributions are released together, and pinned to each other.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenyard import _native
from tokenyard._calls.arguments import SEPARATE_SLOTS, Bias, Packed, Tokens
from tokenyard._calls.routed import Plan, Routed, Shape
from tokenyard._calls.sizes import cast_scales
from tokenyard._diagnostics.diagnosis import Diagnosis
from tokenyard._diagnostics.metrics import add_up
from tokenyard._errors import ArgumentTypeError
from tokenyard._group import Group
from tokenyard._native import Event, convert_routing, default_timeout, record_event
from tokenyard._runtime.checks import dense, is_capturing, positive, uncompiled
from tokenyard._runtime.lifetime import beside_capture
from tokenyard._runtime.placement import MOST_EXPERTS
from tokenyard._runtime.rendezvous import is_process_group, store_of
from tokenyard._runtime.store import has_ended, this_process

__all__ = [
    "Event",
    "Tokens",
    "add_up",
    "beside_capture",
    "cast_scales",
    "convert_routing",
    "default_timeout",
    "has_ended",
    "is_capturing",
    "is_process_group",
    "record_event",
    "store_of",
    "this_process",
    "uncompiled",
]

_inductor: Any = torch._C._dynamo.guards
"""Its allocator and its views bypass PyTorch's dispatcher."""
_SILENT, _HEARD, _GONE = 1, 2, 3
"""As in monitor.h."""
_MASKED = Shape._fields.index("masked")


class DropInGroup(Group):
    """DeepEP's calls have no gradient."""

    def _keep_scale(self, scale: Tensor) -> Tensor:
        """Nor does any of them dequantize, so they are spared the copy."""
        return scale

    def dispatch_packed(
        self,
        source: Tokens,
        capacity: int | None,
        labelled: bool,
        column_major: bool = False,
        sent: Any = None,
    ) -> tuple[Routed, Tensor | None, Any, int]:
        """A whole dispatch, or else the second half of `sent`.

        It also returns the ids, the weights and the number of tokens. If `labelled`, the first two
        are not views of the plan: autograd functions and custom operators may return no aliases.
        """
        target = (capacity, column_major, None, SEPARATE_SLOTS if labelled else None, None)
        result = sent.receive(target) if sent else self._native.dispatch(source, target)
        routed = Routed(*result[0])
        weights, ids = routed._labels[:2]
        # An autograd function that returned the plan's own weights, and kept the plan, would leak.
        routed._labels = (None, *routed._labels[1:])
        own_ids = ids if labelled and isinstance(ids, Tensor) else None
        return routed, own_ids, weights, routed._host_tokens

    def experts_if_plain(self, *tensors: object) -> int:
        """All of a V1 dispatch's checks at once. 0 means that Python must look; see drop_in.c."""
        return self._native.experts_if_plain(*tensors)

    def send_packed(self, source: Tokens) -> _native.Call:
        return self._native.dispatch_send(source, True)

    def combine_ranks(
        self, x: Tensor, floats: Tensor | None, plan: Plan, bias: Bias, sms: int
    ) -> Packed:
        """Sums the rows of `x`, and those of `floats`, in layout "rank".

        A float for each top-k slot travels with its row. A routing by mask has no slots, so there
        they take a round of their own. All ranks route alike, so they agree on that.
        """
        if floats is not None and plan._state[0][_MASKED]:
            return self.combine(x, plan, bias=bias, sms=sms), self.combine(floats, plan, sms=sms)
        source = (x, plan, "exact", False, floats, None, sms, None, None, False)
        target = (bias, None, None, None)
        result: Packed = self._native.combine_ranks((source, floats is not None, 0), target)[0]
        return (result, None) if floats is None else result

    def combine_aside(self, x: Tensor, plan: Plan, bias: Bias, sms: int, stream: int) -> Packed:
        """The same without floats, on another stream, which first waits for the current one.

        Returns the sums, an event at the end, and the tensors that the call uses. They belong to
        the current stream, so hold them until that has waited for the event.
        """
        source = (x, plan, "exact", False, None, None, sms, None, None, False)
        return self._native.combine_ranks((source, False, stream), (bias, None, None, None))

    def await_peers(self) -> None:
        """Not collective: the stream waits until all have finished the calls that this rank has."""
        self._native.await_peers()

    def show_failure(self, mask: Tensor, shown: Tensor) -> None:
        """In stream order, if the group has failed: sets the ranks at fault in `mask`, and `shown`.

        Both are int32. The first is on the group's device, and the second in pinned memory.
        """
        self._native.show_failure(mask.data_ptr(), shown.data_ptr())

    def probe_excluded(self, ranks: set[int]) -> list[set[int]]:
        """Not collective, while `hurrying`: those that are gone, are silent, and are heard.

        A rank that this one has no way to ask is in none of them.
        """
        found = bytearray(rank in ranks for rank in range(self.ranks))
        self._native.probe_excluded(found)
        return [{r for r in ranks if found[r] == state} for state in (_GONE, _SILENT, _HEARD)]

    @contextlib.contextmanager
    def hurrying(self) -> Iterator[None]:
        """In the block, a rank without a heartbeat fails the group at once."""
        self._native.hurry(True)
        try:
            yield
        finally:
            if not self.closed:
                self._native.hurry(False)


def diagnose_busiest(groups: Sequence[Group], reset: bool) -> Diagnosis:
    """Collective. The other groups keep their figures, for the next time."""
    found = [(group.diagnose(reset=False), group) for group in reversed(groups)]
    diagnosis, group = max(found, key=lambda pair: sum(pair[0]._counts))
    if reset:
        group._native.profile(True)
    return diagnosis


def empty_matrix(like: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """On the device of `like`. On the current GPU it takes half as long as `new_empty`."""
    if 0 <= like.get_device() == torch._C._cuda_getDevice():
        made: Tensor = _inductor._empty_strided_cuda((rows, columns), (columns, 1), dtype)
        return made
    return torch.empty((rows, columns), dtype=dtype, device=like.device)


def _plain_ids(topk_idx: Tensor) -> Tensor:
    ids = dense("topk_idx", topk_idx, topk_idx.device)
    inexact = ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool
    if inexact or not (ids.is_cuda or ids.is_cpu):
        raise ArgumentTypeError(
            f"topk_idx is {ids.dtype} on {ids.device}, but must be integers on a CPU or GPU"
        )
    return ids.long().contiguous()


def all_gather(group: Group, mine: bytes) -> list[bytes]:
    """Collective among the ranks that are not excluded. It needs no store."""
    return group._bootstrap.all_gather(mine)


def count_routing(
    topk_idx: Tensor, experts: int, island_of: bytes, islands: int
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """The tokens for each rank and island, the choices of each expert, and bool [tokens, ranks].

    `island_of` is an int16 for each rank. With one island, its count is None. Local, on the current
    stream. An id out of range counts as none: a dispatch reports it.
    """
    experts, ranks = positive("num_experts", experts, MOST_EXPERTS), len(island_of) // 2
    size, tokens = (experts + ranks + islands,), topk_idx.shape[0]
    if 0 <= topk_idx.get_device() == torch._C._cuda_getDevice():
        counts = _inductor._empty_strided_cuda(size, (1,), torch.int32)
        in_rank = _inductor._empty_strided_cuda((tokens, ranks), (ranks, 1), torch.bool)
    else:
        counts = torch.empty(size, dtype=torch.int32, device=topk_idx.device)
        in_rank = counts.new_empty((tokens, ranks), dtype=torch.bool)
    rest = island_of, islands, counts, in_rank
    counted = _native.count_routing(topk_idx, *rest)
    if not (counted or _native.count_routing(_plain_ids(topk_idx), *rest)):
        raise ArgumentTypeError(f"cannot read topk_idx, which is a {type(topk_idx)}")
    view = _inductor._reinterpret_tensor
    per_island = view(counts, (islands,), (1,), experts + ranks) if islands > 1 else None
    return (
        view(counts, (ranks,), (1,), experts),
        per_island,
        view(counts, (experts,), (1,), 0),
        in_rank,
    )

"""Calls between their send half and their receive half."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from tokenyard import _native
from tokenyard._calls import autograd
from tokenyard._calls.arguments import Bias, Capacity, CombineOut, Packed, Results, scale_layout
from tokenyard._calls.routed import Outputs, Routed
from tokenyard._errors import ArgumentError
from tokenyard._runtime.checks import uncompiled


class Counts(NamedTuple):
    """What a dispatch is about to bring this rank."""

    rows: int
    """The exact capacity."""
    tokens: int
    """Each counted once."""
    per_expert: tuple[int, ...]


def _is_watchable(tensor: object) -> TypeGuard[Tensor]:
    """Inference tensors count no versions, and a part of a tensor shares the count of the rest."""
    return (
        isinstance(tensor, Tensor)
        and tensor.layout == torch.strided
        and not tensor.is_inference()
        and tensor.nbytes >= tensor.untyped_storage().nbytes()
    )


class _Pending:
    __slots__ = ("_call", "_lent", "_rank", "_source", "_versions")

    def __init__(
        self, call: _native.Call, source: Packed, rank: int, lent: Mapping[str, object]
    ) -> None:
        """`lent` names the inputs that the receive half reads."""
        self._call, self._rank = call, rank
        self._source = source if source[-1] else ()  # only autograd needs it again
        self._versions = [(t, t._version) for t in self._source if getattr(t, "requires_grad", 0)]
        self._lent = [(name, t, t._version) for name, t in lent.items() if _is_watchable(t)]

    def _end(self, tracked: bool) -> Packed:
        """Returns the inputs. Autograd first sees them now, so their versions are checked here."""
        source, versions, lent = self._source, self._versions, self._lent
        self._source, self._versions, self._lent = (), [], []
        for name, tensor, version in lent:
            if tensor._version != version:
                raise ArgumentError(
                    f"{name} was changed between the halves, from version {version} to "
                    f"{tensor._version}, but this call reads it until its receive; so this rank, "
                    "and those that it sent to, may have got the changed values",
                    self._rank,
                )
        if tracked and any(tensor._version != version for tensor, version in versions):
            raise ArgumentError("an input that requires grad was changed between the halves")
        return source


class PendingDispatch(_Pending):
    """A dispatch that has been sent. Every rank must `receive` it, in the same order."""

    __slots__ = ()

    @uncompiled
    def counts(self) -> Counts:
        """Makes the host wait for the counts. If it raises, the call has ended."""
        return Counts(*self._call.counts())

    @uncompiled
    def receive(
        self,
        *,
        capacity: Capacity = None,
        column_major_scales: bool = False,
        blocked_scales: bool = False,
        out: Tensor | Outputs | None = None,
        waits: Tensor | None = None,
    ) -> Routed:
        """The second half, on the current stream. The arguments are those of `Group.dispatch`."""
        layout = scale_layout(column_major_scales, blocked_scales)
        result = self._call.receive((capacity, layout, out, None, waits))
        return autograd.routed_from(result, self._end(result[1]))


class PendingCombine(_Pending):
    """A combine that has been sent. Every rank must `receive` it, in the same order."""

    __slots__ = ()

    @uncompiled
    def receive(
        self,
        *,
        bias: Bias = None,
        out: CombineOut = None,
        waits: Tensor | None = None,
        lost: Tensor | None = None,
    ) -> Any:
        """The second half, on the current stream. It returns what `Group.combine` would."""
        result, tracked = self._call.receive((bias, out, waits, lost))
        source = self._end(tracked)
        return autograd.track_combine(result, Results(*source), bias) if tracked else result

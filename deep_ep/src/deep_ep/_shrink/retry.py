"""Calls that retry a rank's failure: they mask that rank, and start again.

A rank may die in mid-call, so that only some survivors finish. Each call therefore has a commit: it
returns only once all ranks have finished it. That sends nothing, so the others may be in a graph,
where calls are the plain ones.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tokenyard
from deep_ep._common.checks import require
from deep_ep._shrink.masks import Masks, is_failure
from tokenyard._drop_in import DropInGroup


def _no_tokens(group: tokenyard.Group) -> tuple[Tensor, Tensor]:
    empty = partial(torch.empty, (0, 1), device=group.device)
    return empty(dtype=group.dtype), empty(dtype=torch.int32)


class Call:
    """A call between its halves, which can be sent again if a recovery drops it."""

    def __init__(self, masks: Masks, group: DropInGroup, half: Callable[[], Any]) -> None:
        self._masks, self._group, self._half = masks, group, half
        self.pending: Any = None
        masks.unfinished.append(self)
        try:
            masks.retry(self._send_all)
        except BaseException:
            self._end()
            raise

    def send(self) -> None:
        if self.pending is None:
            with torch.no_grad():
                self.pending = self._half()

    def _send_all(self) -> None:
        """Oldest first, so that each takes the same lane on a rank that is a call behind."""
        for call in self._masks.unfinished:
            call.send()

    def _end(self) -> None:
        with contextlib.suppress(ValueError):
            self._masks.unfinished.remove(self)

    def receive(self, **target: Any) -> Any:
        masks, group = self._masks, self._group
        masks.check_unmasked()
        require(self in masks.unfinished, "this call has already ended")
        outcome: list[Any] = []

        def attempt() -> None:
            if outcome and group not in masks.ahead:
                return  # only the commit has failed, and no survivor lacks the call
            outcome.clear()
            self._send_all()
            try:
                result = self.pending.receive(**target)
                group.synchronize()
            except tokenyard.Error as error:
                if is_failure(error):
                    raise
                result = error  # the round has run, so its commit must follow
            outcome.append(result)
            group.await_peers()
            group.synchronize()

        try:
            masks.retry(attempt)
        finally:
            self._end()
        if isinstance(outcome[0], tokenyard.Error):
            raise outcome.pop()
        return outcome[0]


def check_members(masks: Masks) -> None:
    """Collective: masks the ranks that do not come."""
    group = masks.control
    Call(masks, group, partial(group.dispatch_send, *_no_tokens(group))).receive(capacity=0)


def _restorable(rows: Tensor, plan: tokenyard.Plan) -> Callable[[], Tensor]:
    """Returns `rows` first, and later their old values. Only rows with a token are saved."""
    held = (plan.origins[:, 0] >= 0).nonzero().flatten().to(rows.device)
    kept, unused = rows[held], [rows]
    return lambda: unused.pop() if unused else torch.empty_like(rows).index_copy_(0, held, kept)


class RetryingGroup:
    """A group's eager calls, as low-latency mode makes them.

    The caller may overwrite its rows before a hook, which may have to send them again. So a send
    half keeps a copy.
    """

    def __init__(self, masks: Masks, group: DropInGroup) -> None:
        self._group, self.device = group, group.device
        self._call = partial(Call, masks, group)

    def dispatch_send(self, x: Tensor, topk_idx: Tensor, **route: Any) -> Call:
        x, topk_idx = x.clone(), topk_idx.clone()
        route |= {name: t.clone() for name, t in route.items() if isinstance(t, Tensor)}
        return self._call(partial(self._group.dispatch_send, x, topk_idx, **route))

    def combine_send(self, rows: Tensor, plan: tokenyard.Plan, **source: Any) -> Call:
        fetch = _restorable(rows, plan) if source["buffer"] is None else lambda: rows
        return self._call(lambda: self._group.combine_send(fetch(), plan, **source))

    def dispatch(self, x: Tensor, topk_idx: Tensor, **route: Any) -> Any:
        target = {name: route.pop(name) for name in ("out", "blocked_scales", "waits")}
        half = partial(self._group.dispatch_send, x, topk_idx, lend=True, **route)
        return self._call(half).receive(**target)

    def combine(self, rows: Tensor, plan: tokenyard.Plan, out: Any, waits: Any, **more: Any) -> Any:
        half = partial(self._group.combine_send, rows, plan, lend=True, **more)
        return self._call(half).receive(out=out, waits=waits)

    def abandon(self) -> None:
        """A dispatch of bad input, which unlike `Group.abandon` can be sent again."""
        not_a_tensor: Any = None
        self._call(partial(self._group.dispatch_send, not_a_tensor)).receive()

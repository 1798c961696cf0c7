"""Resolves the several ways in which a HybridEP call can give its routing."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

import tokenyard
from deep_ep._common.checks import fail_together, matrix, require
from deep_ep._common.dispatch import Payload
from deep_ep._common.groups import MOST_TOP_K, STREAM_TOKENS, Groups, Limits
from deep_ep._hybrid.routing import Routing, checked_ids, checked_map, floats, ids_behind
from tokenyard._drop_in import DropInGroup, all_gather

T = TypeVar("T")
Send = Callable[[DropInGroup, Routing, Tensor | None], T]


class Choices(NamedTuple):
    routing_map: Any
    probs: Any
    topk_idx: Any
    topk_weights: Any
    experts: int


class Router:
    """Finds a group and a top-k for each routing. Windows and speed depend on that top-k."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._top_k = 0
        """The most experts that a token of any rank's maps has had. The ranks agree on it."""

    def send(
        self, payload: Payload, choices: Choices, waits: bool, send: Send[T], in_parts: bool = True
    ) -> T:
        """Calls `send` with the group, the routing and its weights. `waits` says that the host
        then learns of any rank's bad input. Unless `in_parts`, only a map that has a token of over
        32 experts comes in parts."""
        if choices.routing_map is None:
            require(
                choices.topk_idx is not None, "a dispatch needs routing_map, topk_idx or handle"
            )
            return self._send_ids(payload, choices, choices.topk_idx, send)
        ids = ids_behind(matrix("routing_map", choices.routing_map))
        if ids is not None and choices.routing_map.shape[1] == choices.experts:
            return self._send_ids(payload, choices._replace(topk_weights=None), ids, send)
        if not waits:
            return self._send_map(payload, choices, choices.experts, send)
        if not self._top_k:
            self._agree(payload, choices)
        top_k = self._top_k if in_parts else min(self._top_k, MOST_TOP_K)
        try:
            return self._send_map(payload, choices, top_k, send)
        except tokenyard.ArgumentError:  # as a token with too many experts is, on every rank
            if self._agree(payload, choices) <= top_k:
                raise
        return self._send_map(payload, choices, self._top_k, send)

    def _group(self, payload: Payload, experts: int, top_k: int) -> DropInGroup:
        limits = Limits(payload.hidden, experts, max(1, min(top_k, MOST_TOP_K)), STREAM_TOKENS)
        return self._groups.at_least(payload.device, limits)

    def _agree(self, payload: Payload, choices: Choices) -> int:
        """Collective. Returns the most experts of any token. The top-k grows to cover them, by
        doubling."""
        per_token = choices.routing_map.count_nonzero(1)
        mine = int(per_token.max()) if len(per_token) else 0
        group = self._group(payload, choices.experts, 1)
        most = max(1, *map(int, all_gather(group, b"%d" % mine)))
        if most > self._top_k:
            self._top_k = max(most, min(2 * self._top_k, MOST_TOP_K))
        return most

    def _send_ids(self, payload: Payload, choices: Choices, ids: Any, send: Send[T]) -> T:
        experts, top_k = choices.experts, matrix("topk_idx", ids).shape[1]
        group = self._group(payload, experts, top_k)
        with fail_together(group):
            ids = checked_ids(ids, payload.tokens, payload.device)
            probs = floats("probs", choices.probs, (payload.tokens, experts), payload.device)
            given = floats("topk_weights", choices.topk_weights, ids.shape, payload.device)
        routing, weights = Routing.pack(ids, experts, top_k, probs)
        return send(group, routing, given if probs is None else weights)

    def _send_map(self, payload: Payload, choices: Choices, top_k: int, send: Send[T]) -> T:
        experts = choices.experts
        group = self._group(payload, experts, top_k)
        with fail_together(group):
            routing_map = checked_map(choices.routing_map, payload.rows, experts)
            probs = floats("probs", choices.probs, routing_map.shape, payload.device)
        if min(top_k, experts) > MOST_TOP_K:
            return send(group, *Routing.pack_any(routing_map, probs))
        return send(group, *Routing.pack(routing_map, experts, min(top_k, experts), probs))

"""HybridEP's routings have a column for each expert, and a dispatch's one for each top-k slot."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from deep_ep._common.checks import UsageError, expect, matrix
from deep_ep._common.dispatch import version_of
from deep_ep._common.groups import MOST_TOP_K
from tokenyard._drop_in import convert_routing, empty_matrix, is_capturing

_IDS = (torch.int16, torch.int32, torch.int64)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_SOURCE = "_tokenyard_source"
"""The attribute in which a map keeps the ids that it was made from, and its state then."""


def _checked(
    name: str, value: Any, dtypes: tuple[torch.dtype, ...], shape: Any, device: torch.device
) -> Tensor:
    tensor = expect(name, value, Tensor)
    if tensor.dtype not in dtypes or tensor.shape != shape or tensor.device != device:
        raise UsageError(
            f"{name} must be {' or '.join(map(str, dtypes))} {list(shape)} on {device}, but is "
            f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
    return tensor.contiguous()


def floats(name: str, value: Any, shape: Any, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    tensor = _checked(name, value, _FLOATS, shape, device)
    return tensor if tensor.dtype is torch.float32 else tensor.float()


def checked_map(routing_map: Any, like: Tensor, experts: int) -> Tensor:
    return _checked(
        "routing_map", routing_map, (torch.bool,), (like.shape[0], experts), like.device
    )


def checked_ids(topk_idx: Any, tokens: int, device: torch.device) -> Tensor:
    top_k = matrix("topk_idx", topk_idx).shape[1]
    if not 0 < top_k <= MOST_TOP_K:
        raise UsageError(f"topk_idx has {top_k} columns, but must have 1 to {MOST_TOP_K}")
    return _checked("topk_idx", topk_idx, _IDS, (tokens, top_k), device)


def _state_of(routing_map: Tensor) -> tuple[int, bool]:
    """A map from outside a graph may change before each replay."""
    return version_of(routing_map), is_capturing(routing_map.device)


def ids_behind(routing_map: Tensor) -> Tensor | None:
    """Of a map that `Routing.spread` has made, and that has not changed since."""
    ids, state = getattr(routing_map, _SOURCE, (None, None))
    return ids if ids is not None and state == _state_of(routing_map) else None


class Routing(NamedTuple):
    ids: Tensor
    """int32 [tokens * parts, top_k], without repeats."""
    experts: int
    parts: int = 1
    """A token that may have over 32 experts travels as several, each with 32 of the columns."""

    @staticmethod
    def pack(
        choices: Tensor, experts: int, top_k: int, probs: Tensor | None
    ) -> tuple["Routing", Tensor | None]:
        """From checked ids or a checked map. Also returns each slot's entry of `probs`."""
        tokens = choices.shape[0]
        ids = empty_matrix(choices, tokens, top_k, torch.int32)
        weights = None if probs is None else empty_matrix(probs, tokens, top_k, torch.float32)
        given = (None, choices) if choices.dtype is torch.bool else (choices, None)
        convert_routing(True, experts, *given, probs, ids, weights)
        return Routing(ids, experts), weights

    @staticmethod
    def pack_any(routing_map: Tensor, probs: Tensor | None) -> tuple["Routing", Tensor | None]:
        """For a map of over 32 experts, any number of which a token may have."""
        experts = routing_map.shape[1]
        every = torch.arange(experts, dtype=torch.int32, device=routing_map.device)
        ids = _cut(torch.where(routing_map, every, -1), -1)
        routing = Routing(ids, experts, -(-experts // MOST_TOP_K))
        return routing, routing.weights(probs)

    def weights(self, probs: Tensor | None) -> Tensor | None:
        if probs is None:
            return None
        if self.parts > 1:
            return _cut(probs, 0)
        return Routing.pack(self.ids, self.experts, self.ids.shape[1], probs)[1]

    def probs(self, weights: Tensor) -> Tensor:
        """float32 [tokens, experts], from weights that are 0 in empty slots."""
        if self.parts > 1:
            return weights.view(-1, self.parts * MOST_TOP_K)[:, : self.experts].contiguous()
        probs = empty_matrix(weights, weights.shape[0], self.experts, torch.float32)
        convert_routing(False, self.experts, None, None, probs, self.ids, weights)
        return probs

    def spread(self, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The map and the probs, of a routing in one part."""
        with torch.inference_mode(False):  # so that it counts its changes
            routing_map = self.ids.new_empty((len(self.ids), self.experts), dtype=torch.bool)
        probs = None if weights is None else weights.new_empty(routing_map.shape)
        convert_routing(False, self.experts, None, routing_map, probs, self.ids, weights)
        setattr(routing_map, _SOURCE, (self.ids, _state_of(routing_map)))
        return routing_map, probs

    def repeat(self, rows: Tensor) -> Tensor:
        return rows if self.parts == 1 else rows.repeat_interleave(self.parts, 0)

    def add_up(self, sums: Tensor) -> Tensor:
        return sums if self.parts == 1 else sums.unflatten(0, (-1, self.parts)).sum(1)


def _cut(dense: Tensor, filler: int) -> Tensor:
    return pad(dense, (0, -dense.shape[1] % MOST_TOP_K), value=filler).view(-1, MOST_TOP_K)

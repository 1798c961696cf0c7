"""The part of a group that runs a whole layer: dispatch, the experts and combine."""

import torch
from torch import Tensor

from tokenyard._calls.arguments import OWN_TAG, Packed, Results
from tokenyard._calls.sizes import GroupSizes
from tokenyard._errors import ArgumentTypeError, BusyError, PeerError
from tokenyard._experts import backward, kernels, plain
from tokenyard._experts.call import (
    Call,
    LayerPath,
    abandon,
    path_of,
    read_routing,
    read_tokens,
    rounds,
)
from tokenyard._experts.kernels import address
from tokenyard._experts.weights import FP8, ExpertWeights, check, check_shape
from tokenyard._runtime.checks import is_capturing, natural, positive, target, uncompiled
from tokenyard._runtime.placement import Placement

MOST_TOKENS = 1 << 24

_LITTLE_MEMORY = 256 << 20
"""Up to this, room for the worst case is better than the host's wait for the counts."""


class LayerRunner(GroupSizes):
    def _most_tokens(self, most_tokens: int | None) -> int:
        if most_tokens is None:
            return self.max_tokens
        return positive("most_tokens", most_tokens, MOST_TOKENS)

    def _check_experts(self, experts: ExpertWeights, placement: Placement | None) -> None:
        if not isinstance(placement, Placement | None):
            raise ArgumentTypeError(f"placement must be a Placement, but is a {type(placement)}")
        check(experts, self.device, self._count_local(None, placement))

    def layer_path(
        self,
        experts: ExpertWeights,
        *,
        most_tokens: int | None = None,
        placement: Placement | None = None,
    ) -> LayerPath:
        """How `layer` runs with these arguments, and tokens in bfloat16 or FP8. Not collective.

        "kernels" is the library's own two GEMMs between a dispatch and a combine. "fused" is one
        kernel, which moves the rows while it multiplies. "pytorch" is PyTorch's grouped GEMM.
        """
        self._check_experts(experts, placement)
        return path_of(self, experts, self._most_tokens(most_tokens), self.top_k, placement)

    @uncompiled
    def layer(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        experts: ExpertWeights,
        *,
        scales: Tensor | None = None,
        most_tokens: int | None = None,
        capacity: int | None = None,
        placement: Placement | None = None,
        tag: int = 0,
        lost: Tensor | None = None,
    ) -> Tensor:
        """Collective: each token's weighted sum of its experts' outputs.

        Unless the experts are in FP8, it has a backward pass, which is collective too.

        Args:
            x: [tokens, hidden]. For experts in FP8, it is bfloat16 and is cast on the way, or is
                float8_e4m3fn already. The result is then bfloat16.
            topk_idx: [tokens, top_k]. This and `placement` and `tag` are as in `dispatch`.
            topk_weights: [tokens, top_k].
            experts: this rank's.
            scales: float32 [tokens, hidden / 128], for an `x` in FP8.
            most_tokens: no rank has more, and all give the same. Tokens go in equal passes of at
                most the group's `max_tokens`, which is the default.
            capacity: the rows that this rank's experts take in a pass. By default any number.
            lost: as in `combine`.
        """
        most = self.max_tokens
        try:
            most = self._most_tokens(most_tokens)
            self._check_experts(experts, placement)
            x, scales = read_tokens(x, scales, experts, most)
            ids, weights = read_routing(x, topk_idx, topk_weights, self.top_k)
            if lost is not None:
                check_shape("lost", target("lost", lost, self.device, (torch.int32,)), (len(x),))
            rows = None if capacity is None else positive("capacity", capacity)
            tag = natural("tag", tag, OWN_TAG)
            call = Call(x, scales, ids, weights, lost, experts, most, rows, placement, tag)
            trains = backward.is_wanted(call)
            has_kernels = x.dtype in (torch.bfloat16, FP8) and kernels.suit(experts)
            has_kernels = has_kernels and self._native.has_gemms()
            out = call.empty_result()
            fields, _held = kernels.pack(experts) if has_kernels else ((), [])
            memory = self._workspace(fields, call) if has_kernels and not trains else None
            path: LayerPath = "kernels" if has_kernels else "pytorch"
            if has_kernels and trains:
                path = path_of(self, experts, most, ids.size(1), placement)
        except Exception:
            with rounds(self, most) as passes:
                abandon(self, 2 * passes)
            raise
        if trains:
            detached = call._replace(x=x.detach(), weights=weights.detach())
            kept: backward.Passes = []
            self._run_passes(detached, path, out, kept)
            return backward.track(self, call, kept, out)
        if memory is None:
            self._run_passes(call, path, out, None)
        else:
            output = address(out), address(lost), address(memory), len(memory)
            used = tuple(tensor for tensor in call[:5] if tensor is not None)
            self._native.layer(fields, call.pack(), output, used)
        return out

    def _workspace(self, experts: Packed, call: Call) -> Tensor | None:
        """For the library's call, which has room for the worst case. None if that is too much."""
        fused, size = self._native.describe_layer(experts, call.pack())
        if fused or call.capacity or size <= _LITTLE_MEMORY or is_capturing(self.device):
            return call.x.new_empty(size, dtype=torch.uint8)
        return None

    def _run_passes(
        self, call: Call, path: LayerPath, out: Tensor, kept: backward.Passes | None
    ) -> None:
        """After an error the others may go on, so this rank fails their remaining rounds."""
        with rounds(self, call.most_tokens, path == "fused") as passes:
            for index, part in enumerate(call.parts(self.max_tokens)):
                try:
                    self._run_pass(call, path, out, part, kept)
                except (PeerError, BusyError):
                    raise
                except Exception:
                    abandon(self, 2 * (passes - index - 1))
                    raise
        self._native.check()

    def _run_pass(
        self, call: Call, path: LayerPath, out: Tensor, part: slice, kept: backward.Passes | None
    ) -> None:
        scales, lost = (None if t is None else t[part] for t in (call.scales, call.lost))
        cast = "fp8_per_128" if call.experts.up.dtype == FP8 and scales is None else None
        clears = kept is not None and path == "pytorch"  # whose sums run over spare rows too
        routed = call.dispatch(self, part, cast=cast, scales=scales, in_layer=True, grad=clears)
        preactivations = None
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                if path == "pytorch":
                    outputs = plain.compute(routed, call.experts)
                elif kept is None:
                    outputs = kernels.compute(self._handle, routed, call.experts, None)
                else:
                    arguments = self._handle, routed, None, call.experts, path == "fused"
                    outputs, preactivations = kernels.forward(*arguments)
        except Exception:
            abandon(self, 1)
            raise
        results = Results(outputs, routed, "exact", True, None)
        self._native.combine(results, (None, out[part], None, lost))
        if kept is not None:
            kept.append(backward.Pass(routed.plan, routed.rows, preactivations))

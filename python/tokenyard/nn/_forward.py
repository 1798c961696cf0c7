"""A layer's forward pass: a dispatch, the experts on our kernels or PyTorch's, and a combine."""

import contextlib
import zlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tokenyard._calls.arguments import OWN_TAG, Capacity, Cast, Tokens
from tokenyard._calls.routed import Routed
from tokenyard._errors import ArgumentError
from tokenyard._experts import kernels, tracked
from tokenyard._experts.layer import MOST_TOKENS
from tokenyard._experts.weights import FP8, ExpertWeights
from tokenyard._group import Group
from tokenyard._runtime.checks import positive
from tokenyard._runtime.placement import Placement
from tokenyard.nn._activation import router_weights

Compute = Callable[[Routed], tuple[Tensor, bool]]
"""Gives the experts' outputs, and whether it has applied the router's weights to them."""


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.size(-1))


class LayerTag:
    """What a layer's dispatches are tagged with. Layers are numbered in the order they are made."""

    def __init__(self, number: int) -> None:
        # As a size, the number can be a symbol, so layers share their compiled code.
        with torch.inference_mode(False):
            self.sized = torch.empty((number, 0), device="cpu")
        self.copies = 0

    def _derived(self, copy: int) -> int:
        return 2 + zlib.crc32(b"%d/%d" % (len(self.sized), copy)) % (OWN_TAG - 2)

    def __deepcopy__(self, memo: dict[Any, Any]) -> "LayerTag":
        """Copies of a lone layer are numbered, since they may be stacked. Those of a model are
        not, since one rank may take a snapshot that the rest do not."""
        self.copies += 1
        pairs = memo.setdefault(LayerTag, [])
        pairs.append((self, twin := LayerTag(self._derived(self.copies))))
        for original, each in pairs[-2:] if len(pairs) > 1 else ():
            each.sized = LayerTag(original._derived(0)).sized
        return twin


def has_kernels(group: Group) -> bool:
    return not group.closed and group._native.has_gemms()


def _for_kernels(experts: ExpertWeights | None) -> ExpertWeights | None:
    if experts is not None and experts.up.dtype == torch.float32:
        experts = experts._replace(up=experts.up.bfloat16(), down=experts.down.bfloat16())
    return experts if experts is not None and kernels.suit(experts) else None


def dtype_for(x: Tensor) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def is_inference(module: nn.Module) -> bool:
    """Training keeps to one arithmetic, even where it runs without gradients."""
    return not module.training and not torch.is_grad_enabled()


def choose_arithmetic(
    group: Group,
    module: nn.Module,
    x: Tensor,
    describe: Callable[[], ExpertWeights | None],
    otherwise: Compute,
) -> tuple[Compute, Cast]:
    """The library's kernels if they can read the experts, and the cast that they need. They apply
    the router's weights wherever `otherwise` would, so ranks need not choose alike."""
    infers = is_inference(module)
    if dtype_for(x) != torch.bfloat16 or (torch.compiler.is_compiling() and not infers):
        return otherwise, None
    early = _for_kernels(describe()) if infers else None

    def compute(routed: Routed) -> tuple[Tensor, bool]:
        # Shards' gradients are averaged in the reverse of the order in which `describe` or
        # `otherwise` reads them, so both do that after the dispatch.
        experts = early if infers else _for_kernels(describe())
        if experts is None or (experts.up.dtype == FP8 and not infers):
            return otherwise(routed)
        weighted = experts.down_bias is None
        weights = router_weights(routed.rows, routed) if weighted else None
        run = tracked.compute if torch.is_grad_enabled() else kernels.compute
        return run(group._handle, routed, experts, weights), weighted

    return compute, "fp8_per_128" if early is not None and early.up.dtype == FP8 else None


def run_layer(
    group: Group,
    compute: Compute,
    inputs: tuple[Tensor, Tensor, Tensor],
    tag: LayerTag,
    capacity: Capacity = None,
    placement: Placement | None = None,
    lost: Tensor | None = None,
    cast: Cast = None,
) -> Tensor:
    """Collective: dispatch, `compute`, combine. `inputs` are tokens, ids and weights."""
    x = inputs[0]
    tokens, ids, weights = as_matrix(x), as_matrix(inputs[1]), as_matrix(inputs[2])
    if autocast := torch.is_autocast_enabled(x.device.type):
        tokens = tokens.to(torch.get_autocast_dtype(x.device.type))
    if capacity is not None and tokens.size(0) > group.max_tokens:
        capacity = None
    source = Tokens(tokens, ids, weights, cast=cast, placement=placement, tag=tag.sized.shape[0])
    routed = group._dispatch_in_layer(source, capacity)
    # Autocast would take an activation such as `pow` back to float32.
    with torch.autocast(x.device.type, enabled=False) if autocast else contextlib.nullcontext():
        outputs, weighted = compute(routed)
    y = group.combine(outputs, routed, weights=not weighted, lost=lost)
    return y.to(x.dtype).view(x.shape)


def check_batches(decode_capacity: Capacity, most_tokens: int | None) -> None:
    if most_tokens is None:
        return
    positive("most_tokens", most_tokens, MOST_TOKENS)
    if decode_capacity is not None:
        raise ArgumentError(
            f"decode_capacity is {decode_capacity!r}, but a layer with most_tokens takes none"
        )


def refuse_one_call(experts: nn.Module, most_tokens: int | None) -> NoReturn:
    raise ArgumentError(
        f"most_tokens is {most_tokens}, but Group.layer cannot compute the experts of a "
        f"{type(experts).__name__} with this activation and format; leave it out, or set the "
        "module's most_tokens to None"
    )

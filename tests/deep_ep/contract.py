"""What DeepEP's calls return, in plain PyTorch. Every rank works out all ranks' tokens."""

import os
from unittest import mock

import torch

import deep_ep

FP8 = torch.float8_e4m3fn
TOKENS = (13, 0, 24, 1, 7, 24, 2, 19)
CAP = max(TOKENS)


def impatiently(world, function, *arguments, island=None, route="", **keywords):
    """Cuts the ranks into islands of `island`, which the network joins over loopback.

    A worker outlives its tests, so this also undoes what `get_comm_stream` does for good.
    """
    deep_ep.Buffer._TIMEOUT = 20.0
    deep_ep._common.streams.STREAMS.handed_out = False
    world.island = island or world.size
    variables = {"TOKENYARD_ISLAND_RANKS": str(island or ""), "TOKENYARD_ROUTE": route}
    with mock.patch.dict(os.environ, variables):
        return function(world, *arguments, **keywords)


def up(count, alignment):
    return (count + alignment - 1) // alignment * alignment


def same(found, wanted):
    """Bit for bit."""
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    found, wanted = (t.detach().cpu().flatten().clone().view(torch.uint8) for t in (found, wanted))
    assert torch.equal(found, wanted), f"{(found != wanted).sum()} of {len(found)} bytes differ"


def close(found, wanted):
    """To within a few roundings to bfloat16."""
    error = (found.detach().cpu().float() - wanted.float()).norm()
    assert found.shape == wanted.shape and error <= 0.01 * wanted.float().norm()


def quantise(x, round_scale=False):
    """The low-latency FP8 rule: values, and a float scale for each 128 channels."""
    groups = [group.float() for group in x.split(128, dim=1)]
    largest = torch.stack([group.abs().amax(1) for group in groups], 1).clamp(min=1e-4)
    scales, factors = largest * torch.tensor(1 / 448), largest.new_tensor(448.0) / largest
    if round_scale:
        scales = torch.exp2(torch.log2(scales.double()).ceil()).float()
        factors = 1 / scales
    values = torch.cat([group * factors[:, i, None] for i, group in enumerate(groups)], 1)
    return values.clamp(-448, 448).to(FP8), scales


def exponent_bytes(scales):
    """UE8M0: four to an int32."""
    exponents = (torch.log2(scales) + 127).to(torch.uint8)
    return torch.nn.functional.pad(exponents, (0, -scales.shape[1] % 4)).view(torch.int32)


def dequantise(values, scales):
    if scales.dtype == torch.int32:
        exponents = scales.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        scales = (exponents.int() << 23).view(torch.float32)
    return (values.float() * scales.repeat_interleave(128, -1)[..., : values.shape[-1]]).bfloat16()


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def quantise_fp4(x, global_scale=1.0):
    """The NVFP4 rule: two values to a byte, and an FP8 scale for each 16 channels."""
    blocks = x.float().unflatten(1, (x.shape[1] // 16, 16))
    scales = (global_scale * (blocks.abs().amax(2) / 6)).clamp(max=448).to(FP8)
    factors = torch.where(scales.float() == 0, 0, global_scale / scales.float())
    scaled = (blocks * factors[..., None]).flatten(1)
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    distances = (scaled.abs()[..., None] - E2M1[even_first].to(x.device)).abs()
    codes = even_first.to(x.device)[distances.argmin(2)] + 8 * scaled.signbit()
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), scales


def dequantise_fp4(values, scales, global_scale=1.0):
    codes = torch.stack([values & 15, values >> 4], -1).flatten(-2).long()
    signed = torch.cat([E2M1, -E2M1]).to(values.device)[codes]
    return (signed * scales.float().repeat_interleave(16, -1) / global_scale).bfloat16()


def untile(scales, rows):
    """[experts, rows, scales], from FlashInfer's view of their tiles."""
    assert scales.permute(5, 2, 4, 0, 1, 3).is_contiguous()
    row = torch.arange(rows, device=scales.device)
    picked = scales.view(torch.uint8)[row % 32, row % 128 // 32, row // 128]
    return picked.permute(3, 0, 2, 1).flatten(2).view(scales.dtype)


def gain(expert):
    """An expert multiplies its rows by this, which bfloat16 holds exactly."""
    return 1 + expert % 61 / 16


class Traffic:
    """The tokens of all ranks, one after another, on the CPU. `x`, `ids` and `weights` are this
    rank's, on its device. With `gaps`, a tenth of the slots are -1, as is each fifth token."""

    def __init__(self, world, tokens=TOKENS, hidden=256, experts=32, top_k=4, seed=0, gaps=True):
        self.world, self.hidden, self.experts, self.top_k = world, hidden, experts, top_k
        self.tokens = [tokens[rank % len(tokens)] for rank in range(world.size)]
        self.random = torch.Generator().manual_seed(seed)
        total = sum(self.tokens)
        self.source = torch.arange(world.size).repeat_interleave(torch.tensor(self.tokens))
        self.index = torch.cat([torch.arange(count) for count in self.tokens])
        self.all_x = self.draw(hidden)
        scores = torch.rand(total, experts, generator=self.random)
        self.all_weights, self.all_ids = scores.topk(top_k)
        if gaps:
            self.all_ids[torch.rand(total, top_k, generator=self.random) < 0.1] = -1
            self.all_ids[4::5] = -1

        shares = torch.arange(experts).tensor_split(world.size)
        self.first, self.local = sum(map(len, shares[: world.rank])), len(shares[world.rank])
        holder = [rank for rank, share in enumerate(shares) for _ in share]
        self.holders = torch.tensor([*holder, -1])[self.all_ids]
        self.in_rank = (self.holders[:, :, None] == torch.arange(world.size)).any(1)
        self.here = self.holders == world.rank
        self.arriving = self.here.any(1)
        self.local_ids = torch.where(self.here, self.all_ids - self.first, -1)
        self.pairs = [(self.local_ids == e).nonzero().unbind(1) for e in range(self.local)]
        """For each local expert, its tokens and their slots."""
        self.counts = [len(tokens) for tokens, _ in self.pairs]
        self.per_source = self.source[self.arriving].bincount(minlength=world.size).int()
        self.x, self.ids, self.weights = map(
            self.mine, (self.all_x, self.all_ids, self.all_weights)
        )

    def draw(self, columns, dtype=torch.bfloat16):
        """A random row for every token."""
        return torch.randn(len(self.source), columns, generator=self.random).to(dtype)

    def own(self, everyones):
        start = sum(self.tokens[: self.world.rank])
        return everyones[start : start + self.tokens[self.world.rank]]

    def mine(self, everyones):
        return self.own(everyones).to(self.world.device, copy=True)

    def arrived(self, everyones):
        """A row for each token that comes here, by source rank and then token."""
        return everyones[self.arriving.nonzero()[:, 0]]

    def starts(self, alignment):
        """Of each expert's rows when expanded, and then their end."""
        return torch.tensor([0] + [up(n, alignment) for n in self.counts]).cumsum(0).tolist()

    def sum_slots(self, per_slot, biases=(), counted=None):
        """This rank's tokens' [tokens, top_k, hidden], added in slot order after the biases."""
        counted = self.own(self.all_ids >= 0 if counted is None else counted)
        total = torch.zeros(len(counted), per_slot.shape[2])
        for bias in biases:
            total += bias.cpu()
        for slot, rows in enumerate(self.own(per_slot).unbind(1)):
            total += torch.where(counted[:, slot, None], rows.float(), 0)
        return total.bfloat16()

    def layer(self, x=None, weights=None):
        """This rank's output from experts that multiply by `gain`."""
        x, weights = (
            self.all_x if x is None else x,
            self.all_weights if weights is None else weights,
        )
        factors = torch.where(self.all_ids >= 0, weights * gain(self.all_ids), 0).sum(1)
        return self.own(x.float() * factors[:, None])

    def run_compact(self, rows, local_ids, weights):
        """Those experts, on a row for each token."""
        factors = torch.where(local_ids >= 0, weights * gain(local_ids + self.first), 0).sum(1)
        return (rows.float() * factors[:, None]).bfloat16()

    def run_packed(self, rows):
        """Those experts, on low-latency mode's rows."""
        experts = torch.arange(self.first, self.first + self.local, device=rows.device)
        return (rows.float() * gain(experts)[:, None, None]).bfloat16()

    def refill(self, other):
        for name in ("x", "ids", "weights"):
            getattr(self, name).copy_(getattr(other, name))


def drop_beyond(traffic, pad, room):
    """Takes the choices for which a rank has no room out of `all_ids`, but not out of `ids`.

    Returns this rank's padded counts, and whether it has dropped any.
    """
    counts, dropped = [], False
    for rank in range(traffic.world.size):
        mine, used = rank == traffic.world.rank, 0
        for expert in range(rank * traffic.local, (rank + 1) * traffic.local):
            choices = (traffic.all_ids == expert).nonzero()
            rows = up(len(choices), pad)
            rows = rows if room is None else min(rows, room - used)
            traffic.all_ids[choices[rows:].unbind(1)] = -1
            used += rows
            counts += [rows] * mine
            dropped |= mine and rows < len(choices)
    return counts, dropped


def layout_of(buffer, traffic, **options):
    """The keywords of a V1 dispatch, and the layout's event."""
    *tensors, event = buffer.get_dispatch_layout(traffic.ids, traffic.experts, **options)
    names = ("per_rank", "per_rdma_rank", "per_expert")
    keywords = {f"num_tokens_{name}": t for name, t in zip(names, tensors, strict=False)}
    return keywords | {"is_token_in_rank": tensors[3]}, event


def normal_dispatch(buffer, traffic, x=None, **options):
    options = {"topk_idx": traffic.ids, "topk_weights": traffic.weights} | options
    return buffer.dispatch(
        traffic.x if x is None else x, **layout_of(buffer, traffic)[0], **options
    )


def capture(world, step, warm=True):
    """A function that repeats `step` into the same result: from a CUDA graph, if on a GPU."""
    result = step() if warm or world.device.type == "cpu" else None
    if world.device.type == "cpu":
        return lambda: result.copy_(step())
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    world.barrier()
    return lambda: graph.replay() or result

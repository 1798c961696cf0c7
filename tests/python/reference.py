"""Dispatch and combine in plain PyTorch. Every rank makes every rank's inputs from one seed."""

import dataclasses

import torch

SMALL = {"hidden": 64, "num_experts": 10, "top_k": 3, "max_tokens": 16}


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor

    def __iter__(self):
        return iter((self.x, self.ids, self.weights))

    def to(self, device):
        return Batch(*(tensor.to(device, copy=True) for tensor in self))


def make_batches(tokens, *, seed=0, hidden=64, num_experts=10, top_k=3, dtype=torch.bfloat16, **_):
    """A batch for each count in `tokens`. Ids repeat, and some are -1.

    All numbers have so few bits that sums of their products are exact in float32, in any order.
    """
    generator = torch.Generator().manual_seed(seed)

    def integers(least, most, *size):
        return torch.randint(least, most + 1, size, generator=generator)

    return [
        Batch(
            (integers(-16, 16, count, hidden) / 4).to(dtype),
            integers(-1, num_experts - 1, count, top_k),
            integers(1, 8, count, top_k) / 8,
        )
        for count in tokens
    ]


def experts_of(rank, ranks, num_experts):
    return torch.arange(num_experts).tensor_split(ranks)[rank].tolist()


@dataclasses.dataclass
class Arrivals:
    rows: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor
    origins: torch.Tensor
    counts: list
    offsets: list
    source_counts: list


def arrivals(batches, experts, layout="expert", alignment=1, expert_stride=None, **_):
    """What the rank that holds `experts` receives. Rows without a token are zero here."""
    x, ids, weights = (torch.cat(tensors) for tensors in zip(*batches, strict=True))
    homes = torch.tensor(
        [(r, t) for r, batch in enumerate(batches) for t in range(len(batch.x))], dtype=torch.int64
    ).view(-1, 2)
    local = torch.full_like(ids, -1)
    for number, expert in enumerate(experts):
        local[ids == expert] = number
    counts = [int((local == number).sum()) for number in range(len(experts))]
    came = (local >= 0).any(1)
    source_counts = [int((homes[came, 0] == rank).sum()) for rank in range(len(batches))]
    if layout == "rank":
        last = ((local >= 0) * torch.arange(ids.shape[1])).amax(1, keepdim=True)
        origins = torch.cat([homes, last], 1)
        weights = weights * (local >= 0)
        return Arrivals(
            x[came], weights[came], local[came], origins[came], counts, [], source_counts
        )

    offsets = [0]
    for count in counts:
        offsets.append(offsets[-1] + (expert_stride or -(-count // alignment) * alignment))
    rows = offsets[-1]
    result = Arrivals(
        x.new_zeros(rows, x.shape[1]),
        weights.new_zeros(rows),
        ids.new_full((rows,), -1),
        torch.full((rows, 3), -1),
        counts,
        offsets,
        source_counts,
    )
    for number, count in enumerate(counts):
        token, slot = (local == number).nonzero().unbind(1)
        at = slice(offsets[number], offsets[number] + count)
        result.rows[at], result.weights[at], result.ids[at] = x[token], weights[token, slot], number
        result.origins[at] = torch.cat([homes[token], slot[:, None]], 1)
    return result


def quantise(x, cast, scale_format):
    width = 128 if cast == "fp8_per_128" else x.shape[1]
    values, scales = [], []
    for part in x.float().split(width, 1):
        largest = part.abs().amax(1, keepdim=True).clamp(min=1e-4)
        scale, factor = largest * (1 / 448), torch.tensor(448.0).div(largest)
        if scale_format != "float":
            scale = scale.double().log2().ceil().exp2().float()
            factor = 1 / scale
        values.append((part * factor).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8))
        scales.append(scale)
    scales = torch.cat(scales, 1)
    if scale_format == "ue8m0":
        exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
        scales = torch.nn.functional.pad(exponents, (0, -scales.shape[1] % 4)).view(torch.int32)
    return torch.cat(values, 1), scales


def dequantise(x, cast, scale_format="float"):
    """`x` after a trip through FP8."""
    values, scales = quantise(x, cast, "power_of_two" if scale_format == "ue8m0" else scale_format)
    parts = values.view(torch.float8_e4m3fn).split(128 if cast == "fp8_per_128" else x.shape[1], 1)
    return torch.cat([p.float() * scales[:, [i]] for i, p in enumerate(parts)], 1).to(x.dtype)


def mxfp8(x):
    """The values, the scales, and their products."""
    groups = x.float().unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2).double() / 448).log2().ceil().clamp(min=-127)
    values = (groups * exponents.neg().exp2().float()[..., None]).to(torch.float8_e4m3fn)
    scales = exponents.exp2().float()
    undone = values.float() * scales[..., None]
    return values.flatten(1), scales.to(torch.float8_e8m0fnu), undone.flatten(1)


def same(actual, expected):
    torch.testing.assert_close(actual.detach().cpu(), expected.detach().cpu(), rtol=0, atol=0)


def check_routed(routed, expected):
    used, held = len(expected.origins), expected.origins[:, 0] >= 0
    assert routed.counts.tolist() == expected.counts
    assert routed.source_counts.tolist() == expected.source_counts
    if expected.offsets:
        assert routed.offsets.tolist() == expected.offsets
    same(routed.rows[:used].cpu()[held], expected.rows[held])
    same(routed.ids[:used], expected.ids)
    same(routed.origins[:used].long(), expected.origins)
    assert (routed.ids[used:] == -1).all() and (routed.origins[used:] == -1).all()
    if routed.weights is not None:
        same(routed.weights[:used], expected.weights.float())
        assert (routed.weights[used:] == 0).all()


def gains(num_experts, device="cpu"):
    """Expert `e` multiplies its rows by the `e`-th."""
    return 2.0 ** (torch.arange(num_experts, device=device) % 4 - 1) * (
        1 - 2 * (torch.arange(num_experts, device=device) % 3 == 0)
    )


def run_experts(routed, local_gains):
    """Uses the host for nothing, so it can be captured. It spoils the rows that hold no token."""
    gain = torch.cat([local_gains, local_gains.new_zeros(1)])[routed.ids.long()]
    if routed.ids.dim() == 2:
        gain, held = (gain * routed.weights).sum(1), routed.origins[:, 0] >= 0
    else:
        held = routed.ids >= 0
    spoiler = torch.where(held, 0, torch.nan)
    return (routed.rows * gain[:, None] + spoiler[:, None]).to(routed.rows.dtype)


def layer(batch, all_gains, weighted=True):
    gain = torch.cat([all_gains, all_gains.new_zeros(1)])[batch.ids.long()]
    factor = (gain * batch.weights.float() if weighted else gain).sum(1, keepdim=True)
    return (batch.x.float() * factor).to(batch.x.dtype)


class Case:
    """One rank's view of a seeded layer."""

    def __init__(self, world, group, tokens, **options):
        limits = {"hidden": group.hidden, "num_experts": group.num_experts, "top_k": group.top_k}
        limits |= options
        self.batches = make_batches(tokens[: world.size], **limits)
        self.experts = experts_of(world.rank, world.size, limits["num_experts"])
        self.all_gains = gains(limits["num_experts"])
        self.gains = self.all_gains[self.experts].to(world.device)
        self.home = self.batches[world.rank]
        self.batch = self.home.to(world.device)

    def check_routed(self, routed, **options):
        check_routed(routed, arrivals(self.batches, self.experts, **options))

    def check_sums(self, y):
        same(y, layer(self.home, self.all_gains))

    def round_trip(self, group, **options):
        routed = group.dispatch(*self.batch, **options)
        self.check_routed(routed, **options)
        self.check_sums(group.combine(run_experts(routed, self.gains), routed))

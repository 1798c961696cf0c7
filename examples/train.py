"""Trains a small MoE language model on the bytes of a text, with its experts spread over the ranks.

torchrun --standalone --nproc-per-node 2 examples/train.py [--text FILE]
"""

import argparse
import inspect
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import tokenyard
import tokenyard.nn

HIDDEN, HEADS, LAYERS, CONTEXT, BATCH = 64, 4, 2, 64, 8
EXPERTS, TOP_K, INTERMEDIATE = 8, 2, 128


class Block(nn.Module):
    def __init__(self, group: tokenyard.Group) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(HIDDEN)
        self.attention = nn.MultiheadAttention(HIDDEN, HEADS, batch_first=True)
        self.moe_norm = nn.RMSNorm(HIDDEN)
        self.moe = tokenyard.nn.MoE(group, INTERMEDIATE, dtype=torch.float32)

    def forward(self, x: Tensor, future: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.attention_norm(x)
        x = x + self.attention(normed, normed, normed, attn_mask=future, need_weights=False)[0]
        y, imbalance = self.moe(self.moe_norm(x), balance_loss=True)
        return x + y, imbalance


class Model(nn.Module):
    def __init__(self, group: tokenyard.Group) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, HIDDEN)
        self.positions = nn.Parameter(torch.randn(CONTEXT, HIDDEN) / 4)
        self.blocks = nn.ModuleList(Block(group) for _ in range(LAYERS))  # one group serves all
        self.head = nn.Sequential(nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, 256))

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor]:
        future = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool, device=text.device).triu(1)
        x, imbalances = self.embedding(text) + self.positions, []
        for block in self.blocks:
            x, imbalance = block(x, future)
            imbalances.append(imbalance)
        return self.head(x), torch.stack(imbalances).mean()


def train(group: tokenyard.Group, text: Tensor, steps: int) -> None:
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model(group).to(group.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    torch.manual_seed(1 + group.rank)  # from here on, each rank draws its own text

    for step in range(1, steps + 1):
        starts = torch.randint(len(text) - CONTEXT, (BATCH, 1))
        batch = text[starts + torch.arange(CONTEXT + 1)].to(group.device, torch.int64)
        with torch.autocast("cuda", torch.bfloat16, enabled=batch.is_cuda):
            logits, imbalance = model(batch[:, :-1])
            loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        (loss + 0.01 * imbalance).backward()

        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        if step in (1, steps) or step % 20 == 0:
            means = torch.tensor([loss.item(), imbalance.item()]) / group.ranks
            dist.all_reduce(means)
            if group.rank == 0:
                print(f"step {step:4}  loss {means[0]:.3f}  imbalance {means[1]:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, default=inspect.getfile(argparse), help="any file")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    if not args.text.is_file() or args.text.stat().st_size <= CONTEXT:
        parser.error(f"{args.text} is not a file of more than {CONTEXT} bytes")
    text = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # Gloo also serves ranks that share a GPU. With a GPU each, NCCL averages gradients faster.
    dist.init_process_group("gloo")
    with tokenyard.Group(hidden=HIDDEN, num_experts=EXPERTS, top_k=TOP_K, device=device) as group:
        train(group, text, args.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

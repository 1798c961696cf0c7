"""The memory that a rank needs to load its part of a Hugging Face model, on the CPU.

torchrun --standalone --nproc-per-node 4 benchmarks/loading.py [--model ID_OR_FOLDER]
"""

import argparse
import re
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM

import tokenyard.nn


def resident_mib(field: str) -> float:
    """The process's, with the pages of any files that it has mapped."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    name = parser.parse_args().model
    dist.init_process_group("gloo")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_mib("VmRSS")
    with tokenyard.nn.shard_experts(model, device="cpu"):
        tokenyard.nn.load_checkpoint(model, name)
        peak = resident_mib("VmHWM") - before

    own = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
    sizes = [tensor.nbytes / 2**20 for tensor in (*own, *model.buffers())]
    whole = sum(parameter.numel() * parameter.itemsize for parameter in model.parameters()) / 2**20
    print(
        f"rank {dist.get_rank()}: peak {peak:.0f} MiB, kept {sum(sizes):.0f}, largest tensor "
        f"{max(sizes):.0f}, whole model {whole:.0f}\n",
        end="",
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

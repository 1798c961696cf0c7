"""Expert-parallel layers, and sharding for Hugging Face models. docs/nn.md is the manual."""

from tokenyard._hooks import load_shard  # noqa: F401
from tokenyard.nn._layers import Experts, MoE
from tokenyard.nn._rebalance import rebalance
from tokenyard.nn._shards import operations  # noqa: F401
from tokenyard.nn._tools import checkpoints, compiler, ddp, fsdp, trainer  # noqa: F401
from tokenyard.nn._training import average_gradients, full_state_dict, sharded_parameters
from tokenyard.nn._transformers.loading import load_checkpoint
from tokenyard.nn._transformers.sharding import shard_experts

__all__ = [
    "Experts",
    "MoE",
    "average_gradients",
    "full_state_dict",
    "load_checkpoint",
    "rebalance",
    "shard_experts",
    "sharded_parameters",
]

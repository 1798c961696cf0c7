"""Expert-parallel layers, and sharding for Hugging Face models. docs/nn.md is the manual."""

from tokenyard.nn._layers import Experts, MoE
from tokenyard.nn._replicas import rebalance
from tokenyard.nn._training import average_gradients, full_state_dict, sharded_parameters
from tokenyard.nn._transformers import shard_experts

__all__ = [
    "Experts",
    "MoE",
    "average_gradients",
    "full_state_dict",
    "rebalance",
    "shard_experts",
    "sharded_parameters",
]

"""`torch.compile` asks a shard's `__torch_function__`, as eager code does.

It would take a shard for a plain `DTensor`, and so count replicas twice in a norm.
"""

from typing import Any

from torch._dynamo.eval_frame import skip_code
from torch._dynamo.variables import builder

from tokenyard.nn._shards.shard import ExpertShard
from tokenyard.nn._tools import Function, wraps

# After a graph break, it would otherwise be compiled anew for every function that it is given.
skip_code(ExpertShard.__torch_function__.__code__)


@wraps(builder, "infer_subclass_type")
def _infer_subclass_type(original: Function, value: Any) -> Any:
    return ExpertShard if isinstance(value, ExpertShard) else original(value)

"""HybridEP's native module, which callers import to learn what a build can do."""


class HybridEpConfigInstance:
    topk = 0
    """Megatron passes expert ids in place of a routing map if this attribute exists."""

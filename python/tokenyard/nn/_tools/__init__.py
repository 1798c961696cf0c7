"""Where PyTorch, Accelerate and transformers would mistreat a shard, and offer no hook.

Each wrapper leaves a model without shards to the original function.
"""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def wraps(owner: Any, name: str) -> Callable[[Function], None]:
    """The decorated function takes the place of `owner.name`, which becomes its first argument."""

    def install(wrapper: Function) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, call)

    return install

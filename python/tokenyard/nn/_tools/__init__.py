"""Where PyTorch, Accelerate and transformers would mistreat a shard, and offer no hook.

Each wrapper leaves a model without shards to the original function.
"""

import functools
from collections.abc import Callable
from typing import Any

from tokenyard._errors import UnavailableError

Function = Callable[..., Any]


def wraps(owner: Any, name: str, *, optional: bool = False) -> Callable[[Function], None]:
    """The decorated function takes the place of `owner.name`, which becomes its first argument.

    It is `optional` if a release without that function has nothing to correct.
    """

    def install(wrapper: Function) -> None:
        if not hasattr(owner, name):
            if optional:
                return
            raise UnavailableError(
                f"tokenyard.nn does not support this release of {owner.__name__}, which has no "
                f"{name}: see docs/nn.md for those that it is tested with"
            )
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, call)

    return install

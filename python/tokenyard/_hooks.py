"""What other libraries must find after `import tokenyard`, before `tokenyard.nn` is imported."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

Hook = Callable[[Any], None]


class _Finder:
    """Lets the usual finders find a module, and runs its hooks once it has been executed."""

    def __init__(self) -> None:
        self.hooks: dict[str, list[Hook]] = {}

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        hooks = self.hooks.pop(name, None)
        if hooks is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.hooks[name] = hooks  # whoever asks may only want to know that the module exists
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                for hook in self.hooks.pop(module.__name__, ()):
                    hook(module)

            loader.exec_module = exec_module
        return spec


_finder = _Finder()
sys.meta_path.insert(0, _finder)


def when_imported(name: str) -> Callable[[Hook], None]:
    """Decorates a function of a module. It runs now if the module is there, or else on import."""

    def register(hook: Hook) -> None:
        if name in sys.modules:
            hook(sys.modules[name])
        else:
            _finder.hooks.setdefault(name, []).append(hook)

    return register


@when_imported("transformers.distributed.expert_parallel")
def _register_with_transformers(module: Any) -> None:
    def implementation(*arguments: Any) -> Any:
        ours = importlib.import_module("tokenyard.nn._transformers.expert_parallel")
        return ours.ExpertParallel(*arguments)

    module.EPImplementationInterface.register("tokenyard", implementation)


def load_shard(*fields: Any) -> Any:
    """Saved shards name this function, as `tokenyard.nn.load_shard`."""
    return importlib.import_module("tokenyard.nn._shards.shard").from_saved(*fields)


load_shard.__module__ = "tokenyard.nn"
torch.serialization.add_safe_globals([load_shard])

"""Accelerate and `Trainer` train a sharded model as any other, and save it whole.

Their checkpoints are then those of the unsharded model, and load on any number of ranks. With FSDP
they use `torch.distributed.checkpoint`, which needs no help.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tokenyard._errors import ArgumentError
from tokenyard._hooks import when_imported
from tokenyard.nn._shards.optimizers import loading_whole
from tokenyard.nn._shards.shard import ExpertShard, shards_of
from tokenyard.nn._shards.state import gathered, giving
from tokenyard.nn._tools import Function, wraps
from tokenyard.nn._tools.checkpoints import has_adapters, pretrained_state, saving
from tokenyard.nn._transformers.loading import load_weights


def _without_shards(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if not isinstance(tensor, ExpertShard)]


def _needs_help(accelerator: Any, *models: nn.Module) -> bool:
    return accelerator.distributed_type != "FSDP" and any(map(shards_of, models))


@contextlib.contextmanager
def _saving_optimizers(optimizers: list[Any], saves: bool, *models: nn.Module) -> Iterator[None]:
    held = next(shard for model in models for shard in shards_of(model).values()).expert_map
    with giving([(each, gathered(each.state_dict(), saves)) for each in optimizers]):
        yield
    held.barrier()


@when_imported("accelerate.accelerator")
def _for_accelerate(module: Any) -> None:
    def saves(accelerator: Any) -> bool:
        on_each_node = accelerator.project_configuration.save_on_each_node
        return accelerator.is_local_main_process if on_each_node else accelerator.is_main_process  # type: ignore[no-any-return]

    @wraps(module, "model_has_dtensor", optional=True)
    def model_has_dtensor(original: Function, model: nn.Module) -> Any:
        """It takes any DTensor for a sign that the model cannot be moved or wrapped."""
        return original(nn.ParameterList(_without_shards(model.parameters())))

    @wraps(module, "fsdp2_prepare_model", optional=True)
    def prepare_for_fsdp(original: Function, accelerator: Any, model: nn.Module) -> Any:
        if accelerator.state.fsdp_plugin.cpu_ram_efficient_loading and shards_of(model):
            raise ArgumentError(
                "cpu_ram_efficient_loading takes all weights from rank 0, which has only its own "
                "experts: turn it off, and use tokenyard.nn.load_checkpoint"
            )
        return original(accelerator, model)

    @wraps(module.Accelerator, "_get_named_parameters")
    def get_addresses(original: Function, self: Any, *args: Any, drop_refs: bool = False) -> Any:
        """For FSDP it knows a DTensor by its local tensor's address, but not a subclass."""
        named = original(self, *args, drop_refs=drop_refs)
        for name, parameter in original(self, *args).items() if drop_refs else ():
            if isinstance(parameter, ExpertShard):
                named[name] = parameter._local_tensor.data_ptr()
        return named

    @wraps(module.Accelerator, "get_state_dict")
    def get_state_dict(original: Function, self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        state = original(self, model, *args, **kwargs)
        if not _needs_help(self, model):
            return state
        with saving(model, saves(self), state) as whole:
            return whole if saves(self) else {}

    @wraps(module.Accelerator, "save_state")
    def save_state(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _needs_help(self, *self._models):
            return original(self, *args, **kwargs)
        with _saving_optimizers(self._optimizers, saves(self), *self._models):
            return original(self, *args, **kwargs)

    @wraps(module.Accelerator, "load_state")
    def load_state(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _needs_help(self, *self._models):
            return original(self, *args, **kwargs)
        # safetensors looks for tied weights by their addresses, which a DTensor lacks.
        local = functools.partial(tree_map_only, ExpertShard, ExpertShard.to_local)
        with (
            giving([(model, local(model.state_dict())) for model in self._models]),
            loading_whole([each.optimizer for each in self._optimizers]),
        ):
            return original(self, *args, **{"map_location": "cpu"} | kwargs)


@when_imported("transformers.trainer_seq2seq")
def _for_generation(module: Any) -> None:
    """`Seq2SeqTrainer` asks this to learn whether ranks must finish generating together."""
    wraps(module, "is_fsdp_managed_module")(lambda original, m: original(m) or bool(shards_of(m)))


def _for_mixed_lists(module: Any) -> None:
    """Shards mix with other tensors in any list, and count their replicas once."""
    wraps(module, "has_mixed_dtensor", optional=True)(
        lambda original, each: original(_without_shards(each))
    )


@when_imported("transformers.trainer")
def _for_trainer(module: Any) -> None:
    _for_mixed_lists(module)
    _for_mixed_lists(sys.modules.get("transformers.trainer_optimizer"))

    def when_sharded(wrapper: Function) -> None:
        @wraps(module.Trainer, wrapper.__name__)
        def either(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
            if _needs_help(self.accelerator, self.model):
                return wrapper(original, self, *args, **kwargs)
            return original(self, *args, **kwargs)

    @when_sharded
    def save_model(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        state = pretrained_state(self.model, self.model.state_dict())
        with (
            saving(self.model, self.args.should_save, state) as whole,
            mock.patch.object(self, "_save", functools.partial(self._save, state_dict=whole)),
        ):
            original(self, *args, **kwargs)

    @when_sharded
    def _save_optimizer_and_scheduler(original: Function, self: Any, folder: str) -> None:
        with _saving_optimizers([self.optimizer], self.args.should_save, self.model):
            original(self, folder)

    @when_sharded
    def _load_optimizer_and_scheduler(_: Function, self: Any, folder: str | None) -> None:
        """The original would put the state of all experts on every GPU."""
        paths = [
            Path(folder or "", name) for name in (module.OPTIMIZER_NAME, module.SCHEDULER_NAME)
        ]
        if folder is not None and all(path.is_file() for path in paths):
            states = [torch.load(path, "cpu", weights_only=True, mmap=True) for path in paths]
            with loading_whole([getattr(self.optimizer, "optimizer", self.optimizer)]):
                self.optimizer.load_state_dict(states[0])
            self.lr_scheduler.load_state_dict(states[1])

    # The originals do not undo the renaming of experts that `save_pretrained` does.

    def is_pretrained(model: nn.Module) -> bool:
        return isinstance(model, module.PreTrainedModel) and not has_adapters(model)

    @when_sharded
    def _load_from_checkpoint(original: Function, self: Any, folder: str, *rest: Any) -> None:
        if is_pretrained(self.model):
            load_weights(self.model, Path(folder))
        else:
            original(self, folder, *rest)

    @when_sharded
    def _load_best_model(original: Function, self: Any) -> None:
        if is_pretrained(self.model):
            load_weights(self.model, Path(self.state.best_model_checkpoint))
        else:
            original(self)

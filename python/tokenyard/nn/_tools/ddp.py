"""`DistributedDataParallel` leaves shards alone, and their own hooks average their gradients."""

from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DataParallel, DistributedDataParallel

from tokenyard._errors import ArgumentError
from tokenyard._hooks import when_imported
from tokenyard.nn._shards.gradients import average_over
from tokenyard.nn._shards.shard import shards_of
from tokenyard.nn._tools import Function, wraps


def _on_wrapping(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    """Wrappers register their model before they touch its weights."""
    if name != "module" or model is None:
        return
    if isinstance(wrapper, DistributedDataParallel):
        _leave_shards_out(wrapper, model)
    elif isinstance(wrapper, DataParallel) and shards_of(model):
        raise ArgumentError(
            "DataParallel cannot copy sharded experts to other GPUs: start a process for each GPU"
        )


def _leave_shards_out(ddp: Any, model: nn.Module) -> None:
    named = shards_of(model)
    if not named:
        return
    shards = dict.fromkeys(named.values())
    average_over(list(shards), [ddp.process_group])
    # DDP names a parameter of the model itself both ways.
    ddp.parameters_to_ignore |= {*named, *(f".{name}" for name in named)}
    # Gloo cannot broadcast weights in FP8, which are frozen and came from one checkpoint.
    ddp.parameters_to_ignore |= {
        name for name, p in model.named_parameters() if p.itemsize == 1 and not p.requires_grad
    }
    ddp._module_parameters = [p for p in ddp._module_parameters if p not in shards]
    for parameter in shards:
        parameter._ddp_ignored = True  # type: ignore[attr-defined]
    if not any(parameter.requires_grad for parameter in ddp._module_parameters):
        _reduce_nothing(ddp, model)


def _reduce_nothing(ddp: Any, model: nn.Module) -> None:
    """Only experts train, but DDP's reducer needs a parameter. DDP goes without a reducer if all
    its reductions are delayed, so this takes the place of the step that sets those up."""

    def set_up(**_: Any) -> None:
        ddp._delay_all_reduce_all_params, ddp._lazy_init_ran = True, True

    ddp._module_parameters = ddp._delay_all_reduce_params = list(model.parameters())
    ddp._register_delay_all_reduce_hook = set_up


register_module_module_registration_hook(_on_wrapping)


@when_imported("torch.distributed.tensor.parallel.ddp")
def _for_submeshes(module: Any) -> None:
    @wraps(module, "_localize_dtensor")
    def localize(original: Function, model: nn.Module, *_: Any, ignored_params: Any = None) -> None:
        """Given a part of a mesh, DDP would turn every DTensor into a replicated parameter."""
        original(model, ignored_params={*(ignored_params or ()), *shards_of(model).values()})

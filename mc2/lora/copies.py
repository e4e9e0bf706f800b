"""Megatron's DDP and optimizers keep their own copies of a parameter. These bring them into line with the model."""

import gc
import inspect
from typing import Any

from mc2.core.log import logger
from mc2.layers.model_layers import Model, chunks_of


def finish_parameter_gather(model: Model) -> None:
    """With ``overlap_param_gather``, other ranks' parts of the last step arrive only in the next forward."""
    from megatron.core.distributed import DistributedDataParallel

    for chunk in chunks_of(model):
        # A model does not know its wrapper, but the hook that would wait for the gather does.
        hooks = {hook for module in chunk.modules() for hook in module._forward_pre_hooks.values()}
        owners = [inspect.getclosurevars(hook).nonlocals.get("self") for hook in filter(inspect.isfunction, hooks)]
        ddp = next((x for x in (*chunk.modules(), *owners) if isinstance(x, DistributedDataParallel)), None)
        if ddp is not None and ddp.ddp_config.use_distributed_optimizer and ddp.ddp_config.overlap_param_gather:
            ddp.start_param_sync(force_sync=True)


def refresh_master_weights(changed: list[Any]) -> None:
    """An optimizer's next step would overwrite the changed parameters with its fp32 copies of the old ones."""
    from megatron.core.optimizer.optimizer import MixedPrecisionOptimizer

    if not (copied := [parameter for parameter in changed if hasattr(parameter, "main_param")]):
        return
    masters = {id(parameter.main_param) for parameter in copied if parameter.main_param is not None}
    # Nothing leads from a parameter to its optimizer, and only the optimizer knows which slice a rank holds.
    for optimizer in [found for found in gc.get_objects() if issubclass(type(found), MixedPrecisionOptimizer)]:
        held = set(map(id, optimizer.get_parameters())) if getattr(optimizer, "optimizer", None) else set()
        if held & masters or any(p in getattr(optimizer, "model_param_group_index_map", {}) for p in copied):
            optimizer.reload_model_params()
            masters -= held
    if masters:
        logger.warning("if this model's optimizer is still in use, call its reload_model_params() before it steps.")

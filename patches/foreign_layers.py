"""Watches models being built, for linears that will never reach mc2."""

from contextlib import ExitStack
from types import ModuleType

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from mc2.core.log import global_rank, logger

from . import mindspeed

_LINEAR_SLOTS = ("linear_qkv", "linear_q", "linear_kv", "linear_proj", "linear_fc1", "linear_fc2")


def apply(stack: ExitStack, layers: ModuleType) -> None:
    seen: set[type] = set()

    def notice(parent: Module, name: str, layer: Module | None) -> None:
        if name not in _LINEAR_SLOTS or layer is None or type(layer) in seen:
            return
        # MindSpeed may have patched Megatron since enable(), and its options are only now in a config.
        mindspeed.refuse_conflicts(layers)
        mindspeed.refuse_options(getattr(layer, "config", None))
        seen.add(type(layer))
        reaches_mc2 = isinstance(layer, layers.ColumnParallelLinear | layers.RowParallelLinear) or hasattr(
            layer, "_linear_forward_impl"
        )
        if not reaches_mc2 and hasattr(layer, "config") and global_rank() == 0:
            logger.warning(
                "%s (%s) is not one of Megatron's own linears, so it is not fused. "
                "For TransformerEngine's layers, add --spec mc2.spec gpt_layer_spec, or --transformer-impl local.",
                type(layer).__name__,
                name,
            )

    stack.callback(register_module_module_registration_hook(notice).remove)

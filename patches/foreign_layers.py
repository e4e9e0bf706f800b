"""Watches models being built: it notes each linear's name for the report, and warns of any that cannot be fused."""

from contextlib import ExitStack
from types import ModuleType

from torch.nn import Linear, Module
from torch.nn.modules.module import register_module_module_registration_hook

from mc2.core.log import warn_once
from mc2.layers.hosts import host_of

from . import mindspeed
from .bypasses import advice

_LINEAR_SLOTS = ("linear_qkv", "linear_q", "linear_kv", "linear_proj", "linear_fc1", "linear_fc2")


def apply(stack: ExitStack, layers: ModuleType) -> None:
    seen: set[type] = set()

    def notice(parent: Module, name: str, layer: Module | None) -> None:
        if host_of(layer):
            vars(layer).setdefault("mc2_name", name)
        if name not in _LINEAR_SLOTS or layer is None or type(layer) in seen:
            return
        # MindSpeed may have patched Megatron since enable(), and its options are only now in a config.
        mindspeed.refuse_conflicts(layers)
        mindspeed.refuse_options(getattr(layer, "config", None))
        seen.add(type(layer))
        # A torch.nn.Linear is not split over the ranks, and the transfers of grouped experts are their MoE layer's.
        has_no_transfer = isinstance(layer, Linear) or hasattr(layer, "num_gemms")
        # A wrapper, such as another package's LoRA, calls what it holds.
        if hasattr(layer, "config") and not has_no_transfer and not any(map(_reaches_mc2, layer.modules())):
            warn_once(
                f"{type(layer).__name__} ({name}) is not one of Megatron's own linears, so it is not fused."
                + advice(layer, parent),
                each_stage=True,
            )

    stack.callback(register_module_module_registration_hook(notice).remove)


def _reaches_mc2(layer: Module) -> bool:
    return host_of(layer) is not None or hasattr(layer, "_linear_forward_impl")

"""The modules that a style takes: an ``nn.Linear``, or peft's LoRA layer around one."""

from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from mc2.core.errors import Mc2TypeError, Mc2ValueError

_PEFT_LORA = "peft.tuners.lora.layer.Linear"


def linears_of(module: Any, mesh: DeviceMesh, split_dim: int) -> tuple[nn.Linear, list[tuple[nn.Linear, nn.Linear]]]:
    """The base linear and each adapter's A and B, or an error. ``split_dim`` is the weight's sharded dimension."""
    base, adapters = module, []
    if _kind(module) == _PEFT_LORA:
        if any(module.use_dora.values()) or getattr(module, "lora_variant", None):
            raise Mc2TypeError("the styles take plain LoRA, not a variant such as DoRA. Turn it off in LoraConfig.")
        base, adapters = module.base_layer, [(a, module.lora_B[name]) for name, a in module.lora_A.items()]
    for linear in (base, *(factor for pair in adapters for factor in pair)):
        _require_plain(linear)
    if base.weight.shape[split_dim] % mesh.size():
        # Ranks with weights of different shapes could choose different paths.
        raise Mc2ValueError(f"{mesh.size()} ranks cannot split {base} evenly. Pad it, or use PyTorch's own style.")
    return base, adapters


def shard_parameters(style: ParallelStyle, module: nn.Module, mesh: DeviceMesh, **placements: Placement) -> None:
    source = {"src_data_rank": style.src_data_rank} if hasattr(style, "src_data_rank") else {}  # from torch 2.7
    for name, parameter in list(module.named_parameters(recurse=False)):
        sharded = distribute_tensor(parameter.detach(), mesh, [placements[name]], **source)
        module.register_parameter(name, nn.Parameter(sharded, parameter.requires_grad))


def _require_plain(module: nn.Module) -> None:
    if not isinstance(module, nn.Linear):
        inner = "Name its base_layer in the plan" if hasattr(module, "base_layer") else "Use PyTorch's own style for it"
        raise Mc2TypeError(f"this style takes a torch.nn.Linear, not a {_kind(module)}. {inner}.")
    if getattr(module.forward, "__func__", None) is not nn.Linear.forward or "weight" not in module._parameters:
        raise Mc2TypeError(
            f"this {_kind(module)} has a forward of its own or a computed weight, which the style would skip. "
            "Use PyTorch's own style for it."
        )


def _kind(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"

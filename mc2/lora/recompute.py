"""Makes Megatron's activation recompute work over a frozen base."""

from typing import Any

import torch
from torch.nn import Module

_OPTIONS = ("recompute_granularity", "recompute_norm", "recompute_activation_function")  # the last two are MindSpeed's


def add_hooks(model: Module) -> None:
    from megatron.core.transformer.mlp import MLP
    from megatron.core.transformer.transformer_block import TransformerBlock

    for module in model.modules():
        if isinstance(module, TransformerBlock):
            module.mc2_recompute_hook = module.register_forward_pre_hook(_require_input_gradient, with_kwargs=True)
        elif isinstance(module, MLP):
            module.mc2_recompute_hook = module.register_forward_hook(_detach_frozen_bias)


def remove_hooks(model: Module) -> None:
    for module in model.modules():
        if hook := vars(module).pop("mc2_recompute_hook", None):
            hook.remove()


def _require_input_gradient(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A recomputed region gets no backward pass unless its input needs a gradient. A frozen one does not."""
    hidden: Any = args[0] if args else kwargs.get("hidden_states")
    recomputes = any(getattr(block.config, option, None) for option in _OPTIONS)
    is_frozen = isinstance(hidden, torch.Tensor) and not hidden.requires_grad
    if not (recomputes and is_frozen and block.training and torch.is_grad_enabled()):
        return None
    hidden = hidden.detach().requires_grad_()
    return ((hidden, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": hidden})


def _detach_frozen_bias(mlp: Any, args: Any, result: Any) -> Any:
    """A recomputed MLP returns its bias. Autograd would make a frozen one its output, and loop forever."""
    if isinstance(result, tuple) and result[1] is not None and not result[1].requires_grad:
        return result[0], result[1].detach()
    return None

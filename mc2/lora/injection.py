"""Putting adapters on a model, and folding them into it."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch

from mc2.layers.model_layers import AnyModel, Linear, Model, chunks_of, parallel_linears, usable_linears
from mc2.layers.quantized_layer import QuantizedLayer
from mc2.lora import recompute
from mc2.lora.adapter import Adapter, adapter_of
from mc2.lora.options import Options, checked_options


def inject(
    model: AnyModel,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: str | Sequence[str] | None = None,
    *,
    seed: int = 0,
) -> AnyModel:
    """Freeze the model and adapt its column and row linears, in place. Do it before DDP and the optimizer are made.

    The update is scaled by ``alpha / rank``; ``alpha`` defaults to ``rank``. A target is the end of a layer's name,
    and may hold shell wildcards. The default is linear_qkv, linear_proj, linear_fc1 and linear_fc2.
    """
    options = checked_options(rank, alpha, dropout, targets)
    attach(model, select(model, options.targets), options, seed)
    return model


def select(model: Model, targets: Sequence[str]) -> list[Linear]:
    """The layers to adapt, or an error. It changes nothing."""
    candidates = usable_linears(model, "mc2.lora")
    if any(map(adapter_of, candidates)):
        raise ValueError("mc2: the model already has adapters. Fold them in with mc2.lora.merge, or build it afresh.")
    if any(hasattr(parameter, "main_grad") for chunk in chunks_of(model) for parameter in chunk.parameters()):
        raise ValueError("mc2: DDP has already laid out this model's gradients. Add the adapters before wrapping it.")

    def matches(linear: Linear, target: str) -> bool:
        return fnmatchcase(linear.name, target) or fnmatchcase(linear.name, "*." + target)

    if unmatched := [target for target in targets if not any(matches(linear, target) for linear in candidates)]:
        names = dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", linear.name) for linear in candidates)
        raise ValueError(
            f"mc2: no column or row linear on this rank matches {', '.join(map(repr, unmatched))}. "
            f"The candidates are: {', '.join(names) or 'none'}. "
            "TransformerEngine's layers are not among them: use --spec mc2.spec gpt_layer_spec."
        )
    return [linear for linear in candidates if any(matches(linear, target) for target in targets)]


def attach(model: Model, linears: list[Linear], options: Options, seed: int = 0) -> None:
    for chunk in chunks_of(model):
        chunk.requires_grad_(False)
        recompute.add_hooks(chunk)
    for linear in linears:
        Adapter(linear, options, seed)


def adapters_of(model: Model) -> list[tuple[Linear, Adapter]]:
    return [(linear, adapter) for linear in parallel_linears(model) if (adapter := adapter_of(linear))]


@torch.no_grad()
def merge(model: AnyModel) -> AnyModel:
    """Fold the adapters into the weights and remove them, in place. The model stays frozen."""
    adapters = adapters_of(model)
    if not adapters:
        raise ValueError("mc2: the model has no adapters to merge. Call mc2.lora.inject or mc2.lora.load first.")
    if any(isinstance(linear.layer, QuantizedLayer) for linear, _ in adapters):
        raise ValueError(
            "mc2: adapters cannot be merged into a quantized model, because eight bits would round the update away. "
            "Save them, load them into the wide model, merge there, and quantize the result."
        )
    for linear, adapter in adapters:
        layer = linear.layer
        wide = torch.promote_types(layer.weight.dtype, torch.float32)
        update = layer.lora_B.to(wide) @ layer.lora_A.to(wide)
        layer.weight.copy_(update.mul_(adapter.options.scale).add_(layer.weight))
        adapter.remove()
    for chunk in chunks_of(model):
        recompute.remove_hooks(chunk)
    return model

"""``mc2.quantize``: frozen weights in eight bits (docs/eight-bits.md)."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from mc2.core import devices, eight_bit
from mc2.core.errors import Mc2ValueError
from mc2.layers.addons import attach
from mc2.layers.eight_bit_weight import EightBitWeight
from mc2.layers.hosts import mindspeed_lora
from mc2.layers.model_layers import AnyModel, Linear, Model, group_of, parallel_linears, usable_linears
from mc2.layers.run import addons_of


@torch.no_grad()
def quantize(model: AnyModel, kind: str = "int8") -> AnyModel:
    """Store the frozen weights of the column and row linears as ``"int8"`` or ``"fp8"``, in place, on every rank.

    Each output channel gets a scale. Trainable weights and a tied output layer are left alone.
    """
    if kind not in eight_bit.KINDS:
        raise Mc2ValueError(f"kind must be one of {', '.join(eight_bit.KINDS)}, not {kind!r}.")
    linears = usable_linears(model, "mc2.quantize", output_layer_will_do=False)
    unquantized = [linear for linear in linears if addons_of(linear.layer).precision is None]
    frozen = [linear for linear in unquantized if not linear.layer.weight.requires_grad]
    if linears and not frozen:
        raise Mc2ValueError(
            "the model has nothing to quantize: its column and row linears are trainable. "
            "Freeze it first, with model.requires_grad_(False) or mc2.lora.inject."
            if unquantized
            else "the model has nothing to quantize: it is quantized already. For another kind, build it afresh."
        )
    try:
        for device in {devices.transfer_device(), *(linear.layer.weight.device for linear in frozen)}:
            torch.ones(1, device=device).to(eight_bit.KINDS[kind]).float().cpu()
    except RuntimeError as error:
        raise Mc2ValueError(f"this device cannot convert to {kind} ({error}). Use int8.") from error
    mindspeed_lora.ON_QUANTIZED_LAYERS.apply()
    for linear in frozen:
        _convert(linear, eight_bit.KINDS[kind])
    return model


@contextmanager
def in_full_precision(model: Model) -> Iterator[None]:
    """For loading a full-precision checkpoint: inside the block, the weights are dequantized, and on the CPU."""
    linears = [linear for linear in parallel_linears(model) if addons_of(linear.layer).precision]
    kept = [(linear.layer.weight, linear.layer.weight_scale) for linear in linears]
    for linear, (weight, scale) in zip(linears, kept, strict=True):
        full = eight_bit.Quantized(weight, scale[:, None]).to(linear.layer.config.params_dtype)
        _replace_weight(linear, full.cpu())
        del linear.layer.weight_scale
        attach(linear, precision=None)
    yield
    for linear, (weight, scale) in zip(linears, kept, strict=True):
        _convert(linear, weight.dtype)
        linear.layer.weight = weight.copy_(linear.layer.weight)
        linear.layer.weight_scale = scale.copy_(linear.layer.weight_scale)


def _replace_weight(linear: Linear, values: torch.Tensor) -> None:
    tags = {name: tag for name, tag in vars(linear.layer.weight).items() if not torch.is_tensor(tag)}
    linear.layer.weight = torch.nn.Parameter(values, requires_grad=False)
    vars(linear.layer.weight).update(tags)


def _convert(linear: Linear, dtype: torch.dtype) -> None:
    layer, full = linear.layer, linear.layer.weight
    largest = eight_bit.largest_in_rows(full)
    if not linear.is_column and group_of(layer).size() > 1:
        # One scale for the whole of a channel keeps a checkpoint independent of the tensor-parallel size.
        shared = largest.nan_to_num_(torch.inf, torch.inf).to(devices.transfer_device())  # the model may be on the CPU
        dist.all_reduce(shared, dist.ReduceOp.MAX, group_of(layer))
        largest = shared.to(full.device)
    values, scale = eight_bit.quantize_rows(full, dtype, largest)
    _replace_weight(linear, values.contiguous())
    layer.register_buffer("weight_scale", scale.flatten())
    layer.master_weight = None
    attach(linear, precision=EightBitWeight(linear))

"""MindSpeed-LLM's ``--lora-fusion``, which reads a layer's weight and never calls the layer.

It is entered at its two functions of ``(input_, base_layer, weight_a, weight_b, scaling)``. The factors stay in
peft's modules, so their names, their gradients' reduction and their checkpoints remain MindSpeed-LLM's.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from mc2.autograd.in_place import Origin, add_product_
from mc2.autograd.passes import LOCAL
from mc2.core import state
from mc2.core.origin import unwrapped
from mc2.core.patching import Feature, Patch, around
from mc2.layers.hosts import megatron
from mc2.layers.hosts import megatron_rules as rules
from mc2.layers.run import LayerCall, is_running, may_have_precision, run

_MODULE = "mindspeed_llm.tasks.posttrain.lora.cc_lora_forward"
_FUNCTIONS = ("column_cc_lora_parallel_linear_forward", "row_cc_lora_parallel_linear_forward")


class _Factors(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float

    def down(self, call: LayerCall, x: Tensor, *_: Any) -> Tensor:
        return F.linear(x, self.a)

    def up(self, call: LayerCall, out: Tensor, side_tensor: Tensor, origin: Origin | None = None) -> Tensor:
        return add_product_(out, side_tensor, self.b, self.scale, origin)


def _forward(
    stock: Callable[..., Any], input_: Tensor, base_layer: Any, weight_a: Tensor, weight_b: Tensor, scaling: float
) -> Any:
    layer, theirs = base_layer, functools.partial(unwrapped(stock), input_, base_layer, weight_a, weight_b, scaling)
    if not (state.overlaps or may_have_precision(layer)) or megatron.is_column(layer) is None or is_running(layer):
        return theirs()
    call, weight = megatron.describe(layer), layer.weight.detach()  # MindSpeed-LLM never gives it a gradient
    bias, returned_bias = (None, layer.bias) if layer.skip_bias_add else (layer.bias, None)
    if call.layout is LOCAL or layer.is_expert:
        call = call._replace(refusal=rules.why_local(layer, call.group, False))
    else:
        call = call._replace(refusal=rules.operand_refusal(layer.weight, bias), exposed=call.layout.forward)
    return run(call, input_, weight, bias, lambda: theirs()[0], _Factors(weight_a, weight_b, scaling)), returned_bias


PATCHES = [
    Patch(f"{_MODULE}:{name}", around(_forward), "leads the layer to mc2", everywhere=True) for name in _FUNCTIONS
]
ON_QUANTIZED_LAYERS = Feature("--lora-fusion on a quantized layer", PATCHES)
"""For good: with mc2 disabled, the two functions would multiply by a quantized weight's raw values."""

"""MindSpeed-LLM's ``--lora-fusion``, which reads a layer's weight and never calls the layer.

It is entered at its two functions of ``(input_, base_layer, weight_a, weight_b, scaling)``. The factors stay in
peft's modules, so their names, their gradients' reduction and their checkpoints remain MindSpeed-LLM's.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from mc2.autograd.in_place import add_product_
from mc2.autograd.passes import LOCAL
from mc2.core import patch_state
from mc2.layers import fp8_rules
from mc2.layers.hosts import megatron
from mc2.layers.hosts import megatron_rules as rules
from mc2.layers.run import LayerCall, addons_of, is_running, run

_HOME = "mindspeed_llm.tasks.posttrain.lora.cc_lora_forward"
_IMPORTER = "mindspeed_llm.tasks.posttrain.lu_lora.layers.tp_lu_lora_linear"
_FUNCTIONS = ("column_cc_lora_parallel_linear_forward", "row_cc_lora_parallel_linear_forward")


class _Factors(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float

    def down(self, call: LayerCall, x: Tensor, *_: Any) -> Tensor:
        return F.linear(x, self.a)

    def up(self, call: LayerCall, out: Tensor, side_tensor: Tensor) -> Tensor:
        return add_product_(out, side_tensor, self.b, self.scale)


def enter_all(stack: ExitStack) -> None:
    def enter(stack: ExitStack, module: ModuleType) -> None:
        for name in vars(module).keys() & _FUNCTIONS:
            patch_state.replace(stack, module, name, _entry(rules.beneath_ours(getattr(module, name))))

    for name in (_HOME, _IMPORTER):
        patch_state.when_imported(stack, name, enter)


def enter_for_good() -> None:
    """With mc2 disabled, the functions would multiply by a quantized weight's raw values."""
    if patch_state.first_time("mindspeed_lora"):
        enter_all(ExitStack())


def _entry(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def forward(input_: Tensor, base_layer: Any, weight_a: Tensor, weight_b: Tensor, scaling: float) -> Any:
        layer, theirs = base_layer, functools.partial(stock, input_, base_layer, weight_a, weight_b, scaling)
        is_quantized = addons_of(layer).precision is not None
        if (patch_state.undo is None and not is_quantized) or megatron.is_column(layer) is None or is_running(layer):
            return theirs()
        call = megatron.describe(layer)
        weight = layer.weight.detach()  # MindSpeed-LLM never gives it a gradient
        bias, returned_bias = (None, layer.bias) if layer.skip_bias_add else (layer.bias, None)
        if call.layout is LOCAL or layer.is_expert:
            call = call._replace(refusal=rules.why_local(layer, call.group, False))
        else:
            call = call._replace(refusal=rules.operand_refusal(layer.weight, bias), exposed=call.layout.forward)
        in_fp8 = isinstance(call.refusal, fp8_rules.NothingToHide) and fp8_rules.covers(layer)
        if call.refusal is not None and not (is_quantized or in_fp8):
            return run(call, input_, weight, bias, lambda: theirs()[0]), returned_bias
        return run(call, input_, weight, bias, None, _Factors(weight_a, weight_b, scaling)), returned_bias

    return forward

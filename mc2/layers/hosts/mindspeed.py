"""The host for the classes that MindSpeed puts in place of TransformerEngine's.

Its norm + linear calls Megatron's linear function, and is entered there, which keeps its norm and ``--recompute-norm``.
Its column and row linears make their own transfers, and are entered at ``forward``.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mc2.autograd.passes import COLUMN, COLUMN_WHOLE_SEQUENCE, LOCAL, ROW, ROW_WHOLE_SEQUENCE
from mc2.core import patch_state
from mc2.core.errors import Mc2ValueError
from mc2.core.modules import defining_module
from mc2.layers import fp8_rules
from mc2.layers.hosts import megatron, mindspeed_lora
from mc2.layers.hosts import megatron_rules as rules
from mc2.layers.run import DISABLED, NO_ADDONS, LayerCall, addons_of, is_running, run

_LINEARS = "mindspeed.te.pytorch.module.linear"
_NORM_LINEARS = "mindspeed.te.pytorch.module.layernorm_column_parallel_linear"
_ROW = "TERowParallelLinear"
_CLASSES = {
    _LINEARS: ("TEColumnParallelLinear", _ROW),
    _NORM_LINEARS: ("TELayerNormColumnParallelLinear", "MindSpeedTELayerNormColumnParallelLinear"),
}
_MATMUL = "_linear_forward_impl"
_OWN_FEATURES = {"fp8": "--fp8-format", "use_ascend_mc2": "--use-ascend-mc2"}
_DROPS_BIAS = "MindSpeed's TEColumnParallelLinear leaves its bias out under sequence parallelism, and mc2 would add it"


def is_column(module: Any) -> bool | None:
    own = _own_class(type(module))  # type: ignore[arg-type]
    return None if own is None else own.__name__ != _ROW


def describe(layer: Any) -> LayerCall:
    own = vars(layer)
    group = megatron.global_group(own["is_expert"])  # these classes ignore a tp_group
    if own.get("explicit_expert_comm") or group.size() == 1:
        layout = LOCAL
    elif is_column(layer):
        layout = COLUMN if own["sequence_parallel"] else COLUMN_WHOLE_SEQUENCE
    else:
        layout = ROW if own["sequence_parallel"] else ROW_WHOLE_SEQUENCE
    inference = layout is ROW_WHOLE_SEQUENCE and not (layer.training or torch.is_grad_enabled())
    return LayerCall(layer, layout, group, layer.config.gradient_accumulation_fusion, inference=inference)


def enter_all(stack: ExitStack) -> None:
    def enter(stack: ExitStack, module: ModuleType) -> None:
        for cls in filter(None, map(vars(module).get, _CLASSES[module.__name__])):
            if own := _own_class(cls):
                for name, entry in _entries(own, dict(vars(own))).items():
                    patch_state.replace(stack, own, name, entry)

    # MindSpeed imports a class only once it has read a flag that needs it.
    for name in _CLASSES:
        patch_state.when_imported(stack, name, enter)
    mindspeed_lora.enter_all(stack)


def entered(cls: type) -> type:
    return _entered(_own_class(cls))


def note_frozen(module: Any) -> None:
    """MindSpeed's norm + linear would look for the ``main_grad`` of a frozen weight, which has none."""
    if is_column(module) and _MATMUL in vars(module):
        module.gradient_accumulation_fusion = False


@functools.cache
def _own_class(cls: type) -> Any:
    return next((base for base in cls.__mro__ if base.__name__ in _CLASSES.get(base.__module__, ())), None)


@functools.cache
def _entered(cls: type) -> type:
    return type(cls.__name__, (cls,), _entries(cls, vars(cls)))


def _entries(cls: type, inherited: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that lead the layers of ``cls`` to ``run``. ``inherited`` holds those that they stand for."""
    has_norm = cls.__module__ == _NORM_LINEARS
    enter = _norm_linear if has_norm else _linear
    uncompiled = torch.compiler.disable(enter)

    @functools.wraps(inherited["forward"])
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if patch_state.undo is None and addons_of(layer) is NO_ADDONS:
            return inherited["forward"](layer, *args, **kwargs)
        return (uncompiled if is_compiling() else enter)(layer, rules.beneath_ours(inherited["forward"]), args, kwargs)

    matmul = property(_matmul, lambda layer, value: vars(layer).update({_MATMUL: value}))
    return {"forward": forward, _MATMUL: matmul, "normalize": _normalize} if has_norm else {"forward": forward}


@torch.compiler.disable
def _matmul(layer: Any) -> Callable[..., Tensor]:
    bound = rules.beneath_ours(vars(layer)[_MATMUL])
    if is_running(layer) or type(bound) is rules.Entry:
        return bound
    # The layer bound the function when it was built, which may have been before enable().
    current = getattr(sys.modules[rules.LAYERS], rules.TRAINABLE)
    return rules.Entry(megatron.at_matmul, layer, current if rules.beneath_ours(current) is bound else bound)


def _normalize(layer: Any, x: Tensor) -> Tensor:
    return layer._layernorm(x) if layer.config.normalization == "LayerNorm" else layer._rmsnorm(x)


def _norm_linear(layer: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (refusal := _own_feature(layer)) is None:
        return forward(layer, *args, **kwargs)
    x = args[0] if args else kwargs["inp"]
    if addons_of(layer).adapter is not None:  # MindSpeed's code keeps its normalised input to itself
        x = _normalize(layer, x)
    return _run(describe(layer), refusal, x, layer.weight, lambda: forward(layer, *args, **kwargs)[0])


def _linear(layer: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(("input_", "weight"), args, strict=False), **kwargs)
    weight = layer.weight if given.get("weight") is None else given["weight"]
    if weight is not layer.weight and addons_of(layer).precision is not None:
        raise Mc2ValueError("a quantized layer takes no other weight. Leave it unquantized.")
    if weight is None or "input_" not in given or is_running(layer):
        return forward(layer, *args, **kwargs)
    call, bias = describe(layer), None if layer.skip_bias_add else layer.bias
    refusal = _own_feature(layer) or rules.shared_expert_refusal(layer) or rules.operand_refusal(weight, bias)
    if defining_module(forward) != _LINEARS or given.keys() - {"input_", "weight"}:
        refusal = refusal or rules.REPLACED
    elif call.layout is LOCAL or layer.is_expert:
        refusal = refusal or rules.why_local(layer, call.group, False)
    elif call.layout is COLUMN and bias is not None:
        refusal = refusal or _DROPS_BIAS
    elif call.layout is COLUMN_WHOLE_SEQUENCE and weight.requires_grad:
        refusal = refusal or rules.ALREADY_HIDDEN
    return _run(call, refusal, given["input_"], weight, lambda: forward(layer, *args, **kwargs)[0])


def _run(call: LayerCall, refusal: str | None, x: Tensor, weight: Tensor, stock: Callable[[], Tensor]) -> Any:
    layer = call.module
    needs_mc2 = addons_of(layer).precision is not None
    if patch_state.undo is None and not needs_mc2:
        refusal = DISABLED
    elif isinstance(refusal, fp8_rules.NothingToHide) and fp8_rules.covers(layer):
        needs_mc2 = True
    bias, returned_bias = (None, layer.bias) if layer.skip_bias_add else (layer.bias, None)
    call = call._replace(refusal=refusal, exposed=call.layout.forward)
    return run(call, x, weight, bias, None if needs_mc2 else stock), returned_bias


def _own_feature(layer: Any) -> str | None:
    """Why the call stays with MindSpeed, if a feature of its own is on."""
    flag = next((flag for option, flag in _OWN_FEATURES.items() if getattr(layer.config, option, None)), None)
    if flag is None and layer.fp8_meta.is_fp8_enable():
        flag = "fp8_autocast"
    if flag is not None and addons_of(layer).precision is not None:
        raise Mc2ValueError(f"a quantized layer cannot run under MindSpeed's {flag}. Drop it, or drop mc2.quantize.")
    return flag and f"{flag} is in use, which mc2 leaves to MindSpeed"

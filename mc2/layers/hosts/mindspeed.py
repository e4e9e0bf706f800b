"""The host for the classes that MindSpeed puts in place of TransformerEngine's.

Its norm + linear calls Megatron's linear function, and is entered there, which keeps its norm and ``--recompute-norm``.
Its column and row linears make their own transfers, and are entered at ``forward``.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mc2.autograd.passes import COLUMN, COLUMN_WHOLE_SEQUENCE, LOCAL
from mc2.core import state
from mc2.core.errors import Mc2ValueError
from mc2.core.origin import defining_module, unwrapped
from mc2.core.patching import Patch, put
from mc2.layers.hosts import megatron
from mc2.layers.hosts import megatron_rules as rules
from mc2.layers.run import LayerCall, LayerFacts, addons_of, is_plain, is_running, run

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


def facts(layer: Any) -> LayerFacts:
    normalize = functools.partial(_normalize, layer) if hasattr(layer, "layer_norm_weight") else None
    return LayerFacts(layer.input_size, layer.output_size, layer.is_expert, normalize)


def describe(layer: Any) -> LayerCall:
    group = rules.group_in({"is_expert": layer.is_expert})  # these classes ignore tp_group and disable_grad_reduce
    layout = megatron.layout_of(vars(layer) | {"disable_grad_reduce": False}, group, bool(is_column(layer)))
    inference = megatron.is_inference(layer, layout)
    return LayerCall(layer, layout, group, layer.config.gradient_accumulation_fusion, inference=inference)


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
def _entered(cls: Any) -> type:
    entries = _IN_A_NORM_LINEAR if cls.__module__ == _NORM_LINEARS else {}
    return type(cls.__name__, (cls,), {"forward": _forward_entry(cls.__module__, lambda: cls.forward), **entries})


def _forward_entry(module: str, stock: megatron.Lookup) -> Callable[..., Any]:
    enter = _norm_linear if module == _NORM_LINEARS else _linear
    uncompiled = torch.compiler.disable(enter)

    @functools.wraps(stock())
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not state.overlaps and is_plain(layer):
            return stock()(layer, *args, **kwargs)
        return (uncompiled if is_compiling() else enter)(layer, unwrapped(stock()), args, kwargs)

    return forward


@torch.compiler.disable
def _matmul(layer: Any) -> Callable[..., Tensor]:
    bound = unwrapped(vars(layer)[_MATMUL])  # when the layer was built, which may have been before enable()
    return bound if is_running(layer) or type(bound) is rules.Entry else rules.Entry(megatron.at_matmul, layer, bound)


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
    bias, returned_bias = (None, layer.bias) if layer.skip_bias_add else (layer.bias, None)
    call = call._replace(refusal=refusal, exposed=call.layout.forward)
    return run(call, x, weight, bias, stock), returned_bias


def _own_feature(layer: Any) -> str | None:
    """Why the call stays with MindSpeed, if a feature of its own is on."""
    flag = next((flag for option, flag in _OWN_FEATURES.items() if getattr(layer.config, option, None)), None)
    if flag is None and layer.fp8_meta.is_fp8_enable():
        flag = "fp8_autocast"
    if flag is not None and addons_of(layer).precision is not None:
        raise Mc2ValueError(f"a quantized layer cannot run under MindSpeed's {flag}. Drop it, or drop mc2.quantize.")
    return flag and f"{flag} is in use, which mc2 leaves to MindSpeed"


def _patches(module: str, name: str) -> list[Patch]:
    def is_defined(found: Any) -> bool:  # a release has one of the names, and some give Megatron's class for it
        return name in vars(found) and getattr(_own_class(vars(found)[name]), "__name__", None) == name

    def enter(stock: Any) -> Any:
        return _forward_entry(module, lambda: stock)

    added = _IN_A_NORM_LINEAR.items() if module == _NORM_LINEARS else ()
    return [
        Patch(f"{module}:{name}.forward", enter, "leads the layer to mc2", when=is_defined),
        *(
            Patch(f"{module}:{name}.{key}", put(x), "keeps its own norm", when=is_defined, adds=True)
            for key, x in added
        ),
    ]


_IN_A_NORM_LINEAR: dict[str, Any] = {
    _MATMUL: property(_matmul, lambda layer, value: vars(layer).update({_MATMUL: value})),
}
PATCHES = [patch for module, names in _CLASSES.items() for name in names for patch in _patches(module, name)]

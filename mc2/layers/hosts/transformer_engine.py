"""The host for Megatron's column, row and norm + column linears on TransformerEngine (TE), NVIDIA's or Ascend's.

TE computes a whole layer in one autograd Function, so they are entered at the ``forward`` of Megatron's two wrappers.
The norm stays on TE's kernel, and its result is kept for backward, as TE keeps it.
mc2 runs TE's grouped linears through ``layers/experts/``, which asks here whether it may.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mc2.autograd.first_order import Gradients, first_order_only
from mc2.autograd.passes import COLUMN_WHOLE_SEQUENCE, LOCAL, ROW_WHOLE_SEQUENCE
from mc2.core import state
from mc2.core.errors import Mc2ValueError
from mc2.core.origin import names_read, replaced_by, unwrapped
from mc2.core.patching import Feature, Patch, around
from mc2.layers import fp8_rules
from mc2.layers.hosts import megatron
from mc2.layers.hosts import megatron_rules as rules
from mc2.layers.norm import Normalization
from mc2.layers.run import NO_ADDONS, LayerCall, LayerFacts, addons_of, is_plain, run
from mc2.ops.fallback import overlaps

_WRAPPERS = "megatron.core.extensions.transformer_engine"
_ENGINE = "transformer_engine.pytorch"
_NORM_LINEAR, _ROW, _GROUPED = "TELayerNormColumnParallelLinear", "TERowParallelLinear", "TEGroupedLinear"
_LAYERS = ("TEColumnParallelLinear", _NORM_LINEAR, _ROW)
_WITH_A_FORWARD = ("TELinear", _NORM_LINEAR)  # the other two inherit TELinear's
# The autograd Function that each wrapper reaches.
_FUNCTIONS = {
    "TELinear": ("module.linear", "_Linear"),
    _NORM_LINEAR: ("module.layernorm_linear", "_LayerNormLinear"),
    _GROUPED: ("module.grouped_linear", "_GroupedLinear"),
}
_USER_BUFFERS = (
    *("ub_overlap_ag_fprop", "ub_overlap_rs_fprop", "ub_overlap_ag_dgrad", "ub_overlap_rs_dgrad"),
    *("ub_bulk_dgrad", "ub_bulk_wgrad"),
    *("overlap_ag_fprop", "overlap_rs_fprop", "overlap_ag_dgrad", "overlap_rs_dgrad"),  # Ascend's names
)
# What the wrappers' forward reads from its layer, in the releases that mc2 knows.
_KNOWN_TO_FORWARD = frozenset(
    (
        *dir(torch.nn.Module),  # or torch.bfloat16 would be taken for the layer's method of that name
        *("_te_forward", "is_first_microbatch", "disable_parameter_transpose_cache", "te_quant_params", "training"),
        *("te_return_bias", "use_bias", "weight", "layer_norm_weight", "bi_tp_reduce_by_caller"),
        *("_bi_tp_forward", "_bi_tp_row_forward", "_bi_tp_can_direct", "_bi_tp_reduce"),
    )
)
_SWITCHED_OFF = "sequence parallelism is switched off on the layer"
_NO_KERNEL = "mc2 does not know the norm's kernel in this TransformerEngine. Use 2.0 or later"


def is_column(module: Any) -> bool | None:
    own = _own_class(type(module), _LAYERS)  # type: ignore[arg-type]
    return None if own is None else own.__name__ != _ROW


def facts(layer: Any) -> LayerFacts:
    world = _group(layer).size()
    columns, rows = (world, 1) if is_column(layer) else (1, world)
    normalize = functools.partial(_normalize, layer) if _has_norm(layer) else None
    return LayerFacts(layer.in_features * rows, layer.out_features * columns, _is_expert(layer), normalize)


def describe(layer: Any) -> LayerCall:
    own, group = vars(layer), _group(layer)
    switches = {"explicit_expert_comm": own["parallel_mode"] is None, "sequence_parallel": own["sequence_parallel"]}
    if "_bi_tp_forward" in own and own["_bi_tp_forward"].name != "TE":  # batch-invariant: the wrapper makes the sum
        switches = {
            "explicit_expert_comm": own["bi_tp_reduce_by_caller"],
            "sequence_parallel": layer.config.sequence_parallel,
        }
    layout = megatron.layout_of(switches, group, bool(is_column(layer)))
    inference = megatron.is_inference(layer, layout)
    return LayerCall(layer, layout, group, own["fuse_wgrad_accumulation"], inference=inference)


def entered(cls: type) -> type:
    WITH_ADDONS.apply()
    return _entered(_own_class(cls, _WITH_A_FORWARD))


def is_grouped(module: Any) -> bool:
    return _own_class(type(module), (_GROUPED,)) is not None  # type: ignore[arg-type]


def grouped_refusal(linear: Any) -> str | None:
    """Why the matmuls of a grouped linear stay with TE."""
    forward, weight = unwrapped(type(linear).forward), linear._parameters.get("weight0")  # quantizing takes it away
    if getattr(linear.config, "use_transformer_engine_op_fuser", False):
        return _in_use("--use-transformer-engine-op-fuser")
    if linear.use_bias:
        return _in_use("a bias on grouped experts")
    if weight is not None and torch.is_autocast_enabled("cpu" if weight.is_meta else weight.device.type):
        return _in_use("autocast on grouped experts")
    if option := _casts(linear) or _changes_the_result(linear) or _skipped_option(linear, weight, forward):
        return _in_use(option)
    return _why_replaced(linear, forward) or (None if weight is None else rules.tensor_refusal(weight, None))


def shares_main_grad(linear: Any, weights: Sequence[Tensor]) -> bool:
    """Whether mc2 must add a grouped linear's gradients to ``main_grad``: once TE has, DDP drops any other."""
    if not is_grouped(linear):
        return False
    _keep_main_grad(linear)
    return linear.fuse_wgrad_accumulation and all(x.requires_grad and hasattr(x, "main_grad") for x in weights)


def _keep_main_grad(layer: Any) -> None:
    """While the flag is set, TE's backward overwrites ``main_grad``. Without FP8 it has no other use.

    That would lose what mc2, or an earlier stage of an MoE, has added there.
    """
    vars(layer)["is_first_microbatch"] = False


@functools.cache
def _own_class(cls: type, names: tuple[str, ...]) -> Any:
    """Without TE, Megatron builds its wrappers on a mock, and MindSpeed 26.1 builds them on a bare Module."""
    if not any(base.__module__.startswith(_ENGINE) for base in cls.__mro__):
        return None
    return next((base for base in cls.__mro__ if base.__module__ == _WRAPPERS and base.__name__ in names), None)


@functools.cache
def _entered(cls: Any) -> type:
    return type(cls.__name__, (cls,), {"forward": _forward_entry(lambda: cls.forward)})


def _group(layer: Any) -> Any:
    """TE is given no group where the layer's caller makes the transfer."""
    own = vars(layer)
    return own["tp_group"] or own.get("_tp_group") or rules.group_in({"is_expert": _is_expert(layer)})


def _is_expert(layer: Any) -> bool:
    """The wrappers do not keep ``is_expert``. They choose the generator by it."""
    return "expert" in (vars(layer).get("rng_tracker_name") or "")


def _has_norm(layer: Any) -> bool:
    return "layer_norm_weight" in layer._parameters


def _forward_entry(stock: megatron.Lookup) -> Callable[..., Any]:
    @functools.wraps(stock())
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        # A plain TELinear is not split over the ranks.
        if (not state.overlaps and is_plain(layer)) or is_column(layer) is None:
            return stock()(layer, *args, **kwargs)
        return (_uncompiled_forward if is_compiling() else _forward)(layer, unwrapped(stock()), args, kwargs)

    return forward


def _forward(layer: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not args and "x" not in kwargs:  # Megatron raises the error
        return forward(layer, *args, **kwargs)
    x, call, has_addons = args[0] if args else kwargs["x"], describe(layer), addons_of(layer) is not NO_ADDONS
    if not (casts := _casts(layer)):
        _keep_main_grad(layer)
    if option := casts or _changes_the_result(layer):
        if addons_of(layer).precision is not None:
            raise Mc2ValueError(f"a quantized layer cannot run with {option}. Drop it, or drop mc2.quantize.")
        refusal: str | None = _in_use(option)
    else:
        refusal = rules.REPLACED if len(args) + len(kwargs) > 1 else _refusal(call, forward, x)
    call = call._replace(refusal=refusal, exposed=call.layout.forward)
    if _has_norm(layer) and (has_addons or overlaps(refusal) or fp8_rules.covers(layer)):
        x = _normalize(layer, x)
    theirs = None

    def stock() -> Tensor:
        nonlocal theirs
        if has_addons:  # or TE would refuse the adapter's fp32 factors, as parameters of another dtype
            vars(layer)["activation_dtype"] = layer.weight.dtype
        theirs = forward(layer, *args, **kwargs)
        return theirs[0][0] if isinstance(theirs[0], tuple) else theirs[0]

    out = run(call, x, layer.weight, _added_bias(layer), stock)
    if theirs is not None:
        return (out, *theirs[0][1:]) if isinstance(theirs[0], tuple) else out, *theirs[1:]
    # Other packages' adapters ask for the normalised input.
    normalized = (x,) if vars(layer).get("return_layernorm_output") else ()
    if layer.te_return_bias:
        return out, layer.bias.to(out.dtype), *normalized
    return (out, *normalized) if normalized else out, None


_uncompiled_forward = torch.compiler.disable(_forward)


def _added_bias(layer: Any) -> Tensor | None:
    """An absent bias is an empty tensor."""
    return layer.bias if layer.use_bias and not layer.te_return_bias else None


def _casts(layer: Any) -> str | None:
    """An option under which TE casts the operands."""
    own, fp8 = vars(layer), _engines("module.base", "FP8GlobalStateManager")
    if fp8.is_fp8_enabled() or fp8.is_fp8_calibration() or own.get("primary_weights_in_fp8"):
        return "FP8 or FP4 (--fp8-format, --fp4-format)"
    return None if own.get("te_quant_params") is None else "a precision recipe (--te-precision-config-file)"


def _changes_the_result(layer: Any) -> str | None:
    """Any other option under which the layer gives something other than mc2's linear."""
    if vars(layer).get("return_layernorm_output") and vars(layer).get("return_layernorm_output_gathered"):
        return "return_layernorm_output_gathered"
    debug = sys.modules.get("transformer_engine.debug.pytorch.debug_state")
    return "nvdlfw_inspect" if debug is not None and debug.TEDebugState.debug_enabled else None


def _refusal(call: LayerCall, forward: Any, x: Tensor) -> str | None:
    layer, layout = call.module, call.layout
    if option := _skipped_option(layer, layer.weight, forward):
        return _in_use(option)
    if layout is ROW_WHOLE_SEQUENCE and vars(layer).get("symmetric_ar_type"):
        return _in_use("--symmetric-ar-type")
    if refusal := _why_replaced(layer, forward) or rules.tensor_refusal(layer.weight, _added_bias(layer)):
        return refusal
    if _has_norm(layer) and _kernel() is None and x.device.type == "cuda":
        return _NO_KERNEL
    if layout is LOCAL:
        return rules.OF_AN_EXPERT if _is_expert(layer) else rules.why_local(None, call.group, False)
    if layer.config.sequence_parallel and not layer.sequence_parallel:
        return _SWITCHED_OFF
    return rules.ALREADY_HIDDEN if layout is COLUMN_WHOLE_SEQUENCE and layer.weight.requires_grad else None


def _skipped_option(layer: Any, weight: Tensor | None, forward: Any) -> str | None:
    """An option that TE's code acts on, and that mc2's linear would skip."""
    own, config = vars(layer), vars(layer.config)
    if any(map(own.get, _USER_BUFFERS)):
        return "--tp-comm-overlap"
    if (store := own.get("wgrad_store")) is not None and store.delay_wgrad_compute():
        return "--delay-wgrad-compute"
    offloading = vars(sys.modules[_WRAPPERS]).get("cpu_offload")  # the fine-grained kind, around the modules it covers
    if config.get("cpu_offloading") or getattr(offloading, "CPUOffloadEnabled", False):
        return "CPU offloading"
    if own.get("fsdp_group") is not None or getattr(weight, "overwrite_main_grad", False):
        return "FSDP"
    is_graphed = config.get("enable_cuda_graph") or config.get("external_cuda_graph")
    if is_graphed or config.get("cuda_graph_impl", "none") != "none" or _engines("graph", "_IS_GRAPH_CAPTURING"):
        return "a CUDA graph"
    if config.get("recompute_norm") and _has_norm(layer):
        return "MindSpeed's --recompute-norm"
    if config.get("batch_invariant_mode"):
        return "batch-invariant mode"
    if own.get("gtp_remat_size", 1) != 1:
        return "gtp_remat_size"
    return next((name for name in _unknown_names(forward) if rules.is_set(getattr(layer, name, None))), None)


def _engines(module: str, name: str) -> Any:
    """A global of TE's, or None if this release lacks it."""
    found = sys.modules.get(f"{_ENGINE}.{module}")
    return None if found is None else vars(found).get(name)


@functools.lru_cache(maxsize=8)
def _unknown_names(forward: Any) -> list[str]:
    return [] if _replacer(forward) else sorted(names_read(forward) - _KNOWN_TO_FORWARD)


def _why_replaced(layer: Any, forward: Any) -> str | None:
    """A quantization toolkit replaces TE's Function for the length of one call, so each call looks."""
    wrapper = _own_class(type(layer), tuple(_FUNCTIONS))  # type: ignore[arg-type]
    function = _engines(*_FUNCTIONS[wrapper.__name__])
    passes = () if function is None else (function.apply, function.forward, function.backward)
    other = _replacer(forward, super(wrapper, type(layer)).forward, *passes)
    return other and f"{other} has changed TransformerEngine's linear"


@functools.lru_cache(maxsize=16)
def _replacer(*functions: Any) -> str | None:
    return replaced_by(*functions, known=("transformer_engine.",))


def _in_use(option: str) -> str:
    return f"{option} is in use, which mc2 leaves to TransformerEngine"


def _kernel() -> Any:
    """NVIDIA's norm. Ascend's TE has no compiled half, and calls the device's operators."""
    return _engines("module._common", "apply_normalization")


def _normalize(layer: Any, x: Tensor) -> Tensor:
    """As TE does, under autocast it first casts the input and the norm's parameters."""
    device, weight, bias = x.device.type, layer.layer_norm_weight, layer.layer_norm_bias
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if x.shape[-1] != len(weight):
        raise Mc2ValueError(f"the input has {x.shape[-1]} features, and the layer's norm has {len(weight)}.")
    if x.numel() and _kernel() is not None:
        return _EnginesNorm.apply(x.contiguous().view(-1, len(weight)), weight, bias, layer).view(x.shape)
    if x.numel() and device == "npu" and bias is None:
        gamma = weight.float() + 1 if layer.zero_centered_gamma else weight
        return sys.modules["torch_npu"].npu_rms_norm(x, gamma, layer.eps)[0]
    return Normalization(layer.eps, layer.zero_centered_gamma)(x, weight, bias)


class _EnginesNorm(torch.autograd.Function):
    """The two kernels that TE's norm + linear calls, with the same arguments."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Any) -> Tensor:
        margin = layer.fwd_ln_sm_margin if ctx.next_functions else layer.inf_ln_sm_margin
        out, mean, inverse_deviation = _kernel()(
            x, None, weight, bias, layer.eps, None, x.dtype, layer.normalization, margin, layer.zero_centered_gamma
        )
        ctx.save_for_backward(x, weight, mean, inverse_deviation)
        ctx.has_bias, ctx.options = bias is not None, (layer.bwd_ln_sm_margin, layer.zero_centered_gamma)
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x, weight, mean, inverse_deviation), kernels = ctx.saved_tensors, _engines("module._common", "tex")
        if ctx.has_bias:
            return *kernels.layernorm_bwd(grad.contiguous(), x, mean, inverse_deviation, weight, *ctx.options), None
        return *kernels.rmsnorm_bwd(grad.contiguous(), x, inverse_deviation, weight, *ctx.options), None, None


def _fused_mlp(stock: Callable[..., Any], mlp: Any, *args: Any, **kwargs: Any) -> Any:
    """TE's operation fuser multiplies by the two weights, and never calls their layers."""
    if is_plain(mlp.linear_fc1) and is_plain(mlp.linear_fc2):
        return stock(mlp, *args, **kwargs)
    return sys.modules[_WRAPPERS].MLP.forward(mlp, *args, **kwargs)


def _is_on_the_engine(name: str) -> Callable[[Any], bool]:
    return lambda module: isinstance(cls := getattr(module, name), type) and _own_class(cls, (name,)) is not None


_FUSED_MLP = Patch(
    f"{_WRAPPERS}:TEFusedMLP.forward",
    around(_fused_mlp),
    "it would skip its linears' add-ons",
    when=lambda module: isinstance(vars(module).get("TEFusedMLP"), type) and _is_on_the_engine(_NORM_LINEAR)(module),
    everywhere=True,
)
PATCHES = [
    *(
        Patch(
            f"{_WRAPPERS}:{name}.forward",
            lambda stock: _forward_entry(lambda: stock),
            "leads the layer to mc2",
            when=_is_on_the_engine(name),
        )
        for name in _WITH_A_FORWARD
    ),
    _FUSED_MLP,
]
WITH_ADDONS = Feature("add-ons under TransformerEngine's operation fuser", [_FUSED_MLP])
"""For good: add-ons work while mc2 is disabled."""

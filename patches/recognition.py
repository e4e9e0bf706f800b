"""What mc2 knows of Megatron's linears, and why a given call is left to Megatron's own code."""

import inspect
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

TRAINABLE, FROZEN = "linear_with_grad_accumulation_and_async_allreduce", "linear_with_frozen_weight"

ONE_RANK = "the tensor-parallel size is 1; set --tensor-model-parallel-size to 2 or more"
NO_TRANSFER_HERE = "the layer's caller makes the transfer, or sequence parallelism is switched off on it"
ALREADY_HIDDEN = "without --sequence-parallel, Megatron already hides this all-reduce behind the weight gradient"

REQUIRED = {"input", "weight", "bias", "gradient_accumulation_fusion", "allreduce_dgrad", "sequence_parallel"}
_KNOWN_OPTIONS = REQUIRED | {"tp_group", "grad_output_buffer", "wgrad_deferral_limit", "async_grad_allreduce"}

# What RowParallelLinear.forward reads from its layer, its config and its module in the releases that mc2 knows.
_REQUIRED_OF_ROW = frozenset(("weight", "bias", "skip_bias_add", "sequence_parallel", "explicit_expert_comm"))
_KNOWN_TO_ROW = _REQUIRED_OF_ROW | {
    *(TRAINABLE, FROZEN, "_forward_impl", "config", "tp_group", "input_is_parallel", "gradient_accumulation_fusion"),
    *("_cpu_offloading_context", "cpu_offloading", "cpu_offloading_activations", "HAVE_TE", "gtp_remat_size"),
    *("scatter_to_tensor_model_parallel_region", "reduce_from_tensor_model_parallel_region"),
    *("reduce_scatter_to_sequence_parallel_region", "use_ordered_tp_reduce", "torch"),
}


def require_known_internals(layers: ModuleType) -> None:
    names = (TRAINABLE, FROZEN, "ColumnParallelLinear", "RowParallelLinear")
    missing = [name for name in names if not hasattr(layers, name)]
    if not missing:
        for name in (TRAINABLE, FROZEN):
            parameters = inspect.signature(getattr(layers, name)).parameters
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                missing += [f"{name}({argument})" for argument in sorted(REQUIRED - parameters.keys())]
        missing += [f"RowParallelLinear.{name}" for name in sorted(_REQUIRED_OF_ROW - _names_read_by_row(layers))]
    if missing:
        version = getattr(sys.modules["megatron.core"], "__version__", "of unknown version")
        raise RuntimeError(
            f"mc2 does not recognise megatron-core {version}: {layers.__name__} lacks {', '.join(missing)}. "
            "Use megatron-core 0.12 to 0.21, upgrade mc2, or drop --use-mc2."
        )


def column_refusal(options: dict[str, Any], defaults: dict[str, Any]) -> str | None:
    """``options`` holds the arguments of one of Megatron's two linear functions."""
    if options["sequence_parallel"] == options["allreduce_dgrad"]:
        return NO_TRANSFER_HERE
    if options["allreduce_dgrad"] and options["weight"].requires_grad:
        return ALREADY_HIDDEN
    if options.get("grad_output_buffer") is not None:
        return "the weight gradient is deferred (--defer-embedding-wgrad-compute)"
    for name in options.keys() - _KNOWN_OPTIONS:
        value, default = options[name], defaults.get(name, inspect.Parameter.empty)
        is_default = value is default or (isinstance(value, int | float | str) and value == default)
        if not is_default and not (name == "output_dtype" and value == options["input"].dtype):
            return in_use(name)
    return _refusal(options["weight"], options["bias"])


class RowRules:
    def __init__(self, layers: ModuleType) -> None:
        """Make this once the two linear functions are wrapped, and before the row layer's forward is."""
        self._layers = layers
        self._functions = {name: getattr(layers, name) for name in (TRAINABLE, FROZEN)}
        self._method = getattr(layers.RowParallelLinear, "_forward_impl", None)
        self._unknown_names = _names_read_by_row(layers) - _KNOWN_TO_ROW

    def refusal(self, layer: Any, weight: Tensor, bias: Tensor | None, group: ProcessGroup) -> str | None:
        layers, own = self._layers, vars(layer)
        if not own["input_is_parallel"]:
            return "the layer splits its own input"
        if own.get("gtp_remat_size", 1) != 1:
            return in_use("gtp_remat_size")
        if getattr(layer.config, "_cpu_offloading_context", None) is not None:
            return in_use("cpu_offloading")
        if "use_ordered_tp_reduce" in vars(layers) and layers.use_ordered_tp_reduce(group, weight.dtype):
            return "Megatron's ordered reduction is on"
        for name in self._unknown_names:
            if any(_is_set(getattr(owner, name, None)) for owner in (layer, layer.config, layers)):
                return in_use(name)
        if not self._functions.items() <= vars(layers).items() or (
            self._method and getattr(layer._forward_impl, "__func__", None) is not self._method
        ):
            return _refusal(weight, bias) or "another package has replaced the layer's matmul"
        return _refusal(weight, bias)


def in_use(option: str) -> str:
    return f"{option} is in use, which mc2 leaves to Megatron"


def _refusal(weight: Tensor, bias: Tensor | None) -> str | None:
    if type(weight) not in (torch.nn.Parameter, Tensor) or hasattr(weight, "__fsdp_param__"):
        return "the weight is managed by Megatron-FSDP or is a tensor subclass"
    if weight.itemsize == 1:
        return "the all-reduce of a quantized layer is not fused; add --sequence-parallel"
    if bias is not None and bias.dtype != weight.dtype:
        return "the bias and the weight differ in dtype"
    invariant = sys.modules.get("megatron.core.transformer.custom_layers.batch_invariant_kernels")
    if invariant is not None and invariant.is_batch_invariant_mode_enabled():
        return "batch-invariant mode is on"
    return None


def _is_set(value: Any) -> bool:
    return isinstance(value, Tensor) or bool(value)


def _names_read_by_row(layers: ModuleType) -> frozenset[str]:
    forward = inspect.unwrap(layers.RowParallelLinear.forward)
    is_megatrons = getattr(forward, "__globals__", None) is vars(layers)
    return frozenset(forward.__code__.co_names) if is_megatrons else _REQUIRED_OF_ROW

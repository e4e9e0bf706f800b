"""Sends Megatron's sequence-parallel linears through mc2's Functions, and every other call to Megatron's own code.

A column layer is caught at the two functions that its ``forward`` calls, which keeps Megatron's handling of tied
weights and ``gather_output``. A row layer is caught at ``forward``, because its scatter is a separate call.
"""

import functools
import gc
import importlib
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2 import patch_state, reporting
from mc2.functions import column_parallel_linear, row_parallel_linear

ONE_RANK = "the tensor-parallel size is 1; set --tensor-model-parallel-size to 2 or more"
NO_SEQUENCE_PARALLEL = "sequence parallelism is off; add --sequence-parallel"
_NOT_THIS_LAYER = f"{NO_SEQUENCE_PARALLEL} (expert layers leave the transfer to their caller)"

TRAINABLE, FROZEN = "linear_with_grad_accumulation_and_async_allreduce", "linear_with_frozen_weight"

_REQUIRED = {"input", "weight", "bias", "gradient_accumulation_fusion", "allreduce_dgrad", "sequence_parallel"}
_KNOWN_OPTIONS = _REQUIRED | {"tp_group", "grad_output_buffer", "wgrad_deferral_limit", "async_grad_allreduce"}

# What RowParallelLinear.forward reads from its layer, its config and its module in the releases that mc2 knows.
_REQUIRED_OF_ROW = frozenset(("weight", "bias", "skip_bias_add", "sequence_parallel", "explicit_expert_comm"))
_KNOWN_TO_ROW = _REQUIRED_OF_ROW | {
    *(TRAINABLE, FROZEN, "_forward_impl", "config", "tp_group", "input_is_parallel", "gradient_accumulation_fusion"),
    *("_cpu_offloading_context", "cpu_offloading", "cpu_offloading_activations", "HAVE_TE", "gtp_remat_size"),
    *("scatter_to_tensor_model_parallel_region", "reduce_from_tensor_model_parallel_region"),
    *("reduce_scatter_to_sequence_parallel_region", "use_ordered_tp_reduce", "torch"),
}


def import_layers() -> ModuleType:
    try:
        return importlib.import_module("megatron.core.tensor_parallel.layers")
    except ImportError as error:
        raise RuntimeError(
            f"mc2: Megatron did not import ({error}). Install megatron-core 0.12 or later, "
            "or put a Megatron-LM checkout on PYTHONPATH."
        ) from error


def apply(stack: ExitStack, layers: ModuleType) -> None:
    _recognise(layers)
    originals = {name: getattr(layers, name) for name in (TRAINABLE, FROZEN)}
    wrappers = {name: _fuse_column(original) for name, original in originals.items()}
    _rebind(originals, wrappers)
    stack.callback(_rebind, wrappers, originals)
    patch_state.replace(stack, layers.RowParallelLinear, "forward", _fuse_row(layers, wrappers))


def group_of(group: ProcessGroup | None) -> ProcessGroup | None:
    """A layer's own group, or else Megatron's, which is None before it is initialised."""
    if group is None:
        return sys.modules["megatron.core.parallel_state"].get_tensor_model_parallel_group(check_initialized=False)
    return group


def _fuse_column(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    defaults = {name: parameter.default for name, parameter in inspect.signature(original).parameters.items()}

    # wraps() also copies the attribute `warned`, which the original reads through its global name.
    @functools.wraps(original)
    def linear(*args: Any, **kwargs: Any) -> Tensor:
        options = dict(zip(defaults, args, strict=False), **kwargs) if args else kwargs
        if patch_state.undo is None or not options.keys() >= _REQUIRED:
            return original(*args, **kwargs)
        x, weight, bias, group = options["input"], options["weight"], options["bias"], group_of(options.get("tp_group"))
        reason = _refusal(weight, bias, group, options["sequence_parallel"]) or _option_in_use(options, defaults)
        if reason:
            reporting.record_unfused(x, weight, group.size() if group else 1, reason)
            return original(*args, **kwargs)
        fusion = options["gradient_accumulation_fusion"]
        return column_parallel_linear(x, weight, bias, group=group, gradient_accumulation_fusion=fusion)

    return linear


def _option_in_use(options: dict[str, Any], defaults: dict[str, Any]) -> str | None:
    if options.get("grad_output_buffer") is not None:
        return "the weight gradient is deferred (--defer-embedding-wgrad-compute)"
    if options["allreduce_dgrad"]:
        return _unknown("allreduce_dgrad")
    for name in options.keys() - _KNOWN_OPTIONS:
        value, default = options[name], defaults.get(name, inspect.Parameter.empty)
        is_default = value is default or (isinstance(value, int | float | str) and value == default)
        if not is_default and not (name == "output_dtype" and value == options["input"].dtype):
            return _unknown(name)
    return None


def _fuse_row(layers: ModuleType, wrappers: dict[str, Any]) -> Callable[..., Any]:
    original = layers.RowParallelLinear.forward
    stock_impl = getattr(layers.RowParallelLinear, "_forward_impl", None)
    unknown_names = _names_read_by_row(layers) - _KNOWN_TO_ROW

    def option_in_use(layer: Any, group: ProcessGroup | None) -> str | None:
        if getattr(layer, "gtp_remat_size", 1) != 1:
            return _unknown("gtp_remat_size")
        if getattr(layer.config, "_cpu_offloading_context", None) is not None:
            return _unknown("cpu_offloading")
        if hasattr(layers, "use_ordered_tp_reduce") and layers.use_ordered_tp_reduce(group, layer.weight.dtype):
            return "Megatron's ordered reduction is on"
        if any(getattr(layers, name) is not wrapper for name, wrapper in wrappers.items()) or (
            stock_impl and getattr(layer._forward_impl, "__func__", None) is not stock_impl
        ):
            return "another package has replaced the layer's matmul"
        for name in unknown_names:
            if any(_is_set(getattr(owner, name, None)) for owner in (layer, layer.config, layers)):
                return _unknown(name)
        return None

    @functools.wraps(original)
    def forward(self: Any, input_: Tensor, *args: Any, **kwargs: Any) -> Any:
        if patch_state.undo is None or not self.sequence_parallel or self.explicit_expert_comm:
            return original(self, input_, *args, **kwargs)  # the function that it calls records the reason
        weight, group = self.weight, group_of(getattr(self, "tp_group", None))
        bias, returned_bias = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        reason = _refusal(weight, bias, group, True) or option_in_use(self, group)
        if not reason and (args or kwargs or not self.input_is_parallel):
            reason = _unknown(", ".join(kwargs) or "an argument of forward")
        if reason:
            if reason != ONE_RANK:
                reporting.record_unfused(input_, weight, group.size() if group else 1, reason)
            return original(self, input_, *args, **kwargs)
        fusion = self.gradient_accumulation_fusion
        return row_parallel_linear(
            input_, weight, bias, group=group, gradient_accumulation_fusion=fusion
        ), returned_bias

    return forward


def _refusal(weight: Tensor, bias: Tensor | None, group: ProcessGroup | None, sequence_parallel: bool) -> str | None:
    if group is None or group.size() == 1:
        return ONE_RANK
    if not sequence_parallel:
        return _NOT_THIS_LAYER
    if type(weight) not in (torch.nn.Parameter, Tensor) or hasattr(weight, "__fsdp_param__"):
        return "the weight is managed by Megatron-FSDP or is a tensor subclass"
    if bias is not None and bias.dtype != weight.dtype:
        return "the bias and the weight differ in dtype"
    invariant = sys.modules.get("megatron.core.transformer.custom_layers.batch_invariant_kernels")
    if invariant is not None and invariant.is_batch_invariant_mode_enabled():
        return "batch-invariant mode is on"
    return None


def _unknown(option: str) -> str:
    return f"{option} is in use, which mc2 leaves to Megatron"


def _is_set(value: Any) -> bool:
    return isinstance(value, Tensor) or bool(value)


def _names_read_by_row(layers: ModuleType) -> frozenset[str]:
    forward = inspect.unwrap(layers.RowParallelLinear.forward)
    is_megatrons = getattr(forward, "__globals__", None) is vars(layers)
    return frozenset(forward.__code__.co_names) if is_megatrons else _REQUIRED_OF_ROW


def _recognise(layers: ModuleType) -> None:
    missing = [
        name for name in (TRAINABLE, FROZEN, "ColumnParallelLinear", "RowParallelLinear") if not hasattr(layers, name)
    ]
    if not missing:
        for name in (TRAINABLE, FROZEN):
            parameters = inspect.signature(getattr(layers, name)).parameters
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                missing += [f"{name}({argument})" for argument in sorted(_REQUIRED - parameters.keys())]
        missing += [f"RowParallelLinear.{name}" for name in sorted(_REQUIRED_OF_ROW - _names_read_by_row(layers))]
        if len(inspect.signature(layers.RowParallelLinear.forward).parameters) < 2:
            missing.append("RowParallelLinear.forward(input_)")
    if missing:
        version = getattr(sys.modules["megatron.core"], "__version__", "of unknown version")
        raise RuntimeError(
            f"mc2 does not recognise megatron-core {version}: {layers.__name__} lacks {', '.join(missing)}. "
            "Use megatron-core 0.12 to 0.21, upgrade mc2, or drop --use-mc2."
        )


def _rebind(old: dict[str, Any], new: dict[str, Any]) -> None:
    """Swap the functions wherever they are bound by name, as MindSpeed's norm+linear layer binds one."""
    holders = [module for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    holders += [found for found in gc.get_objects() if issubclass(type(found), torch.nn.Module)]
    swaps = {id(function): new[name] for name, function in old.items()}
    for holder in holders:
        namespace = object.__getattribute__(holder, "__dict__")  # a lazy module must not wake
        for name in (TRAINABLE, FROZEN, "_linear_forward_impl", "_forward_impl"):
            if id(namespace.get(name)) in swaps:
                namespace[name] = swaps[id(namespace[name])]

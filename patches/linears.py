"""Sends Megatron's linears through mc2's Functions, and every other call to Megatron's own code.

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
from torch.compiler import is_compiling
from torch.distributed import ProcessGroup

from mc2.autograd.all_reduce_functions import ColumnAllReduceLinearWithFrozenWeight, RowAllReduceLinear
from mc2.autograd.functions import column_parallel_linear, row_parallel_linear
from mc2.core import patch_state
from mc2.ops import reporting

from . import recognition
from .recognition import FROZEN, TRAINABLE

Fused = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""Takes a call's arguments, and returns its result, or None to leave it to Megatron."""


def import_layers() -> ModuleType:
    try:
        return importlib.import_module("megatron.core.tensor_parallel.layers")
    except ImportError as error:
        raise RuntimeError(
            f"mc2: Megatron did not import ({error}). Install megatron-core 0.12 or later, "
            "or put a Megatron-LM checkout on PYTHONPATH."
        ) from error


def apply(stack: ExitStack, layers: ModuleType) -> None:
    recognition.require_known_internals(layers)
    originals = {name: getattr(layers, name) for name in (TRAINABLE, FROZEN)}
    counted: set[int] = set()  # the weights of refused row layers, on their way to Megatron's linear function
    wrappers = {name: _wrap(original, _fused_column(original, counted)) for name, original in originals.items()}
    _rebind(originals, wrappers)
    stack.callback(_rebind, wrappers, originals)
    row = layers.RowParallelLinear
    patch_state.replace(stack, row, "forward", _wrap(row.forward, _fused_row(recognition.RowRules(layers), counted)))


def _wrap(original: Callable[..., Any], fused: Fused) -> Callable[..., Any]:
    # Under torch.compile the graph breaks here: the choice reads live attributes, and main_grad is a side effect.
    uncompiled = torch.compiler.disable(fused)

    # wraps() also copies the attribute `warned`, which an original reads through its global name.
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if patch_state.undo is not None:
            result = (uncompiled if is_compiling() else fused)(args, kwargs)
            if result is not None:
                return result
        return original(*args, **kwargs)

    return wrapper


def _fused_column(original: Callable[..., Tensor], counted: set[int]) -> Fused:
    defaults = {name: parameter.default for name, parameter in inspect.signature(original).parameters.items()}

    def fused(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        options = dict(zip(defaults, args, strict=False), **kwargs) if args else kwargs
        if not options.keys() >= recognition.REQUIRED:
            return None
        x, weight, bias = options["input"], options["weight"], options["bias"]
        group = options.get("tp_group") or _megatrons_group()
        size = group.size() if group else 1
        if reason := recognition.ONE_RANK if size == 1 else recognition.column_refusal(options, defaults):
            if id(weight) not in counted:
                reporting.record_unfused(x, weight, size, reason)
            counted.discard(id(weight))
            return None
        if not options["sequence_parallel"]:
            return ColumnAllReduceLinearWithFrozenWeight.apply(x, weight, bias, group)
        fusion = options["gradient_accumulation_fusion"]
        return column_parallel_linear(x, weight, bias, group=group, gradient_accumulation_fusion=fusion)

    return fused


def _fused_row(rules: recognition.RowRules, counted: set[int]) -> Fused:
    def fused(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor | None] | None:
        layer = args[0]
        group = vars(layer).get("tp_group") or _megatrons_group()
        switched_off = layer.config.sequence_parallel and not layer.sequence_parallel
        if switched_off or layer.explicit_expert_comm or group is None or group.size() == 1:
            return None  # the linear function that Megatron calls next records the reason
        x, weight = args[1] if len(args) > 1 else kwargs["input_"], layer.weight
        bias, returned_bias = (None, layer.bias) if layer.skip_bias_add else (layer.bias, None)
        reason = rules.refusal(layer, weight, bias, group)
        if len(args) + len(kwargs) > 2:
            reason = recognition.in_use(", ".join(kwargs) or "a further argument of forward")
        if reason:
            reporting.record_unfused(x, weight, group.size(), reason)
            counted.add(id(weight))
            return None
        fusion = layer.gradient_accumulation_fusion
        if layer.sequence_parallel:
            out = row_parallel_linear(x, weight, bias, group=group, gradient_accumulation_fusion=fusion)
        else:
            # A recomputed forward also runs under no_grad, but in training mode.
            inference = not (layer.training or torch.is_grad_enabled())
            out = RowAllReduceLinear.apply(x, weight, bias, group, fusion, inference)
        return out, returned_bias

    return fused


def _megatrons_group() -> ProcessGroup | None:
    return sys.modules["megatron.core.parallel_state"].get_tensor_model_parallel_group(check_initialized=False)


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

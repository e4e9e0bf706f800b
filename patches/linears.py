"""Leads Megatron's linears to mc2: its layers through the hosts, and any other caller through its two functions."""

import functools
import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from mc2.core import patch_state
from mc2.core.errors import Mc2RuntimeError
from mc2.layers.hosts import HOSTS, megatron, megatron_rules
from mc2.layers.hosts.megatron_rules import FROZEN, TRAINABLE

# Where layers of other packages keep the function that they bound when they were built.
_BOUND_AS = ("_linear_forward_impl", "_forward_impl")


def import_layers() -> ModuleType:
    try:
        return importlib.import_module(megatron_rules.LAYERS)
    except ImportError as error:
        raise Mc2RuntimeError(
            f"Megatron did not import ({error}). Install megatron-core 0.12 or later, "
            "or put a Megatron-LM checkout on PYTHONPATH."
        ) from error


def apply(stack: ExitStack, layers: ModuleType) -> None:
    megatron_rules.require_known_internals(layers)
    for host in HOSTS:
        host.enter_all(stack)
    originals = {name: getattr(layers, name) for name in (TRAINABLE, FROZEN)}
    wrappers = {name: _wrap(original) for name, original in originals.items()}
    patch_state.linear_wrappers.update(wrappers)
    stack.callback(patch_state.linear_wrappers.clear)
    stack.callback(rebind, wrappers, originals)
    swaps = {originals[name]: wrappers[name] for name in originals}
    for namespace in rebind(originals, wrappers):
        for cls in [found for found in namespace.values() if _is_layer_class_of(namespace, found)]:
            for name in _BOUND_AS:
                if not hasattr(cls, name):
                    patch_state.replace(stack, cls, name, _swapped_when_read(name, swaps))


def _wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    # wraps() also copies the attribute `warned`, which an original reads through its global name.
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return megatron.at_matmul(None, original, *args, **kwargs)

    return wrapper


def rebind(old: dict[str, Any], new: dict[str, Any]) -> list[dict[str, Any]]:
    """Swap the functions in every module that has imported them by name, and return those modules' namespaces."""
    changed = []
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):  # cffi's libraries pass isinstance, and have no namespace
            namespace = object.__getattribute__(module, "__dict__")  # a lazy module must not wake
            if found := {name: new[name] for name in old if namespace.get(name) is old[name]}:
                namespace.update(found)
                changed.append(namespace)
    return changed


def _is_layer_class_of(namespace: dict[str, Any], found: Any) -> bool:
    is_layer = issubclass(type(found), type) and issubclass(found, torch.nn.Module)
    return is_layer and found.__module__ == namespace["__name__"]


def _swapped_when_read(name: str, swaps: dict[Any, Any]) -> property:
    """Covers layers that no host knows, and that were built before ``enable()``."""

    @torch.compiler.disable
    def read(layer: Any) -> Any:
        if name not in vars(layer):
            raise AttributeError(name)
        return swaps.get(vars(layer)[name], vars(layer)[name])

    return property(read, lambda layer, function: vars(layer).update({name: function}))

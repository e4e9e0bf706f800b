"""Leads Megatron's linears to mc2: its layers through the hosts, and any other caller through its two functions."""

import importlib
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import torch

from mc2.core.errors import Mc2RuntimeError
from mc2.core.patching import Feature, Patch, around, namespaces_with, replace
from mc2.layers.hosts import megatron, mindspeed, mindspeed_lora, transformer_engine
from mc2.layers.hosts.megatron_rules import FROZEN, LAYERS, TRAINABLE

# Where layers of other packages keep the function that they bound when they were built.
_BOUND_AS = ("_linear_forward_impl", "_forward_impl")
# around() also copies the attribute `warned`, which the stock function reads through its global name.
_FROM_ANY_CALLER = around(partial(megatron.at_matmul, None))


def import_layers() -> ModuleType:
    try:
        return importlib.import_module(LAYERS)
    except ImportError as error:
        raise Mc2RuntimeError(
            f"Megatron did not import ({error}). Install megatron-core 0.12.1 or later, "
            "or put a Megatron-LM checkout on PYTHONPATH."
        ) from error


class _AlsoWhereBound(Patch):
    """Also covers the layers that no host knows, and that bound the function before ``enable()``."""

    def install(self, undo: ExitStack, owner: Any, name: str) -> None:
        super().install(undo, owner, name)
        for namespace in namespaces_with(name, getattr(owner, name)):
            for cls in [found for found in namespace.values() if _is_layer_class_of(namespace, found)]:
                for attribute in (attribute for attribute in _BOUND_AS if not hasattr(cls, attribute)):
                    replace(undo, cls, attribute, _swapped_when_read(owner, attribute))


def _is_layer_class_of(namespace: dict[str, Any], found: Any) -> bool:
    is_layer = issubclass(type(found), type) and issubclass(found, torch.nn.Module)
    return is_layer and found.__module__ == namespace["__name__"]


def _swapped_when_read(layers: ModuleType, attribute: str) -> property:
    @torch.compiler.disable
    def read(layer: Any) -> Any:
        if attribute not in vars(layer):
            raise AttributeError(attribute)
        bound, ours = vars(layer)[attribute], (getattr(layers, name) for name in (TRAINABLE, FROZEN))
        return next((function for function in ours if getattr(function, "__wrapped__", None) is bound), bound)

    return property(read, lambda layer, function: vars(layer).update({attribute: function}))


FEATURE = Feature(
    "fusing the linears",
    [
        *megatron.PATCHES,
        *mindspeed.PATCHES,
        *mindspeed_lora.PATCHES,
        *transformer_engine.PATCHES,
        *(
            _AlsoWhereBound(f"{LAYERS}:{name}", _FROM_ANY_CALLER, "leads other callers to mc2", everywhere=True)
            for name in (TRAINABLE, FROZEN)
        ),
    ],
)

"""Names the tensor-parallel linears that a step used and that never came to mc2, whatever took them elsewhere."""

import re
import weakref
from collections.abc import Iterator
from typing import Any

from torch.compiler import is_compiling
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook

from mc2.core import patch_state
from mc2.core.log import global_rank, leads_its_stage, logger
from mc2.layers.hosts import host_of, megatron
from mc2.layers.model_layers import named_modules
from mc2.ops import reporting

from . import mindspeed

# A job with no optimizer is watched until this many calls in a row have shown no new module.
_PATIENCE = 20_000
# A module that runs has a use for the linears that it holds under these names.
_ALWAYS_USED = re.compile(r"linear_(qkv|proj|fc[12]|(q|kv)(_up|_down)?(_proj)?)")
# An expert has no transfer of its own, and peft's factors go with the layer that they adapt.
_EXEMPT = {"experts", "local_experts", "lora_A", "lora_B"}


class Bypasses:
    """Notes which modules run, whenever they were built. It costs nothing once it has warned or is closed."""

    def __init__(self) -> None:
        self._ran: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()  # callers come first
        self._reached = patch_state.reached = set[int]()
        self._repeats = 0
        self._hook = register_module_forward_pre_hook(self._note)
        self._unsaid: dict[tuple[str, str], list[str]] = {}  # the names, by their class and the advice for it
        reporting.find_bypassed = lambda: [name for name, _, _ in self._bypassed()]

    def close(self) -> None:
        if patch_state.reached is not self._reached:
            return
        for name, layer, holder in self._bypassed():
            self._unsaid.setdefault((type(layer).__name__, advice(layer, holder)), []).append(name)
        reporting.find_bypassed = [name for names in self._unsaid.values() for name in names].copy
        self._hook.remove()
        self._ran.clear()
        patch_state.reached = None

    def warn(self) -> None:
        self.close()
        kinds, self._unsaid = self._unsaid if leads_its_stage() else {}, {}
        for (kind, mend), names in kinds.items():
            listed = ", ".join(_abridged(names))
            logger.warning(
                "on rank %d, these linears (%s) bypassed mc2 and are not fused: %s.%s",
                global_rank(),
                kind,
                listed,
                mend,
            )

    def _note(self, module: Module, _: Any) -> None:
        if is_compiling():
            return
        self._repeats = self._repeats + 1 if id(module) in self._ran else 0
        self._ran[id(module)] = module
        if self._repeats > _PATIENCE:
            self.close()

    def _bypassed(self) -> Iterator[tuple[str, Any, Any]]:
        """Each such layer's name, the layer, and the module that holds it."""
        reported, seen = reporting.layers(), set[int]()
        for root in list(self._ran.values()) if _has_transfers() else ():
            if id(root) in seen:
                continue
            modules = [(name, module) for name, module, _ in named_modules(root)]
            callers = {name: module for name, module in modules if id(module) in self._ran}
            for name, layer in modules:
                is_new = id(layer) not in seen
                seen.add(id(layer))
                if not (is_new and _is_parallel_linear(layer) and _EXEMPT.isdisjoint(name.split("."))):
                    continue
                weight = getattr(layer, "weight", None)
                if id(layer) in self._reached or (weight is not None and id(weight) in self._reached):
                    continue
                holder, _, slot = name.removesuffix(".base_layer").rpartition(".")
                if slot == "output_layer" and reported & {slot, "loss"}:  # as part of a fused loss
                    continue
                if id(layer) in self._ran or (holder in callers and _was_used(weight, slot)):
                    yield name or "the model itself", layer, callers.get(holder)


def advice(layer: Any, holder: Any) -> str:
    """A sentence on how to have the layer fused, or nothing if no flag would help."""
    if flag := mindspeed.bypassing_flag(getattr(holder, "config", None)):
        return f" MindSpeed's {flag} runs them in code of its own."
    is_engines = type(layer).__name__.startswith("TE") and "Grouped" not in type(layer).__name__
    if is_engines and not mindspeed.is_loaded():
        return " Add --spec mc2.spec gpt_layer_spec, or --transformer-impl local."
    return ""


def _is_parallel_linear(module: Any) -> bool:
    if getattr(module, "is_expert", False) or hasattr(module, "num_embeddings"):
        return False
    weight = module._parameters.get("weight")
    is_split = getattr(weight, "tensor_model_parallel", False) or "ParallelLinear" in type(module).__name__
    return host_of(module) is not None or (is_split and weight is not None and weight.dim() == 2)


def _was_used(weight: Any, slot: str) -> bool:
    """Of a layer that was not called: other code may have multiplied by its weight."""
    if weight is not None and weight.requires_grad:
        gradients = [grad for grad in (getattr(weight, "main_grad", None), weight.grad) if grad is not None]
        if gradients:
            return any(grad.any() for grad in gradients)
    return _ALWAYS_USED.fullmatch(slot) is not None


def _has_transfers() -> bool:
    """A job with no groups of Megatron's has made its own."""
    group = megatron.global_group(is_expert=False)
    return group is None or group.size() > 1


def _abridged(names: list[str]) -> Iterator[str]:
    """Names that differ only in their numbers become one."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\b\d+\b", "*", name), []).append(name)
    for pattern, members in alike.items():
        yield members[0] if len(members) == 1 else f"{pattern} ({len(members)} layers)"

"""Names the linears that never come to mc2: those of an unknown class as they are built, and any other after a step."""

import re
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.compiler import is_compiling
from torch.nn import Linear, Module

from mc2.core import places, state
from mc2.core.log import global_rank, leads_its_stage, logger, warn_once
from mc2.core.patching import REGISTER_MODULE, Feature, Hook
from mc2.layers import full_names
from mc2.layers.hosts import host_of, megatron_rules
from mc2.layers.model_layers import named_modules
from mc2.ops import reporting

from .. import mindspeed

_LINEAR_SLOTS = ("linear_qkv", "linear_q", "linear_kv", "linear_proj", "linear_fc1", "linear_fc2")
# A job with no optimizer is watched until this many calls in a row have shown no new module.
_PATIENCE = 20_000
# A module that runs has a use for the linears that it holds under these names.
_ALWAYS_USED = re.compile(r"linear_(qkv|proj|fc[12]|(q|kv)(_up|_down)?(_proj)?)")
# An expert has no transfer of its own, and peft's factors go with the layer that they adapt.
_EXEMPT = {"experts", "local_experts", "lora_A", "lora_B"}


class _Watch:
    """Notes which modules run, whenever they were built. It costs nothing once it has ended."""

    def begin(self) -> None:
        self._ran: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()  # callers come first
        self._reached = state.reached = set[int]()
        self._repeats, self._classes = 0, set[type]()
        self._unsaid: dict[tuple[str, str], list[str]] = {}  # the names, by their class and the advice for it
        reporting.find_bypassed = lambda: [name for name, _, _ in self._bypassed()]
        IN_THE_FIRST_STEP.apply()

    def end(self) -> None:
        if not IN_THE_FIRST_STEP.is_applied:
            return
        IN_THE_FIRST_STEP.undo()
        for name, layer, holder in self._bypassed():
            self._unsaid.setdefault((type(layer).__name__, _advice(holder)), []).append(name)
        reporting.find_bypassed = [name for names in self._unsaid.values() for name in names].copy
        self._ran.clear()
        state.reached = None

    def warn(self) -> None:
        self.end()
        kinds, self._unsaid = self._unsaid if leads_its_stage() else {}, {}
        for (kind, advice), names in kinds.items():
            message = "on rank %d, these linears (%s) bypassed mc2 and are not fused: %s.%s"
            logger.warning(message, global_rank(), kind, ", ".join(_abridged(names)), advice)

    def note_built(self, parent: Module, name: str, layer: Module | None) -> None:
        full_names.note_block(name, layer)
        if host_of(layer):
            vars(layer).setdefault("mc2_name", name)
        if name not in _LINEAR_SLOTS or layer is None or type(layer) in self._classes:
            return
        # MindSpeed may have patched Megatron since enable(), and its options are only now in a config.
        mindspeed.refuse_conflicts(sys.modules[megatron_rules.LAYERS])
        mindspeed.refuse_options(getattr(layer, "config", None))
        self._classes.add(type(layer))
        if dist.is_initialized() and dist.get_world_size() > 1:
            places.start_witness()  # a rank can stall before its first transfer, as in its data loader
        # A torch.nn.Linear is not split over the ranks, and the transfers of grouped experts are their MoE layer's.
        has_no_transfer = isinstance(layer, Linear) or hasattr(layer, "num_gemms")
        # A wrapper, such as another package's LoRA, calls what it holds.
        reaches_mc2 = any(host_of(inner) or hasattr(inner, "_linear_forward_impl") for inner in layer.modules())
        if hasattr(layer, "config") and not (has_no_transfer or reaches_mc2):
            problem = f"{type(layer).__name__} ({name}) is not one of Megatron's own linears, so it is not fused."
            warn_once(problem + _advice(parent), each_stage=True)

    def note_called(self, module: Module, _: Any) -> None:
        if is_compiling():
            return
        if id(module) not in self._ran:  # it may have been built before enable()
            for name, block in (("", module), *module.named_children()):
                full_names.note_block(name, block)
        self._repeats = self._repeats + 1 if id(module) in self._ran else 0
        self._ran[id(module)] = module
        if self._repeats > _PATIENCE:
            self.end()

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


def _advice(holder: Any) -> str:
    """A sentence on how to have the layer fused, or nothing if no flag would help."""
    if flag := mindspeed.bypassing_flag(getattr(holder, "config", None)):
        return f" MindSpeed's {flag} runs them in code of its own."
    if type(holder).__name__.startswith("TEFusedMLP"):
        return " TransformerEngine's --use-transformer-engine-op-fuser runs them in code of its own."
    return ""


def _is_parallel_linear(module: Any) -> bool:
    if getattr(module, "is_expert", False) or hasattr(module, "num_embeddings"):
        return False
    weight = module._parameters.get("weight")
    is_split = getattr(weight, "tensor_model_parallel", False) or "ParallelLinear" in type(module).__name__
    is_split = is_split and vars(module).get("tp_size") != 1  # TransformerEngine tags a duplicated weight too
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
    group = megatron_rules.group_in({})
    return group is None or group.size() > 1


def _abridged(names: list[str]) -> Iterator[str]:
    """Names that differ only in their numbers become one."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\b\d+\b", "*", name), []).append(name)
    for pattern, members in alike.items():
        yield members[0] if len(members) == 1 else f"{pattern} ({len(members)} layers)"


watch = _Watch()
FEATURE = Feature("the layers' names", [Hook(REGISTER_MODULE, watch.note_built, "names each linear in the report")])
IN_THE_FIRST_STEP = Feature(
    "the warning about bypassed linears",
    [Hook("torch.nn.modules.module:register_module_forward_pre_hook", watch.note_called, "notes which modules run")],
)

"""The host for grouped experts, which have no module for an add-on to attach to.

Each expert gets two modules, named as in a sequential expert, so an adapter file suits either kind. They only hold
add-ons. The weights stay in the grouped parameters until one is replaced, and all experts still run in one kernel.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module, ModuleList, Parameter

from mc2.autograd.passes import LOCAL
from mc2.core.errors import Mc2ValueError
from mc2.layers.experts import grouped
from mc2.layers.hosts import transformer_engine
from mc2.layers.hosts.megatron_rules import group_in
from mc2.layers.run import LayerCall, LayerFacts

AS_BEFORE = (
    "mc2 used to skip grouped experts. To do so again, add --no-mc2-grouped-experts or set grouped_experts=False"
)


def is_column(module: Any) -> bool | None:
    return module.bank_index == 0 if isinstance(module, ExpertLinear) else None


def facts(layer: Any) -> LayerFacts:
    return LayerFacts(layer.input_size, layer.output_size, is_expert=True)


def describe(layer: Any) -> LayerCall:
    return LayerCall(layer, LOCAL, group_in({"is_expert": True}) if layer.split > 1 else _alone())


def entered(cls: type) -> type:
    return cls


@functools.cache
def _alone() -> ProcessGroup:
    """A group for an expert that no rank shares. It has no backend, since making one would need every rank."""
    return ProcessGroup(0, 1)  # type: ignore[call-arg]


def local_experts(module: Any, first: int) -> ModuleList:
    """They are not among the module's children until they hold something. ``first`` is the first one's number."""
    if "mc2_experts" not in vars(module):
        count = module.num_local_experts
        vars(module)["mc2_experts"] = ModuleList(_Expert(module, index, first + index) for index in range(count))
    return module.mc2_experts


def enter(module: Any) -> None:
    """Have mc2 run the grouped experts whenever they need it, whoever calls them."""
    if not isinstance(module, _Entered):
        module.__class__ = _entered(type(module))  # type: ignore[arg-type]


@functools.cache
def _entered(plain: type) -> type:
    return type(plain.__name__, (_Entered, plain), {"mc2_plain_class": plain, "__module__": plain.__module__})


class ExpertLinear(Module):
    is_expert, bias = True, None

    def __init__(self, module: Any, bank_index: int, index: int) -> None:
        super().__init__()
        vars(self).update(owner=module, bank_index=bank_index, index=index, config=module.config)
        banks = grouped.banks_of(module)
        self.split = module.config.moe_ffn_hidden_size // banks[1].shape[1]
        _, inputs, outputs = banks[bank_index].shape
        self.input_size = inputs * (self.split if bank_index else 1)
        self.output_size = outputs * (1 if bank_index else self.split)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and name not in self._parameters:
            return grouped.banks_of(self.owner)[self.bank_index].weight_of(self.index)
        return super().__getattr__(name)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        owner: Any = self.owner
        enter(owner)
        owner.local_experts = owner.mc2_experts
        if name == "weight" and name not in self._parameters:
            _hand_weights_over(owner)
        super().register_parameter(name, param)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        from megatron.core import parallel_state
        from megatron.core.dist_checkpointing import ShardedTensor

        group, key = describe(self).group, prefix + "weight"
        entry = ShardedTensor.from_rank_offsets(
            key,
            self.weight,
            *sharded_offsets,
            (len(sharded_offsets) + self.bank_index, group.rank(), group.size()),
            replica_id=(0, 0, parallel_state.get_expert_data_parallel_rank()),
            prepend_axis_num=len(sharded_offsets),
        )
        return {key: entry}


def _hand_weights_over(module: Any) -> None:
    """They share the grouped parameter's memory, which is freed when the last of them is replaced."""
    for bank, name in zip(grouped.banks_of(module), grouped.LINEARS, strict=True):
        for index, expert in enumerate(module.local_experts):
            weight = bank.weight_of(index)
            own = getattr(expert, name)._parameters["weight"] = Parameter(weight.detach(), weight.requires_grad)
            vars(own).update(vars(weight))
        for parameter in bank.names:
            delattr(bank.holder, parameter)
        for copy in ("total_weight", "total_weight_T"):  # MindSpeed's
            vars(bank.holder).pop(copy, None)


class _Expert(Module):
    def __init__(self, module: Any, index: int, number: int) -> None:
        super().__init__()
        self.config, self.number = module.config, number
        self.linear_fc1, self.linear_fc2 = ExpertLinear(module, 0, index), ExpertLinear(module, 1, index)

    @property
    def tp_group(self) -> ProcessGroup:
        """Megatron 0.21 asks an MLP for it as it is saved."""
        return describe(self.linear_fc1).group

    def sharded_state_dict(self, prefix: str, stored_prefix: str, offsets: Any, metadata: Any) -> Any:
        """Under a sequential expert's keys."""
        from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
        from megatron.core.transformer.mlp import MLP

        if (metadata or {}).get("singleton_local_shards"):
            stored_prefix += f"{self.number}."
        else:
            offsets = (*offsets, (len(offsets), self.number, self.config.num_moe_experts))
        entries = MLP.sharded_state_dict(self, prefix, offsets, metadata)
        replace_prefix_for_sharding(entries, prefix, stored_prefix)
        if not _holds_weight(self.linear_fc1):
            entries = {name: entry for name, entry in entries.items() if not name.endswith(".weight")}
        return entries


def _holds_weight(linear: Module) -> bool:
    return "weight" in linear._parameters


def _besides_the_weights(module: Any, experts: Any, entries: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """TransformerEngine's linears have a state of their own, which Megatron saves only together with their weights."""
    banks = grouped.banks_of(module)
    if not transformer_engine.is_grouped(banks[0].holder):
        return {}
    for bank, linear in zip(banks, grouped.LINEARS, strict=True):
        bank.holder._parameters.update(zip(bank.names, (getattr(x, linear).weight for x in experts), strict=True))
    try:
        return {key: entry for key, entry in entries().items() if "._extra_state" in key}
    finally:
        for bank in banks:
            bank.holder._parameters.clear()


class _Entered(Module):
    local_experts: Any

    def forward(self, x: Tensor, tokens_per_expert: Tensor, *rest: Any, **named: Any) -> Any:
        if not grouped.needs_mc2(self):
            return super().forward(x, tokens_per_expert, *rest, **named)
        (probs,) = *rest, *named.values()
        groups = grouped.groups_of(torch.as_tensor(tokens_per_expert), x.device)
        return grouped.GroupedExperts(self).forward(slice(None), groups, (None, None), x, probs)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        experts: Any = self._modules.pop("local_experts", ())  # the package's own code would fail on them
        try:
            theirs = functools.partial(super().sharded_state_dict, prefix, sharded_offsets, metadata)  # type: ignore[misc]
            is_handed_over = experts and _holds_weight(experts[0].linear_fc1)
            entries = _besides_the_weights(self, experts, theirs) if is_handed_over else theirs()
        finally:
            if experts:
                self.local_experts = experts
        for index, expert in enumerate(experts):
            own_prefix = f"{prefix}local_experts.{index}."
            entries |= expert.sharded_state_dict(own_prefix, f"{prefix}experts.", sharded_offsets, metadata)
        return entries

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Once the linears hold the weights, they still take a checkpoint of the grouped parameters."""
        experts = self._modules.get("local_experts")
        if experts and _holds_weight(experts[0].linear_fc1):  # type: ignore[index]
            for bank, linear in zip(grouped.banks_of(self), grouped.LINEARS, strict=True):
                keys = [prefix + ("" if bank.holder is self else f"{linear}.") + name for name in bank.names]
                if keys[0] not in state:
                    continue
                if getattr(self.local_experts[0], linear).weight.itemsize == 1:
                    raise Mc2ValueError(
                        f"{keys[0]} is in full precision in the checkpoint, and quantized in the model. "
                        f"Load it before mc2.quantize. {AS_BEFORE}."
                    )
                stored = [state.pop(key) for key in keys]
                for index, weight in enumerate(stored[0].view(bank.shape).mT if bank.is_stacked else stored):
                    state[f"{prefix}local_experts.{index}.{linear}.weight"] = weight
        super()._load_from_state_dict(state, prefix, *args)

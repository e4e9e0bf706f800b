"""Finding a Megatron model's column and row linears, and what holds for each whatever the parallel layout."""

import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from mc2.core.config import current_settings
from mc2.core.errors import Mc2ValueError
from mc2.core.log import warn_once
from mc2.layers.experts import expert_linears, grouped
from mc2.layers.hosts import describe, host_of

Model = Module | Sequence[Module]
"""A model, or the chunks of one that a pipeline stage holds."""
AnyModel = TypeVar("AnyModel", bound=Model)
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""What PyTorch's wrappers call the module inside them."""
_IN_A_LAYER = re.compile(r"(?<!\.experts)(^|\.)linear_\w+$")  # not the two that hold all of the grouped experts


class Linear(NamedTuple):
    name: str  # with layers and experts numbered across all stages and ranks
    layer: Any
    is_column: bool
    is_gated: bool  # its output features are this rank's gate half, then this rank's other half

    @property
    def is_tied(self) -> bool:
        return self.layer.weight is None or getattr(self.layer.weight, "shared_embedding", False)


def chunks_of(model: Model) -> Sequence[Module]:
    return [model] if isinstance(model, Module) else model


def parallel_linears(model: Model, with_grouped: bool = False) -> list[Linear]:
    """Those of grouped experts are always among them once they hold an add-on."""
    return [
        Linear(name, module, bool(host.is_column(module)), is_gated)
        for name, module, is_gated in named_modules(model, with_grouped)
        if (host := host_of(module))
    ]


def named_modules(model: Model, with_grouped: bool = False) -> list[tuple[str, Any, bool]]:
    """Each module, under a name that no layout or wrapper changes, and whether it is a gated MLP's first linear."""
    return [found for chunk in chunks_of(model) for found in _walk(chunk, (), 0, False, with_grouped)]


def _walk(
    module: Any, path: tuple[str, ...], first_expert: int, is_gated: bool, with_grouped: bool
) -> Iterator[tuple[str, Any, bool]]:
    yield ".".join(path), module, is_gated
    first_expert = getattr(module, "local_expert_indices", [first_expert])[0]
    children = dict(module.named_children())
    if with_grouped and grouped.is_grouped(module):
        children["local_experts"] = expert_linears.local_experts(module, first_expert)
    for name, child in children.items():
        if name in WRAPPED or (name == "module" and not path):  # the second is DDP's or Float16Module's
            yield from _walk(child, path, first_expert, is_gated, with_grouped)
            continue
        if path[-1:] == ("layers",) and hasattr(child, "layer_number"):
            name = str(child.layer_number - 1)
        elif path[-1:] == ("local_experts",):
            name = str(first_expert + int(name))
        gated = name == "linear_fc1" and getattr(getattr(module, "config", None), "gated_linear_unit", False)
        yield from _walk(child, (*path, name), first_expert, gated, with_grouped)


def usable_linears(model: Model, caller: str, output_layer_will_do: bool = True) -> list[Linear]:
    """The untied linears, or an error that says why ``caller`` cannot work. A stage with no layers has none."""
    modules, with_grouped = named_modules(model), current_settings().grouped_experts
    linears = [linear for linear in parallel_linears(model, with_grouped) if not linear.is_tied]
    holders = {linear.name.partition(".local_experts.")[0] for linear in linears}
    for name, module, _ in modules:
        if with_grouped and hasattr(module, "num_local_experts") and name.endswith("experts") and name not in holders:
            why = f"mc2 cannot run {type(module).__name__} with its options"
            warn_once(f"{caller} skips the experts: {why}.", each_stage=True)
    bases = (base for _, module, _ in modules for base in type(module).__mro__)
    if not linears and not any(base.__module__.startswith("megatron.") for base in bases):
        raise Mc2ValueError(
            f"{caller} works on Megatron's column and row linears, and this {type(chunks_of(model)[0]).__name__} "
            "is not a Megatron model. Load a Hugging Face model with mc2.hf.load."
        )
    unknown = {
        name: kind
        for name, module, _ in modules
        if _IN_A_LAYER.search(name) and (kind := type(module).__name__) != "IdentityOp"
        if not any(map(host_of, module.modules()))
    }
    names = [] if any(output_layer_will_do or x.name != "output_layer" for x in linears) else list(unknown)
    if names and sys.modules.keys() & {"mindspeed", "megatron_adaptor"}:
        raise Mc2ValueError(
            f"{caller} does not know the class of {min(names)}. It knows the linears of MindSpeed 26.1 and "
            "core_r0.16.0: use one of those releases, or upgrade mc2."
        )
    if names:
        raise Mc2ValueError(
            f"{caller} works on the column and row linears of Megatron and TransformerEngine, and {min(names)} is "
            "another kind. Use Megatron's default layer spec, or --transformer-impl local."
        )
    for slot, kind in {name.rpartition(".")[2]: kind for name, kind in unknown.items()}.items():
        warn_once(f"{caller} skips {slot} where it is a {kind}, which mc2 does not know.", each_stage=True)
    if any(linear.layer.weight.is_meta for linear in linears):
        raise Mc2ValueError(f"the model is on the meta device. Call {caller} after to_empty() and loading the base.")
    return linears


def group_of(layer: Any) -> ProcessGroup:
    """The layer's tensor-parallel group."""
    return describe(layer).group


def shard_of(whole: Tensor, dim: int | None, linear: Linear) -> Tensor:
    """This rank's part of a tensor that is split on ``dim`` as the layer's weight is, or is replicated."""
    if dim is None:
        return whole
    group = group_of(linear.layer)
    halves = whole.chunk(2 if linear.is_gated else 1, dim)
    return torch.cat([half.chunk(group.size(), dim)[group.rank()] for half in halves], dim)


def whole_of(shards: Sequence[Tensor], dim: int, linear: Linear) -> Tensor:
    """The inverse of ``shard_of``."""
    halves = zip(*(shard.chunk(2 if linear.is_gated else 1, dim) for shard in shards), strict=True)
    return torch.cat([piece for half in halves for piece in half], dim)


def checkpoint_entry(
    layer: Any, tensor: Tensor, key: str, dim: int | None, is_gated: bool, offsets: Sequence[Any], weight_entry: Any
) -> Any:
    """A ``sharded_state_dict`` entry for a tensor of ours that lives beside the layer's weight."""
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.transformer.mlp import apply_swiglu_sharded_factory

    group = group_of(layer)
    stage, _, replica = weight_entry.replica_id
    split = [] if dim is None else [(len(offsets) + dim, group.rank(), group.size())]
    entry = ShardedTensor.from_rank_offsets(
        key,
        tensor,
        *offsets,
        *split,
        replica_id=(stage, group.rank() if dim is None else 0, replica),
        prepend_axis_num=len(offsets),
        allow_shape_mismatch=dim == 0 and "output_layer." in key,  # the vocabulary's padding follows the TP size
    )
    return apply_swiglu_sharded_factory(entry, offsets) if is_gated and dim == 0 else entry

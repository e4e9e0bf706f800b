"""One layer's adapter: ``output + alpha / rank * dropout(x) @ lora_A.T @ lora_B.T``.

    column   lora_A [rank, in] replicated      lora_B [out / W, rank] split     gathers x @ lora_A.T
    row      lora_A [rank, in / W] split       lora_B [out, rank] replicated    scatters x @ lora_A.T

The base layer runs as it would alone, so it makes the only full-width transfers and still reaches the fused operators.
The update joins the output and never the weight, where 16-bit rounding would swallow it.
"""

import zlib
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mc2.autograd.functions import column_parallel_linear, row_parallel_linear
from mc2.autograd.sums import sum_gradient, sum_value
from mc2.layers.model_layers import Linear, checkpoint_entry, group_of, shard_of, splits_sequence
from mc2.lora.options import Options


def split_dims(is_column: bool) -> dict[str, int | None]:
    """The dimension on which each factor is split over the group."""
    return {"lora_A": None, "lora_B": 0} if is_column else {"lora_A": 1, "lora_B": None}


def whole_shapes(linear: Linear, rank: int) -> dict[str, tuple[int, int]]:
    return {"lora_A": (rank, linear.layer.input_size), "lora_B": (linear.layer.output_size, rank)}


def adapter_of(linear: Linear) -> "Adapter | None":
    return getattr(linear.layer, "mc2_adapter", None)


class Adapter:
    """Attaches itself to a layer. The factors are the layer's own parameters, so the base names do not change."""

    def __init__(self, linear: Linear, options: Options, seed: int) -> None:
        self.options, self._linear = options, linear
        layer, shapes = linear.layer, whole_shapes(linear, options.rank)
        # Drawn whole from the layer's name, so that every rank and every parallel layout starts alike.
        generator = torch.Generator("cpu").manual_seed(zlib.crc32(f"{seed}/{linear.name}".encode()))
        bound = layer.input_size**-0.5
        start = {
            "lora_A": torch.empty(shapes["lora_A"], device="cpu").uniform_(-bound, bound, generator=generator),
            "lora_B": torch.zeros(shapes["lora_B"], device="cpu"),
        }
        # At least fp32, or an optimizer without master weights would round its steps away.
        dtype = torch.float64 if layer.weight.dtype == torch.float64 else torch.float32
        factors = {  # both before either is registered, so that running out of memory changes nothing
            name: torch.nn.Parameter(shard_of(start[name], dim, linear).to(layer.weight.device, dtype))
            for name, dim in split_dims(linear.is_column).items()
        }
        for name, dim in split_dims(linear.is_column).items():
            factor = factors[name]
            vars(factor).update(
                tensor_model_parallel=dim is not None,
                partition_dim=-1 if dim is None else dim,
                partition_stride=2 if linear.is_gated and dim == 0 else 1,
                sequence_parallel=dim is None and self._megatron_sums_replicas(),
                allreduce=getattr(layer.weight, "allreduce", True),
            )
            if layer.is_expert and group_of(layer).size() != layer.config.tensor_model_parallel_size:
                vars(factor).update(_tags_in_an_experts_own_group(layer, is_split=dim is not None))
            layer.register_parameter(name, factor)
        self._hooks = [
            layer.register_forward_hook(self._add_update, prepend=True, with_kwargs=True),
            layer.register_load_state_dict_pre_hook(_keep_factors_if_absent),
        ]
        layer.mc2_adapter, layer.sharded_state_dict = self, self._sharded_state_dict

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for name in ("lora_A", "lora_B", "mc2_adapter", "sharded_state_dict"):
            delattr(self._linear.layer, name)

    def _add_update(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        x, (out, bias) = args[0] if args else kwargs["input_"], result
        if self._linear.is_column:
            update = self._column_update(layer, layer.normalize(x) if hasattr(layer, "normalize") else x)
            if update.shape != out.shape:
                update = _across_features("gather_from", update, layer)
        else:
            update = self._row_update(layer, x)
        return update.add_(out), bias  # in place on ours, since Megatron's output may be a view

    def _column_update(self, layer: Any, x: Tensor) -> Tensor:
        group, b = group_of(layer), layer.lora_B.to(x.dtype)
        low = F.linear(self._dropout(layer, x), self._replica(layer.lora_A).to(x.dtype)) * self.options.scale
        if splits_sequence(layer):
            return column_parallel_linear(low, b, group=group)
        return F.linear(low if self._replica_sees_part() or group.size() == 1 else sum_gradient(low, group), b)

    def _row_update(self, layer: Any, x: Tensor) -> Tensor:
        group, a = group_of(layer), layer.lora_A.to(x.dtype)
        x = self._dropout(layer, x if layer.input_is_parallel else _across_features("scatter_to", x, layer))
        if splits_sequence(layer):
            low = row_parallel_linear(x, a, group=group)
        else:
            low = F.linear(x, a)
            low = low if self._replica_sees_part() or group.size() == 1 else sum_value(low, group)
        return F.linear(low * self.options.scale, self._replica(layer.lora_B).to(x.dtype))

    def _replica_sees_part(self) -> bool:
        """Whether each rank finds only a part of the replicated factor's gradient."""
        layer = self._linear.layer
        leaves_sum_to_caller = layer.explicit_expert_comm or getattr(layer, "disable_grad_reduce", False)
        return group_of(layer).size() > 1 and (layer.sequence_parallel or leaves_sum_to_caller)

    def _megatron_sums_replicas(self) -> bool:
        # finalize_model_grads sums tagged gradients only in a sequence-parallel job, and never over an expert's group.
        layer = self._linear.layer
        return self._replica_sees_part() and layer.config.sequence_parallel and not layer.is_expert

    def _replica(self, factor: Any) -> Tensor:
        """The replicated factor, with its gradient summed exactly once, whatever has been switched on the layer."""
        if torch.is_grad_enabled():
            factor.sequence_parallel = self._megatron_sums_replicas()
            if self._replica_sees_part() and not factor.sequence_parallel:
                return sum_gradient(factor, group_of(self._linear.layer))
        return factor

    def _dropout(self, layer: Any, x: Tensor) -> Tensor:
        if not (self.options.dropout and layer.training):
            return x
        from megatron.core.tensor_parallel import get_cuda_rng_tracker

        # A split input needs a different mask on each rank. A sequence-parallel block has already forked for that.
        fork = not self._linear.is_column and not layer.config.sequence_parallel
        with get_cuda_rng_tracker().fork() if fork else nullcontext():
            return F.dropout(x, self.options.dropout)

    def _sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        layer = self._linear.layer
        entries = type(layer).sharded_state_dict(layer, prefix, sharded_offsets, metadata)
        # Megatron stacks all layers' tensors under one key, which would have holes if only some were adapted.
        place = "".join(f".{index}" for _, index, _ in sharded_offsets)
        for name, dim in split_dims(self._linear.is_column).items():
            entries[prefix + name] = checkpoint_entry(
                layer,
                getattr(layer, name),
                prefix + name + place,
                dim,
                self._linear.is_gated,
                (),
                entries[prefix + "weight"],
            )
        return entries


def _tags_in_an_experts_own_group(layer: Any, is_split: bool) -> dict[str, bool]:
    """Megatron would judge an expert's factor by the dense layers' groups, which here hold other ranks."""
    counts = is_split or group_of(layer).rank() == 0
    # The gradient norm takes what is tagged as split, and leaves out what is tagged as shared.
    # Without `allreduce`, DDP sums the gradient over the experts' replicas, even with no expert parallelism.
    return {"tensor_model_parallel": counts, "shared": not counts, "allreduce": False}


def _keep_factors_if_absent(layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets a base checkpoint load strictly."""
    factors = {prefix + name: getattr(layer, name) for name in ("lora_A", "lora_B")}
    if len(absent := factors.keys() - state.keys()) == 1:
        raise ValueError(f"mc2: the state dict lacks {min(absent)}, and has the other factor. Load both or neither.")
    if absent:
        state.update(factors)


def _across_features(action: str, x: Tensor, layer: Any) -> Tensor:
    from megatron.core import tensor_parallel

    group = {"group": layer.tp_group} if hasattr(layer, "tp_group") else {}
    return getattr(tensor_parallel, f"{action}_tensor_model_parallel_region")(x, **group)

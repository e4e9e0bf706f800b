"""Styles for ``torch.distributed.tensor.parallel.parallelize_module`` that fuse an ``nn.Linear``. No Megatron needed.

They shard the weights as PyTorch's styles of the same names do, so checkpoints and FSDP2 see no difference.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from mc2.autograd.functions import column_parallel_linear, row_parallel_linear
from mc2.autograd.sums import sum_gradient
from mc2.core.log import warn_once

_DEFAULT_LAYOUT = (
    "With no layout given, mc2's styles take dimension 0 for a sharded sequence, where PyTorch's default to a "
    "replicated tensor. Name the sequence's dimension, as in ColwiseParallel(input_layouts=Shard(1)) and "
    "RowwiseParallel(output_layouts=Shard(1)), and shard the sequence between the layers."
)


class ColwiseParallel(ParallelStyle):
    """Takes an input that is sharded on the sequence, and gives an output that is sharded on the features.

    ``input_layouts`` names the sequence's dimension: ``Shard(0)``, or ``Shard(1)`` for ``[batch, sequence, hidden]``.
    """

    def __init__(self, *, input_layouts: Placement | None = None, use_local_output: bool = True) -> None:
        super().__init__()
        self._dim, self._use_local_output = _sequence_dim("input_layouts", input_layouts), use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _shard_parameters(self, module, device_mesh, weight=Shard(0), bias=Shard(0))
        module.forward = partial(self._forward, module, device_mesh)
        return module

    def _forward(self, module: Any, mesh: DeviceMesh, input: Tensor) -> Tensor:
        _require_sequence(input, self._dim)
        sizes = _chunk_sizes(input.shape[self._dim], mesh) if isinstance(input, DTensor) else None
        x = _local(input, Shard(self._dim % input.dim())).movedim(self._dim, 0)
        bias = None if module.bias is None else _local(module.bias)
        out = column_parallel_linear(x, _weight_for(x, module), bias, group=mesh, sizes=sizes)
        out = out.movedim(0, self._dim).contiguous()
        return out if self._use_local_output else _distributed(out, mesh, out.dim() - 1, module.out_features)


class RowwiseParallel(ParallelStyle):
    """Takes an input that is sharded on the features, and gives an output that is sharded on the sequence.

    ``output_layouts`` names the sequence's dimension. A length that the mesh does not divide is cut as DTensor cuts it.
    """

    def __init__(self, *, output_layouts: Placement | None = None, use_local_output: bool = True) -> None:
        super().__init__()
        self._dim, self._use_local_output = _sequence_dim("output_layouts", output_layouts), use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _shard_parameters(self, module, device_mesh, weight=Shard(1), bias=Replicate())
        module.forward = partial(self._forward, module, device_mesh)
        return module

    def _forward(self, module: Any, mesh: DeviceMesh, input: Tensor) -> Tensor:
        _require_sequence(input, self._dim)
        x = _local(input, Shard(input.dim() - 1)).movedim(self._dim, 0)
        bias = None if module.bias is None else sum_gradient(_local(module.bias), mesh.get_group())
        out = row_parallel_linear(x, _weight_for(x, module), bias, group=mesh, sizes=_chunk_sizes(len(x), mesh))
        out = out.movedim(0, self._dim).contiguous()
        return out if self._use_local_output else _distributed(out, mesh, self._dim % out.dim(), len(x))


def _sequence_dim(argument: str, layout: Placement | None) -> int:
    if layout is not None and not (isinstance(layout, Shard) and layout.dim != -1):
        raise ValueError(
            f"mc2: {argument} must shard the sequence, as Shard(0) or Shard(1) does, not {layout!r}. "
            "For other layouts use PyTorch's own style."
        )
    if layout is None:
        warn_once(_DEFAULT_LAYOUT)  # on a replicated input, a weight's gradient would count every token W times
    return 0 if layout is None else layout.dim


def _weight_for(x: Tensor, module: Any) -> Tensor:
    weight = _local(module.weight)
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"mc2: this rank's part of {module} takes {weight.shape[1]} features, and got {x.shape[-1]}. "
            + _DEFAULT_LAYOUT
        )
    return weight


def _require_sequence(x: Tensor, dim: int) -> None:
    if not -x.dim() <= dim < x.dim() - 1:
        raise ValueError(
            f"mc2: the style's layout must shard the sequence, but Shard({dim}) is not a dimension before the "
            f"features of an input of shape {tuple(x.shape)}."
        )


def _shard_parameters(style: ParallelStyle, module: nn.Module, mesh: DeviceMesh, **placements: Placement) -> None:
    kind = f"{type(module).__module__}.{type(module).__qualname__}"
    if not isinstance(module, nn.Linear):
        inner = "Name its base_layer in the plan" if hasattr(module, "base_layer") else "Use PyTorch's own style for it"
        raise TypeError(f"mc2: this style takes a torch.nn.Linear, not a {kind}. {inner}.")
    if getattr(module.forward, "__func__", None) is not nn.Linear.forward or "weight" not in module._parameters:
        raise TypeError(
            f"mc2: this {kind} has a forward of its own or a computed weight, which the style would skip. "
            "Use PyTorch's own style for it."
        )
    if module.weight.shape[placements["weight"] == Shard(1)] % mesh.size():
        # Ranks with weights of different shapes could choose different paths.
        raise ValueError(f"mc2: {mesh.size()} ranks cannot split {module} evenly. Pad it, or use PyTorch's own style.")
    source = {"src_data_rank": style.src_data_rank} if hasattr(style, "src_data_rank") else {}  # from torch 2.7
    for name, parameter in list(module.named_parameters(recurse=False)):
        sharded = distribute_tensor(parameter.detach(), mesh, [placements[name]], **source)
        module.register_parameter(name, nn.Parameter(sharded, parameter.requires_grad))


def _local(tensor: Tensor, placement: Placement | None = None) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    if placement is not None and tensor.placements != (placement,):
        return tensor.redistribute(placements=[placement]).to_local()
    return tensor.to_local()


def _chunk_sizes(length: int, mesh: DeviceMesh) -> list[int] | None:
    """The lengths that ``torch.chunk`` gives each rank, or None if they are equal."""
    if length % mesh.size() == 0:
        return None
    full = -(-length // mesh.size())
    return [max(0, min(full, length - rank * full)) for rank in range(mesh.size())]


def _distributed(local: Tensor, mesh: DeviceMesh, dim: int, length: int) -> DTensor:
    shape = torch.Size((*local.shape[:dim], length, *local.shape[dim + 1 :]))
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, [Shard(dim)], run_check=False, shape=shape, stride=stride)

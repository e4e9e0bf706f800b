"""The column style and the row style."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle

from mc2.autograd.functions import column_parallel_linear, row_parallel_linear
from mc2.autograd.sums import sum_gradient
from mc2.core.errors import Mc2ValueError
from mc2.core.log import warn_once
from mc2.styles.modules import linears_of, shard_parameters
from mc2.styles.tensors import chunk_sizes, distributed, local, watch

_DEFAULT_LAYOUT = (
    "With no layout given, mc2's styles take dimension 0 for a sharded sequence, where PyTorch's default to a "
    "replicated tensor. Name the sequence's dimension, as in ColwiseParallel(input_layouts=Shard(1)) and "
    "RowwiseParallel(output_layouts=Shard(1)), and shard the sequence between the layers."
)


class ColwiseParallel(ParallelStyle):
    """Takes an input that is sharded on the sequence, and gives an output that is sharded on the features.

    ``input_layouts`` names the sequence's dimension: ``Shard(0)``, or ``Shard(1)`` for ``[batch, sequence, hidden]``.
    ``output_layouts`` redistributes the output, as ``Replicate()`` does for a loss that needs all the logits.
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        super().__init__()
        self._dim, self._use_local_output = _sequence_dim("input_layouts", input_layouts), use_local_output
        self._output_layout = output_layouts

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        base, adapters = linears_of(module, device_mesh, 0)
        for linear in (base, *(b for _, b in adapters)):
            shard_parameters(self, linear, device_mesh, weight=Shard(0), bias=Shard(0))
            linear.forward = partial(self._forward, linear, device_mesh)  # type: ignore[method-assign]
        for a, _ in adapters:
            _replicate(self, a, device_mesh, self._dim)
        return module

    def _forward(self, module: Any, mesh: DeviceMesh, input: Tensor) -> Tensor:
        x, sizes = self._own_tokens(input, mesh)
        bias = None if module.bias is None else local(module.bias)
        out = column_parallel_linear(x, weight_for(x, module), bias, group=mesh, sizes=sizes)
        return self._output(watch(input, out).movedim(0, self._dim).contiguous(), mesh)

    def _own_tokens(self, input: Tensor, mesh: DeviceMesh) -> tuple[Tensor, list[int] | None]:
        """This rank's part with the sequence first, and each rank's length if they differ."""
        _require_sequence(input, self._dim)
        sizes = chunk_sizes(input.shape[self._dim], mesh) if isinstance(input, DTensor) else None
        return local(input, Shard(self._dim % input.dim())).movedim(self._dim, 0), sizes

    def _output(self, out: Tensor, mesh: DeviceMesh) -> Tensor:
        if self._use_local_output and self._output_layout is None:
            return out
        whole = distributed(out, mesh, out.dim() - 1, out.shape[-1] * mesh.size())
        if self._output_layout is not None:
            whole = whole.redistribute(placements=[self._output_layout])
        return whole.to_local() if self._use_local_output else whole


class RowwiseParallel(ParallelStyle):
    """Takes an input that is sharded on the features, and gives an output that is sharded on the sequence.

    ``output_layouts`` names the sequence's dimension. A length that the mesh does not divide is cut as DTensor cuts it.
    """

    def __init__(self, *, output_layouts: Placement | None = None, use_local_output: bool = True) -> None:
        super().__init__()
        self._dim, self._use_local_output = _sequence_dim("output_layouts", output_layouts), use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        base, adapters = linears_of(module, device_mesh, 1)
        for linear in (base, *(a for a, _ in adapters)):
            shard_parameters(self, linear, device_mesh, weight=Shard(1), bias=Replicate())
            linear.forward = partial(self._forward, linear, device_mesh)  # type: ignore[method-assign]
        for _, b in adapters:
            _replicate(self, b, device_mesh, self._dim)
        return module

    def _forward(self, module: Any, mesh: DeviceMesh, input: Tensor) -> Tensor:
        _require_sequence(input, self._dim)
        x = local(input, Shard(input.dim() - 1)).movedim(self._dim, 0)
        bias = None if module.bias is None else _summed(module.bias, mesh)
        out = row_parallel_linear(x, weight_for(x, module), bias, group=mesh, sizes=chunk_sizes(len(x), mesh))
        out = watch(input, out).movedim(0, self._dim).contiguous()
        return out if self._use_local_output else distributed(out, mesh, self._dim % out.dim(), len(x))


def _replicate(style: ParallelStyle, factor: Any, mesh: DeviceMesh, dim: int) -> None:
    """For the LoRA factor that every rank holds whole, and applies to its own tokens."""
    shard_parameters(style, factor, mesh, weight=Replicate(), bias=Replicate())
    factor.forward = partial(_replicated_forward, factor, mesh, dim)


def _replicated_forward(module: Any, mesh: DeviceMesh, dim: int, input: Tensor) -> Tensor:
    dim %= input.dim()
    bias = None if module.bias is None else _summed(module.bias, mesh)
    out = watch(input, nn.functional.linear(local(input, Shard(dim)), _summed(module.weight, mesh), bias))
    return distributed(out, mesh, dim, input.shape[dim]) if isinstance(input, DTensor) else out


def _summed(parameter: Tensor, mesh: DeviceMesh) -> Tensor:
    return sum_gradient(local(parameter), mesh.get_group())


def _sequence_dim(argument: str, layout: Placement | None) -> int:
    if layout is not None and not (isinstance(layout, Shard) and layout.dim != -1):
        raise Mc2ValueError(
            f"{argument} must shard the sequence, as Shard(0) or Shard(1) does, not {layout!r}. "
            "For other layouts use PyTorch's own style."
        )
    if layout is None:
        warn_once(_DEFAULT_LAYOUT)  # on a replicated input, a weight's gradient would count every token W times
    return 0 if layout is None else layout.dim


def weight_for(x: Tensor, module: Any) -> Tensor:
    weight = local(module.weight)
    if x.shape[-1] != weight.shape[1]:
        raise Mc2ValueError(
            f"this rank's part of {module} takes {weight.shape[1]} features, and got {x.shape[-1]}. " + _DEFAULT_LAYOUT
        )
    return weight


def _require_sequence(x: Tensor, dim: int) -> None:
    if not -x.dim() <= dim < x.dim() - 1:
        raise Mc2ValueError(
            f"the style's layout must shard the sequence, but Shard({dim}) is not a dimension before the "
            f"features of an input of shape {tuple(x.shape)}."
        )

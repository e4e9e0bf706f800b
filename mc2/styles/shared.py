"""The column style for projections that read one input."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from mc2.autograd.joint import column_linears
from mc2.core.errors import Mc2ValueError
from mc2.ops.operands import parallel_context
from mc2.styles.linears import ColwiseParallel, weight_for
from mc2.styles.modules import linears_of
from mc2.styles.tensors import distributed, local, watch, without_zero_gradient

# From torch 2.8. Before it, a checkpoint between the parent and a projection raises CheckpointError.
_saved_tensor_hooks = partial(getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None), False)


class SharedColwiseParallel(ColwiseParallel):
    """``ColwiseParallel`` for each named child of a module, with one gather for all and one scatter in backward.

    Within a call of the module, the first projection computes the others' outputs too. Each takes its own only if
    it is given the same input, unchanged, and otherwise gathers again.
    """

    def __init__(self, *names: str, input_layouts: Placement | None = None, use_local_output: bool = True) -> None:
        super().__init__(input_layouts=input_layouts, use_local_output=use_local_output)
        self._names = names

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        children = [module.get_submodule(name) for name in self._names]
        linears = [linears_of(child, device_mesh, 0)[0] for child in children]
        if len(set(linears)) < len(linears) or len({(each.in_features, each.weight.dtype) for each in linears}) != 1:
            raise Mc2ValueError(
                "SharedColwiseParallel takes the names of different linears with one input width and dtype, "
                f"such as 'q_proj', 'k_proj', 'v_proj'. It got {dict(zip(self._names, linears, strict=True))}."
            )
        for child in children:
            super()._apply(child, device_mesh)
        _store_side_by_side(linears, device_mesh)
        group = _Projections(self, linears, device_mesh)
        module.forward = partial(group.call_parent, module.forward)
        for linear in linears:
            linear.forward = partial(group.project, linear)  # type: ignore[method-assign]
        return module


class _Early(NamedTuple):
    """An output that was computed before its projection was called, and what it was computed from."""

    out: Tensor
    input: Tensor
    weight: Tensor
    state: tuple[object, ...]

    def is_valid_for(self, input: Tensor, weight: Tensor) -> bool:
        return self.input is input and self.weight is weight and self.state == _state(input, weight)


class _Projections:
    """What the projections share during one call of their parent. Nothing is kept from one call to the next."""

    def __init__(self, style: ColwiseParallel, linears: list[nn.Linear], mesh: DeviceMesh) -> None:
        self._style, self._linears, self._mesh = style, linears, mesh
        self._uncalled: dict[Any, _Early | None] = {}
        self._hooks = None

    def call_parent(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return forward(*args, **kwargs)
        self._uncalled, self._hooks = dict.fromkeys(self._linears), _saved_tensor_hooks()
        try:
            return forward(*args, **kwargs)
        finally:
            self._uncalled, self._hooks = {}, None

    def project(self, linear: Any, input: Tensor) -> Tensor:
        # Neither a graph nor inference mode shows a change in place. And a checkpoint inside the parent, which has
        # hooks of its own, is recomputed without the parent, and must save the same tensors both times.
        if (
            is_compiling()
            or torch.is_inference_mode_enabled()
            or linear not in self._uncalled
            or _saved_tensor_hooks() != self._hooks
        ):
            return self._style._forward(linear, self._mesh, input)
        early = self._uncalled.pop(linear)
        out = early.out if early and early.is_valid_for(input, linear.weight) else self._project_all(linear, input)
        if linear.bias is not None:
            out = out.add_(local(linear.bias))
        return self._style._output(out, self._mesh)

    def _project_all(self, linear: nn.Linear, input: Tensor) -> Tensor:
        # A projection that FSDP2 wraps by itself has no whole weight until it is called.
        linears = [
            each
            for each in self._linears
            if each is linear or (each in self._uncalled and _mesh_of(each.weight) == _mesh_of(linear.weight))
        ]
        x, sizes = self._style._own_tokens(input, self._mesh)
        weights = [without_zero_gradient(weight_for(x, each)) for each in linears]
        outputs = column_linears(x, weights, parallel_context(self._mesh, sizes), self._style._dim)
        watch(input, max(outputs, key=lambda out: out.requires_grad))  # those that have a graph share one node
        for each, out in zip(linears, outputs, strict=True):
            if each is not linear:
                self._uncalled[each] = _Early(out, input, each.weight, _state(input, each.weight))
        return outputs[linears.index(linear)]


def _state(input: Tensor, weight: Tensor) -> tuple[object, ...]:
    """All that could make the same two tensors give another output, or another graph."""
    device_type = input.device.type
    tensors = [input, weight, *(each._local_tensor for each in (input, weight) if isinstance(each, DTensor))]
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        *((each.is_inference() or each._version, each.requires_grad) for each in tensors),
    )


def _mesh_of(weight: Tensor) -> DeviceMesh | None:
    return weight.device_mesh if isinstance(weight, DTensor) else None


@torch.no_grad()
def _store_side_by_side(linears: list[nn.Linear], mesh: DeviceMesh) -> None:
    """So that one matmul can read all the weights without a copy."""
    shards = [local(linear.weight) for linear in linears]
    for linear, shard in zip(linears, torch.cat(shards).split([*map(len, shards)]), strict=True):
        # .data, so that a change to one weight does not count as a change to the others.
        weight = distributed(shard.data, mesh, 0, linear.out_features)
        linear.weight = nn.Parameter(weight, linear.weight.requires_grad)

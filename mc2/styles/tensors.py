"""Between DTensors and this rank's part of them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard


def local(tensor: Tensor, placement: Placement | None = None) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    if placement is not None and tensor.placements != (placement,):
        return tensor.redistribute(placements=[placement]).to_local()
    return tensor.to_local()


def without_zero_gradient(part: Tensor) -> Tensor:
    """For the result of ``to_local``, whose backward in older torch turns "no gradient" into zeros."""
    if part.grad_fn is not None:
        part.grad_fn.register_hook(lambda found, given: (None,) * len(found) if given[0] is None else None)
    return part


def watch(input: Tensor, out: Tensor) -> Tensor:
    """``out``, whose backward fails as usual if it saved the local part of ``input`` and that has since changed.

    A change in place to a DTensor does not raise the version of its local tensor, so autograd would miss it.
    """
    if is_compiling() or not isinstance(input, DTensor) or out.grad_fn is None or input.is_inference():
        return out
    # These two share the version counters and hold no memory.
    outer: Any = input.detach()
    inner, version = input._local_tensor.detach(), input._version
    inner.data = outer._local_tensor = inner.new_empty(0)
    out.grad_fn.register_prehook(lambda _: None if outer._version == version else increment_version(inner))
    return out


def distributed(part: Tensor, mesh: DeviceMesh, dim: int, length: int) -> DTensor:
    shape = torch.Size((*part.shape[:dim], length, *part.shape[dim + 1 :]))
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, [Shard(dim)], run_check=False, shape=shape, stride=stride)


def chunk_sizes(length: int, mesh: DeviceMesh) -> list[int] | None:
    """The lengths that ``torch.chunk`` gives each rank, or None if they are equal."""
    if length % mesh.size() == 0:
        return None
    full = -(-length // mesh.size())
    return [max(0, min(full, length - rank * full)) for rank in range(mesh.size())]

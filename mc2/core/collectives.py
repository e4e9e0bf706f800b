"""Plain collectives, under names that hold from torch 2.6 on."""

import json
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

# torch 2.13 deprecates the older names. They are looked up at each call, because torch_npu replaces some.
_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


def movable(tensor: Tensor) -> Tensor:
    """A view for a transfer or a copy that does no sums. Few collective libraries move fp8, nor does an NPU's cat."""
    return tensor.view(torch.int8) if tensor.itemsize == 1 else tensor


def all_gather(out: Tensor, shard: Tensor, group: ProcessGroup | None, async_op: bool = False) -> Any:
    return getattr(dist, _GATHER)(out, shard, group=group, async_op=async_op)


def reduce_scatter(out: Tensor, partial: Tensor, group: ProcessGroup, async_op: bool = False) -> Any:
    return getattr(dist, _SCATTER)(out, partial, group=group, async_op=async_op)


def share(value: Any, group: ProcessGroup | None, device: torch.device) -> list[Any]:
    """Every rank's small JSON value, in rank order. Unlike ``all_gather_object`` it unpickles nothing."""
    world = dist.get_world_size(group)
    text = json.dumps(value).encode()
    longest = torch.tensor([len(text)], dtype=torch.int32, device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    mine = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.int8).to(device)
    everyone = mine.new_empty(world * len(mine))
    all_gather(everyone, mine, group)
    return [json.loads(row.numpy().tobytes()) for row in everyone.cpu().view(world, -1)]


def broadcast_bytes(payload: bytes, source: int, device: torch.device) -> bytes:
    """The payload of the global rank ``source``, on every rank."""
    size = share(len(payload), None, device)[source]
    buffer = torch.frombuffer(bytearray(payload.ljust(size)), dtype=torch.int8).to(device)
    dist.broadcast(buffer, source)
    return buffer.cpu().numpy().tobytes()

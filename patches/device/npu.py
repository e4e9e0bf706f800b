"""Megatron on an NPU without MindSpeed: torch_npu's own adaptation, and the gaps that it leaves."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import wrapt

from mc2.core import collectives, devices
from mc2.core.patching import Feature

# torch_npu answers None, which Megatron compares with numbers. An A100's turns on nothing that is for newer GPUs.
_CAPABILITY = (8, 0)
_REDUCTIONS = (
    (dist.ReduceOp.SUM, torch.sum),
    (dist.ReduceOp.AVG, torch.mean),
    (dist.ReduceOp.MIN, torch.amin),
    (dist.ReduceOp.MAX, torch.amax),
)
FEATURE = Feature("Megatron on an NPU without MindSpeed")


def apply() -> None:
    importlib.import_module("torch_npu.contrib.transfer_to_npu")
    FEATURE.apply()


class _WithCapability(wrapt.ObjectProxy):  # type: ignore[type-arg]
    major, minor = _CAPABILITY


@FEATURE.wraps("torch.cuda:get_device_capability", "Megatron needs a number")
def _capability(stock: Callable[..., Any], device: Any = None) -> Any:
    return stock(device) or _CAPABILITY


@FEATURE.wraps("torch.cuda:get_device_properties", "Megatron needs a number")
def _properties(stock: Callable[..., Any], device: Any = None) -> Any:
    return _WithCapability(stock(device))


@FEATURE.wraps("torch.distributed:all_reduce", "HCCL cannot reduce float64")
def _all_reduce(
    stock: Callable[..., Any],
    tensor: torch.Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    """HCCL moves float64 but cannot reduce it, and float32 would round Megatron's start time to 128 s."""
    if tensor.dtype == torch.float64 and tensor.device.type == "npu" and dist.get_rank(group) >= 0:
        for known, reduce in _REDUCTIONS:
            if op == known:
                everyone = tensor.new_empty(dist.get_world_size(group) * tensor.numel())
                (work := collectives.all_gather(everyone, tensor.detach().flatten(), group, async_op=True)).wait()
                tensor.detach().copy_(reduce(everyone.cpu().view(-1, *tensor.shape), 0))
                return work if async_op else None
    return stock(tensor, op, group, async_op)


@FEATURE.wraps("megatron.training.dist_signal_handler:get_device", "it does not know HCCL")
def _signal_device(stock: Any, local_rank: int | None = None) -> torch.device:
    return devices.transfer_device()

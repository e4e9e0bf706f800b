"""Megatron on an NPU without MindSpeed: torch_npu's own adaptation, and the gaps that it leaves."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import wrapt

from mc2.core import collectives, devices, patch_state

# torch_npu answers None, which Megatron compares with numbers. An A100's turns on nothing that is for newer GPUs.
_CAPABILITY = (8, 0)
_REDUCTIONS = (
    (dist.ReduceOp.SUM, torch.sum),
    (dist.ReduceOp.AVG, torch.mean),
    (dist.ReduceOp.MIN, torch.amin),
    (dist.ReduceOp.MAX, torch.amax),
)


def apply() -> None:
    if not patch_state.first_time("npu"):
        return
    importlib.import_module("torch_npu.contrib.transfer_to_npu")
    capability, properties = torch.cuda.get_device_capability, torch.cuda.get_device_properties
    vars(torch.cuda).update(
        get_device_capability=lambda device=None: capability(device) or _CAPABILITY,
        get_device_properties=lambda device=None: _WithCapability(properties(device)),
    )
    vars(torch.cuda.nvtx).update(range_push=lambda message: None, range_pop=lambda: None)  # they raise without CUDA
    dist.all_reduce = _with_float64(dist.all_reduce)
    wrapt.register_post_import_hook(_patch_signal_handler, "megatron.training.dist_signal_handler")


class _WithCapability(wrapt.ObjectProxy):  # type: ignore[type-arg]
    major, minor = _CAPABILITY


def _with_float64(all_reduce: Callable[..., Any]) -> Callable[..., Any]:
    """HCCL moves float64 but cannot reduce it, and float32 would round Megatron's start time to 128 s."""

    @functools.wraps(all_reduce)
    def call(tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
        if tensor.dtype == torch.float64 and tensor.device.type == "npu" and dist.get_rank(group) >= 0:
            for known, reduce in _REDUCTIONS:
                if op == known:
                    everyone = tensor.new_empty(dist.get_world_size(group) * tensor.numel())
                    (work := collectives.all_gather(everyone, tensor.detach().flatten(), group, async_op=True)).wait()
                    tensor.detach().copy_(reduce(everyone.cpu().view(-1, *tensor.shape), 0))
                    return work if async_op else None
        return all_reduce(tensor, op, group, async_op)

    return call


def _patch_signal_handler(module: ModuleType) -> None:
    vars(module)["get_device"] = lambda local_rank=None: devices.transfer_device()  # Megatron's knows no "hccl"

"""The plain collective and one matmul. It takes every call, and overlaps nothing."""

import torch.distributed as dist
from torch import Tensor

from mc2.backends import padding
from mc2.backends.pieces import multiply
from mc2.core import collectives
from mc2.core.call import BackendPlan, Meanwhile, SharedCall


def refusal(call: SharedCall) -> None:
    return None


def all_gather(call: SharedCall, x: Tensor) -> Tensor:
    gathered = x.new_empty(len(call.shards) * max(call.shards), x.shape[1])
    if gathered.numel():
        collectives.all_gather(gathered, padding.pad(x, call), call.group)
    return padding.squeeze(gathered, call)


def reduce_scatter(call: SharedCall, partial: Tensor) -> Tensor:
    out = partial.new_empty(max(call.shards), partial.shape[1])
    if partial.numel():
        collectives.reduce_scatter(out, padding.spread(partial, call), call.group)
    return padding.trim(out, call)


def all_reduce(call: SharedCall, partial: Tensor) -> Tensor:
    if partial.numel():
        dist.all_reduce(partial, group=call.group)
    return partial


def all_gather_matmul(call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor | None]:
    gathered = all_gather(call, x)
    return multiply(gathered, w), gathered if call.keep_gathered else None


def matmul_reduce_scatter(call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor, meanwhile: Meanwhile) -> Tensor:
    out = reduce_scatter(call, multiply(x, w))
    if meanwhile:
        meanwhile()
    return out


def matmul_all_reduce(call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor) -> Tensor:
    return all_reduce(call, multiply(x, w))

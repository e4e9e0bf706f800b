"""The plain collective and one matmul. It takes every call, and overlaps nothing."""

import torch
from torch import Tensor

from mc2 import collectives
from mc2.call import Call, Meanwhile, Plan


def refusal(call: Call) -> None:
    return None


def all_gather(call: Call, x: Tensor) -> Tensor:
    gathered = x.new_empty(call.rows, x.shape[1])
    if gathered.numel():
        collectives.all_gather(gathered, x, call.group)
    return gathered


def reduce_scatter(call: Call, partial: Tensor) -> Tensor:
    out = partial.new_empty(call.shards[call.group.rank()], partial.shape[1])
    if partial.numel():
        collectives.reduce_scatter(out, partial, call.group)
    return out


def all_gather_matmul(call: Call, plan: Plan, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor | None]:
    gathered = all_gather(call, x)
    return torch.mm(gathered, w, out=x.new_empty(call.rows, call.n)), gathered if call.keep_gathered else None


def matmul_reduce_scatter(call: Call, plan: Plan, x: Tensor, w: Tensor, meanwhile: Meanwhile) -> Tensor:
    out = reduce_scatter(call, torch.mm(x, w, out=x.new_empty(call.rows, call.n)))
    if meanwhile:
        meanwhile()
    return out

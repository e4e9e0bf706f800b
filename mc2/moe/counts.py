"""What the ranks of an MoE layer tell each other before any row travels. It is the layer's one wait for the device."""

import os
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mc2.backends.ascend import limits
from mc2.core import devices
from mc2.core.call import GATHER, NO_COMPUTE, ParallelContext, SharedCall
from mc2.moe.experts import Experts
from mc2.ops import dispatch


class Needs(NamedTuple):
    """Which gradients are needed."""

    input: bool
    probs: bool
    first_linears: bool
    the_rest: bool


class Facts(NamedTuple):
    """What may differ between the ranks, and decides which transfers they all must join, and in which order."""

    needs: Needs
    has_addons: bool
    has_one_queue: bool  # where no kernel starts before an earlier one has
    runs_one_communicator: bool  # where two at once could hang


class Shared(NamedTuple):
    table: np.ndarray  # as stages.py describes it
    anyone: Facts  # each is true if it is on any rank
    needs_differ: bool


def has_one_queue(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"


def facts_of(x: Tensor, probs: Tensor, experts: Experts) -> Facts:
    wanted = (x.requires_grad, probs.requires_grad, *experts.trains())
    return Facts(
        Needs(*(need and torch.is_grad_enabled() for need in wanted)),
        experts.has_addons(),
        has_one_queue(x.device),
        devices.is_npu(x.device) and limits.one_communicator_mode() is not None,
    )


def share(routing_map: Tensor, facts: Facts, everyone: ParallelContext, world: int) -> Shared:
    """``world`` is the expert-parallel size."""
    group, flags, needs = everyone.group, (*facts.needs, *facts[1:]), len(facts.needs)
    # As one number, because a list would need a copy to the device. An NPU would pad int64 on its slow AI CPU.
    packed = sum(flag << i for i, flag in enumerate(flags))
    mine = torch.nn.functional.pad(routing_map.sum(0, dtype=torch.int32), (0, 1), value=packed)
    call = SharedCall(GATHER, (1,) * group.size(), len(mine), len(mine), mine.dtype, mine.device, group, NO_COMPUTE)
    with dispatch.moving(call, everyone._replace(layer="expert_counts"), mine[None]) as wait:
        gathered = wait()
    counts = gathered.cpu().numpy().astype(np.int64).reshape(world, group.size() // world, -1).swapaxes(0, 1)
    words = set(counts[..., -1].ravel().tolist())
    anyone = [any(word >> i & 1 for word in words) for i in range(len(flags))]
    return Shared(
        counts[..., :-1].reshape(len(counts), world, world, -1),
        Facts(Needs(*anyone[:needs]), *anyone[needs:]),
        len({word % 2**needs for word in words}) > 1,
    )

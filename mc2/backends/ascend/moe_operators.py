"""torch_npu's operators for an MoE: the limits of all, and the calls of the two that fuse an all-to-all."""

import socket
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mc2.backends.ascend.limits import A2, A3, HALF_DTYPES, hccl_backend, soc_family, vendor
from mc2.backends.pieces import joined
from mc2.core import collectives, devices
from mc2.core.call import DISPATCH, SharedCall, dtype_name

# Later releases of CANN take more, but their source does not say from which version. So all get the limits of 8.2.
_GROUP_SIZES = (8, 16, 32, 64)
_LEAST_BYTES, _MOST_BYTES = 2 * 2**20, 100 * 2**20
_MOST_LOCAL, _MOST_EXPERTS, _MOST_FEATURES, _MOST_ROWS = 32, 256, 65535, 52_428_799

_SORTED_DTYPES, _MOST_SORTED, _MOST_SORTED_TOP_K = (*HALF_DTYPES, torch.float32), 16_777_214, 511

_machines: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


class Form(NamedTuple):
    """What the limits need to know of a layer. It is the same on every rank."""

    top_k: int
    widths: tuple[int, ...]  # an expert's, before and after its activation
    obstacle: str | None = None  # why the operators cannot run its experts


def all_to_all_blocks(call: SharedCall) -> bool:
    """Whether starting an uneven all-to-all waits for those before it. A group's first call is a collective.

    Beyond one mesh of Atlas A2, HCCL first gathers every rank's counts to the CPU, on the transfers' own stream.
    """
    if call.group.size() == 1 or not devices.is_npu(call.device) or soc_family() is not A2:
        return False
    if call.group not in _machines:
        _machines[call.group] = len(set(collectives.share(socket.gethostname(), call.group, call.device)))
    return _machines[call.group] > 1 or call.group.size() > max(A2.group_sizes)


def refusal(call: SharedCall, table: np.ndarray, form: Form) -> str | None:
    """``table`` holds the rows by source, destination and local expert."""
    (world, _, local), widths = table.shape, (call.k, *form.widths)
    if soc_family() is not A3:
        return "the MoE operators are documented only for Atlas A3"
    if not hasattr(vendor(), "npu_alltoallv_gmm"):
        return "this torch_npu has no MoE operators; they came with release 7.1.0"
    if call.dtype not in HALF_DTYPES:
        return f"the MoE operators take float16 or bfloat16, not {dtype_name(call.dtype)}"
    if world not in _GROUP_SIZES:
        return f"the MoE operators take a group size in {_GROUP_SIZES}, not {world}"
    if local > _MOST_LOCAL or world * local > _MOST_EXPERTS:
        return f"the MoE operators take at most {_MOST_LOCAL} experts a rank, and {_MOST_EXPERTS} in all"
    if max(widths) > _MOST_FEATURES:
        return "the MoE operators take fewer than 65536 features"
    if not 2 <= form.top_k <= 8:
        return f"the MoE operators take a top-k from 2 to 8, not {form.top_k}"
    if form.obstacle:  # last, so that its advice is given only where following it would help
        return form.obstacle
    # A rank is its own peer too. Each operator counts by the width of its input, even if another width travels.
    pairs, size = table.sum(-1), call.dtype.itemsize
    if pairs.min() * min(widths) * size < _LEAST_BYTES or pairs.max() * max(widths) * size > _MOST_BYTES:
        return "the MoE operators need 2 to 100 MB between each pair of ranks"
    if max(pairs.sum(0).max(), pairs.sum(1).max()) > _MOST_ROWS:
        return "the MoE operators take under 52 million rows a rank"
    return None


def sorting_refusal(x: Tensor, probs: Tensor, top_k: int, rows: int) -> str | None:
    """For ``npu_moe_token_permute_with_routing_map``, its opposite and their gradients. ``rows`` is the sorted ones."""
    if soc_family() is None:
        return "the sorting operators need Atlas A2 or later"
    for dtype in (x.dtype, probs.dtype):
        if dtype not in _SORTED_DTYPES:
            return f"the sorting operators take float16, bfloat16 or float32, not {dtype_name(dtype)}"
    if top_k > _MOST_SORTED_TOP_K or max(probs.shape) > _MOST_SORTED:
        return "the sorting operators take a top-k below 512, and under 16,777,215 tokens and experts"
    if rows != len(x) * top_k:
        return "the sorting operators need every token to go to top-k experts"
    return None


def run(
    call: SharedCall, table: np.ndarray, x: Tensor, matrices: Sequence[Tensor], keep: bool
) -> tuple[Tensor, Tensor | None]:
    """The product and, if asked to ``keep`` them, the rows that were multiplied. Backward transposes the matrices."""
    rank, world = call.group.rank(), call.group.size()
    routed, arriving = table[rank].ravel().tolist(), table[:, rank].ravel().tolist()
    weights = joined(matrices).view(len(matrices), *matrices[0].shape)
    shared = (x, weights, hccl_backend(call.group).get_hccl_comm_name(dist.get_rank()), world)
    if call.op == DISPATCH:
        out, _, rows = vendor().npu_alltoallv_gmm(
            *shared, routed, arriving, trans_gmm_weight=call.is_backward, permute_out_flag=keep
        )
        return out, rows
    return vendor().npu_gmm_alltoallv(*shared, arriving, routed, trans_gmm_weight=call.is_backward)[0], x

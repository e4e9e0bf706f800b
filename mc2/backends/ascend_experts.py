"""torch_npu's operators that fuse an MoE's all-to-all with its grouped matmul: their limits, and their calls."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mc2.backends.ascend_limits import A3, hccl_backend, soc_family, vendor
from mc2.core.call import DISPATCH, SharedCall, dtype_name

_GROUP_SIZES = (8, 16, 32, 64, 128)
_MOST_LOCAL, _MOST_EXPERTS, _MOST_FEATURES, _MOST_ROWS = 32, 256, 65535, 52_428_799
_LEAST_BYTES = 2 * 2**20


def refusal(call: SharedCall, table: np.ndarray, top_k: int) -> str | None:
    """``table`` holds the rows by source, destination and local expert. ``call.n`` is the experts' widest matrix."""
    world, _, local = table.shape
    if soc_family() is not A3:
        return "the MoE operators are documented only for Atlas A3"
    if not hasattr(vendor(), "npu_alltoallv_gmm"):
        return "this torch_npu has no MoE operators; they came with release 7.1.0"
    if call.dtype not in (torch.float16, torch.bfloat16):
        return f"the MoE operators take float16 or bfloat16, not {dtype_name(call.dtype)}"
    if world not in _GROUP_SIZES:
        return f"the MoE operators take a group size in {_GROUP_SIZES}, not {world}"
    if local > _MOST_LOCAL or world * local > _MOST_EXPERTS:
        return f"the MoE operators take at most {_MOST_LOCAL} experts a rank, and {_MOST_EXPERTS} in all"
    if max(call.k, call.n) > _MOST_FEATURES:
        return "the MoE operators take fewer than 65536 features"
    if not 2 <= top_k <= 8:
        return f"the MoE operators take a top-k from 2 to 8, not {top_k}"
    rows = np.concatenate([table.sum((1, 2)), table.sum((0, 2))])
    if rows.min() * call.k * call.dtype.itemsize < _LEAST_BYTES or rows.max() > _MOST_ROWS:
        return "the MoE operators need every rank to send and to receive 2 MB or more, in under 52 million rows"
    return None


def run(
    call: SharedCall, table: np.ndarray, x: Tensor, matrices: Sequence[Tensor], keep: bool
) -> tuple[Tensor, Tensor | None]:
    """The product and, if asked to ``keep`` them, the rows that were multiplied. Backward transposes the matrices."""
    rank, world = call.group.rank(), call.group.size()
    routed, arriving = table[rank].ravel().tolist(), table[:, rank].ravel().tolist()
    shared = (x, _stacked(matrices), hccl_backend(call.group).get_hccl_comm_name(dist.get_rank()), world)
    if call.op == DISPATCH:
        out, _, rows = vendor().npu_alltoallv_gmm(
            *shared, routed, arriving, trans_gmm_weight=call.is_backward, permute_out_flag=keep
        )
        return out, rows
    return vendor().npu_gmm_alltoallv(*shared, arriving, routed, trans_gmm_weight=call.is_backward)[0], x


def _stacked(matrices: Sequence[Tensor]) -> Tensor:
    """Copies nothing if they are the slices of one parameter."""
    first, size = matrices[0], matrices[0].numel()
    if all(
        m.is_contiguous() and m.untyped_storage() is first.untyped_storage() and m.storage_offset() == place
        for m, place in zip(matrices, range(first.storage_offset(), 2**63, size), strict=False)
    ):
        return first.as_strided((len(matrices), *first.shape), (size, first.shape[1], 1))
    return torch.stack([*matrices])

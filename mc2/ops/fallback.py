"""mc2 or stock? The one place that decides, for the linears, the embedding, the loss and an MoE."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2.core import state
from mc2.core.call import ALL_REDUCE, BackendPlan, SharedCall
from mc2.core.config import current_settings
from mc2.ops import checking, reporting

Result = TypeVar("Result")


class Refusal(NamedTuple):
    """Why mc2 does not fuse a layer's call, and what that leaves exposed."""

    reason: str
    layer: str
    group: ProcessGroup | None  # None if Megatron has no groups yet
    shape: tuple[int, int, int]  # rows over the whole group, k and n
    like: Tensor  # it has the dtype and the device
    forward: tuple[str | None, ...] = ()  # the exposed transfers
    backward: tuple[str | None, ...] = ()
    quantized: torch.dtype | None = None
    per_tensor: bool = False
    peers: ProcessGroup | None = None  # the ranks that a fused call would meet first, if they are not the group

    def record(self, plan: BackendPlan = reporting.STOCK) -> None:
        for op in self.forward or (None,):
            reporting.record(self.call(op), plan, self.reason, self.reason, self.layer)

    def call(self, op: str | None, backward: bool = False) -> SharedCall:
        (rows, k, n), world, group = self.shape, self.group.size() if self.group else 1, self.group
        shards = (rows,) * world if op == ALL_REDUCE else (rows,) + (0,) * (world - 1)
        k, n = (n, k) if backward else (k, n)
        facts: dict[str, Any] = {"quantized": self.quantized, "per_tensor": self.per_tensor, "is_backward": backward}
        return SharedCall(op or "", shards, k, n, self.like.dtype, self.like.device, group, **facts)  # type: ignore[arg-type]


def fuses(refusal: Refusal | str | None) -> bool:
    return not refusal and state.enabled


def overlaps(refusal: Refusal | str | None) -> bool:
    """The same, for a fusion whose only gain is overlap. ``--mc2-compare`` switches those, and leaves the others on."""
    return not refusal and state.overlaps


def fall_back(stock: Callable[[], Result], refusal: Refusal | None) -> Result:
    """Run the package's own code, and report why."""
    if refusal is None or not state.overlaps:
        return stock()
    _agree(refusal)
    refusal.record()
    result = stock()
    _record_backward(refusal, result[0] if isinstance(result, tuple) else result)
    return result


def _agree(refusal: Refusal) -> None:
    """Under ``--mc2-check``, meet any rank that fuses the call. The rows are left out, since they may differ."""
    peers = refusal.peers or refusal.group
    if any(refusal.forward) and peers is not None and peers.size() > 1:
        call = refusal.call(refusal.forward[0])._replace(group=peers, shards=(0,) * peers.size())
        checking.agree_if_due(call, current_settings(), is_fused=False)


def _record_backward(refusal: Refusal, out: Any) -> None:
    calls, (reason, layer, *_) = [refusal.call(op, backward=True) for op in refusal.backward if op], refusal

    def record(_: Any) -> None:
        for call in calls:
            reporting.record(call, reporting.STOCK, reason, reason, layer)

    if calls and getattr(out, "grad_fn", None) is not None:
        out.grad_fn.register_prehook(record)

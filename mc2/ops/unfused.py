"""Counting the calls that overlap nothing, so that the report is never better than the truth."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2.core.call import ALL_REDUCE, BackendPlan, SharedCall
from mc2.core.config import current_settings
from mc2.ops import checking, reporting

Result = TypeVar("Result")


class Unfused(NamedTuple):
    """A layer's call, as the report shows it."""

    layer: str
    group: ProcessGroup | None  # None if Megatron has no groups yet
    rows: int  # over the whole group
    k: int
    n: int
    like: Tensor  # it has the dtype and the device
    forward: Sequence[str] = ()  # the transfers that are exposed
    backward: Sequence[str] = ()
    quantized: torch.dtype | None = None
    per_tensor: bool = False

    def record(self, plan: BackendPlan, reason: str) -> None:
        for op in self.forward or ("",):
            reporting.record(self._call(op, False), plan, reason, reason, self.layer)

    def run(self, stock: Callable[[], Result], reason: str, peers: ProcessGroup | None = None) -> Result:
        """Run the package's own code. ``peers`` are the ranks that a fused call would meet first, if not the group."""
        peers = peers or (self.group if self.forward else None)
        if peers is not None and peers.size() > 1:  # without the rows, which may differ between the ranks
            call = self._call(self.forward[0], False)._replace(group=peers, shards=(0,) * peers.size())
            checking.agree_if_due(call, current_settings(), is_fused=False)
        self.record(reporting.STOCK, reason)
        result = stock()
        out: Any = result[0] if isinstance(result, tuple) else result
        if self.backward and getattr(out, "grad_fn", None) is not None:
            calls, layer = [self._call(op, True) for op in self.backward], self.layer

            def record_backward(_: Any) -> None:
                for call in calls:
                    reporting.record(call, reporting.STOCK, reason, reason, layer)

            out.grad_fn.register_prehook(record_backward)
        return result

    def _call(self, op: str, backward: bool) -> SharedCall:
        world, group = self.group.size() if self.group else 1, self.group
        shards = (self.rows,) * world if op == ALL_REDUCE else (self.rows,) + (0,) * (world - 1)
        k, n = (self.n, self.k) if backward else (self.k, self.n)
        facts: dict[str, Any] = {"quantized": self.quantized, "per_tensor": self.per_tensor, "is_backward": backward}
        return SharedCall(op, shards, k, n, self.like.dtype, self.like.device, group, **facts)  # type: ignore[arg-type]

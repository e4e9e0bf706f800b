"""mc2 or stock? The one place that decides, for the linears, the embedding, the loss and an MoE."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import ref

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2.core import places, ranges, state
from mc2.core.call import ALL_REDUCE, BackendPlan, SharedCall
from mc2.core.config import current_settings
from mc2.ops import checking, reporting

Result = TypeVar("Result")
_MOST_REMEMBERED = 1024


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
    full_name: str = ""
    hidden_backward: str | None = None  # a transfer that the package's own code overlaps

    def record(self, plan: BackendPlan = reporting.STOCK) -> None:
        for op in self.forward or (None,):
            reporting.record(self.call(op), plan, self.reason, self.reason, self.layer)

    def call(self, op: str | None, backward: bool = False) -> SharedCall:
        (rows, k, n), world, group = self.shape, self.group.size() if self.group else 1, self.group
        shards = (rows,) * world if op == ALL_REDUCE else (rows,) + (0,) * (world - 1)
        k, n = (n, k) if backward else (k, n)
        facts: dict[str, Any] = {"quantized": self.quantized, "per_tensor": self.per_tensor, "is_backward": backward}
        return SharedCall(op or "", shards, k, n, self.like.dtype, self.like.device, group, **facts)  # type: ignore[arg-type]


class _Pass:
    """What is noted of a pass through a layer that falls back. It holds neither a tensor nor a group."""

    def __init__(self, refusal: Refusal, backward: bool) -> None:
        ops = [op for op in refusal.backward if op] if backward else refusal.forward or (None,)
        reason, self._layer, self._rows = refusal.reason, refusal.layer, refusal.shape[0]
        calls = [refusal.call(op, backward)._replace(group=None) for op in ops]  # type: ignore[arg-type]
        self._lines = [((reporting.STOCK, reason, reason, self._layer, call.kind), call) for call in calls]
        first = refusal.call(ops[0] if ops else refusal.hidden_backward, backward)
        self._first = first._replace(group=None)  # type: ignore[arg-type]
        self.transfers = bool(first.op) and len(first.shards) > 1
        self._description = places.description(first, reporting.STOCK) if self.transfers else b""
        self.is_noted = self.transfers or bool(calls)

    def enter(self, name: str, *_: Any) -> None:
        """Its transfers count as one place, since mc2 does not see each start."""
        for key, call in self._lines:
            reporting.count(key, call, self._rows)
        if self.transfers:
            places.enter(name, self._description, self._rows)
            if ranges.observer is not None:
                ranges.observer.fell_back(self._first, self._layer)


_passes: dict[tuple[Any, ...], tuple[_Pass, _Pass]] = {}
_awaiting_transfer: ContextVar[list[Callable[..., None]] | None] = ContextVar("mc2 backward hooks", default=None)


def fuses(refusal: Refusal | str | None) -> bool:
    return not refusal and state.enabled


def overlaps(refusal: Refusal | str | None) -> bool:
    """The same, for a fusion whose only gain is overlap. ``--mc2-compare`` switches those, and leaves the others on."""
    return not refusal and state.overlaps


def fall_back(stock: Callable[[], Result], refusal: Refusal | None) -> Result:
    """Run the package's own code, and report why."""
    if refusal is None or not state.overlaps:
        return stock()
    if current_settings().check:
        _agree(refusal)
    reason, layer, group, shape, like, *transfers, _, full_name, hidden = refusal
    key = (reason, layer, group and ref(group), shape, like.dtype, hidden, *transfers)
    forward, backward = _passes.get(key) or _new_passes(key, refusal)
    forward.enter(name := full_name or layer)
    try:
        result = stock()
    except RuntimeError as error:
        if forward.transfers:
            places.failed(error)
        raise
    if backward.is_noted and (node := getattr(result[0] if isinstance(result, tuple) else result, "grad_fn", None)):
        if (awaiting := _awaiting_transfer.get()) is None:
            node.register_prehook(partial(backward.enter, name))
        else:
            awaiting.append(partial(backward.enter, name))
    return result


def _new_passes(key: tuple[Any, ...], refusal: Refusal) -> tuple[_Pass, _Pass]:
    if len(_passes) >= _MOST_REMEMBERED:
        _passes.clear()
    return _passes.setdefault(key, (_Pass(refusal, backward=False), _Pass(refusal, backward=True)))


def with_later_transfer(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a ``forward`` that makes its transfer after the matmul that falls back. Backward starts at that transfer."""
    hooks: list[Callable[..., None]] = []
    token = _awaiting_transfer.set(hooks)
    try:
        result = forward(*args, **kwargs)
    except RuntimeError as error:
        if hooks:
            places.failed(error)
        raise
    finally:
        _awaiting_transfer.reset(token)
    for hook in hooks:
        result[0].grad_fn.register_prehook(hook)
    return result


def _agree(refusal: Refusal) -> None:
    """Under ``--mc2-check``, meet any rank that fuses the call. The rows are left out, since they may differ."""
    peers = refusal.peers or refusal.group
    if any(refusal.forward) and peers is not None and peers.size() > 1:
        call = refusal.call(refusal.forward[0])._replace(group=peers, shards=(0,) * peers.size())
        places.approach(refusal.full_name or refusal.layer, call)
        checking.agree_if_due(call, current_settings(), is_fused=False)

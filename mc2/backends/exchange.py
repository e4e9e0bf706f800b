"""Point-to-point transfers in numbered rounds."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from mc2.core.call import SharedCall
from mc2.core.ranges import phase

Round = list[tuple[int, Tensor]]
"""Pairs of a peer's rank in the group and a contiguous tensor."""

# Keeps our messages apart from any that the caller has in flight on the same gloo group.
_TAG = 0x6D6332


def needs_batches(call: SharedCall) -> bool:
    """NCCL and HCCL run transfers in stream order, where a receive posted ahead of its rank's send deadlocks."""
    return call.device.type != "cpu"


class Exchange:
    """Every rank names all that it will receive, and then sends round by round, in order."""

    def __init__(self, call: SharedCall, incoming: list[Round]) -> None:
        self._group = call.group
        self._incoming = incoming
        self._batched = needs_batches(call)
        self._sends: list[Any] = []
        # Some releases of torch_npu protect only a batch's first tensor from the allocator.
        self._outgoing: list[Round] = []
        self._receives: list[list[Any]] = []
        if not self._batched:
            # gloo sends only once the peer has announced its receive, and announcements queue behind data.
            self._receives = [
                [dist.irecv(into, group=call.group, group_src=peer, tag=_TAG) for peer, into in round_ if into.numel()]
                for round_ in incoming
            ]

    def send(self, outgoing: Round) -> None:
        with phase("send"):
            if self._batched:
                self._send_batch(outgoing)
                return
            for peer, piece in outgoing:
                if piece.numel():
                    self._sends.append(dist.isend(piece, group=self._group, group_dst=peer, tag=_TAG))

    def _send_batch(self, outgoing: Round) -> None:
        self._outgoing.append(outgoing)
        batch = [
            dist.P2POp(op, tensor, dist.get_global_rank(self._group, peer), self._group, _TAG)
            for op, round_ in ((dist.irecv, self._incoming[len(self._receives)]), (dist.isend, outgoing))
            for peer, tensor in round_
            if tensor.numel()
        ]
        # A batch may come back as one handle, so its sends are awaited with its receives.
        self._receives.append(dist.batch_isend_irecv(batch) if batch else [])

    def receive(self, index: int) -> None:
        """Wait for one round to arrive."""
        _drain(self._receives[index])

    def finish(self) -> None:
        """Wait for everything, after which the buffers may be reused."""
        for works in (*self._receives, self._sends):
            _drain(works)


def _drain(works: list[Any]) -> None:
    # A second wait() on a gloo transfer would block, so each handle is dropped once it is done.
    while works:
        with phase("wait"):
            works.pop(0).wait()

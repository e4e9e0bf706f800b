"""A backend for torch.distributed that has no peers. It moves nothing, and writes down each transfer and each wait."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mc2.core.errors import Mc2RuntimeError
from mc2.estimate.events import Event, Kernel, Transfer, Wait, issued

_BACKEND = "mc2_estimate"


class _Work:
    def __init__(self, *on_arrival: Event) -> None:
        """For the transfer that has just been issued."""
        self._left = [Wait(len(issued) - 1), *on_arrival]

    def wait(self, timeout: object = None) -> bool:
        issued.extend(self._left)
        self._left = []
        return True


class Group(dist.ProcessGroup):
    """torch.distributed calls these methods, some by one name up to torch 2.12 and by another later."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._others, self._name = (size - 1) / size, ""
        self._batch: tuple[Transfer | None, dict[tuple[str, int], int]] = None, {}
        self._hccl = SimpleNamespace(
            get_hccl_comm_name=lambda rank: self._name, options=SimpleNamespace(_timeout=timeout)
        )

    def all_gather_single(self, out: Tensor, x: Tensor, options: Any = None) -> Any:
        return self._start("gather", out.nbytes * self._others)

    def allgather(self, outs: Any, xs: Any, options: Any = None) -> Any:
        whole = xs[0].nbytes * self.size()  # the libraries gather into one block, and copy it out
        return self._start("gather", whole * self._others, Kernel(2 * whole, is_copy=True))

    def reduce_scatter_single(self, out: Tensor, x: Tensor, options: Any = None) -> Any:
        return self._start("scatter", x.nbytes * self._others)

    def allreduce(self, xs: Any, options: Any = None) -> Any:  # type: ignore[override]
        return self._start("scatter", 2 * xs[0].nbytes * self._others)

    def all_to_all_single(self, out: Tensor, x: Tensor, received: Any, sent: Any, options: Any = None) -> Any:
        return self._start("all_to_all", max(self._of_peers(out, received), self._of_peers(x, sent)))

    def send(self, xs: Sequence[Tensor], peer: int, tag: int) -> Any:
        return self._add_to_batch("send", peer, xs[0].nbytes)

    def recv(self, outs: Sequence[Tensor], peer: int, tag: int) -> Any:
        return self._add_to_batch("recv", peer, outs[0].nbytes)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    @property
    def group_name(self) -> Any:
        return self._name

    def _set_group_name(self, name: str) -> None:
        self._name = name  # torch would keep it in a backend, and this group has none

    def _get_backend(self, device: Any) -> Any:
        """What mc2 asks of HCCL's backend."""
        return self._hccl

    def _start(self, collective: str, moved: float, *on_arrival: Event) -> _Work:
        issued.append(Transfer(collective, moved, self._name))
        return _Work(*on_arrival)

    def _of_peers(self, rows: Tensor, counts: Sequence[int]) -> float:
        return rows.nbytes * (1 - counts[self.rank()] / len(rows) if counts and len(rows) else self._others)

    def _add_to_batch(self, direction: str, peer: int, size: int) -> _Work:
        """Sends and receives in a row are one transfer, until one repeats. It lasts as long as its busiest link."""
        so_far, messages = self._batch
        if issued and issued[-1] is so_far and (direction, peer) not in messages:
            issued.pop()
        else:
            messages = {}
        messages[direction, peer] = size
        both_ways: Counter[int] = Counter()
        for (_, other), each in messages.items():
            both_ways[other] += each
        # A switch gives one peer the whole link, and a mesh does not. This takes the mesh.
        issued.append(batch := Transfer("all_to_all", max(both_ways.values()) / 2 * (self.size() - 1), self._name))
        self._batch = batch, messages
        return _Work()


@contextmanager
def without_peers(ranks: int) -> Iterator[None]:
    """This process is a rank in the middle of ``ranks``."""
    if dist.is_initialized():
        raise Mc2RuntimeError("an estimate plays a rank itself, and this process is one already. Use another process.")
    if _BACKEND not in dist.Backend.backend_list:
        dist.Backend.register_backend(_BACKEND, Group, devices="cpu")
    dist.init_process_group(_BACKEND, rank=ranks // 2, world_size=ranks, store=dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()

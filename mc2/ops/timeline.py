"""The times of a profile's calls, waits and steps. On an accelerator they are events, which are read later."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import record_function

from mc2.core import devices, ranges
from mc2.core.call import ALL_REDUCE, COMBINE, DISPATCH, GATHER, BackendPlan, SharedCall
from mc2.ops.reporting import STOCK

# Reading an event has torch_npu's host empty its queue of tasks, so that is left until the step has ended.
# Only past this many intervals, which a usual step does not reach, are the finished ones read at once.
_MOST_UNREAD = 32768


@dataclass
class Line:
    """The calls of one kind. Their row counts may differ."""

    call: SharedCall
    fewest: int
    most: int
    calls: int = 0
    rows: int = 0
    expert_rows: Sequence[int] = ()
    bytes_sent: int = 0
    ms: float = 0.0  # without the calls that ran inside these
    waiting_ms: float = 0.0

    def add(self, other: "Line") -> None:
        self.fewest, self.most = min(self.fewest, other.fewest), max(self.most, other.most)
        self.expert_rows = _added(self.expert_rows, other.expert_rows)
        for name in ("calls", "rows", "bytes_sent", "ms", "waiting_ms"):
            setattr(self, name, getattr(self, name) + getattr(other, name))


@dataclass
class Sheet:
    """The lines of some steps, or of a block, by layer, plan and kind."""

    lines: dict[tuple[str, BackendPlan, tuple[Any, ...]], Line] = field(default_factory=dict)
    steps: int = 0
    ms: float = 0.0

    def add(self, other: "Sheet") -> None:
        for key, line in other.lines.items():
            self.lines.setdefault(key, Line(line.call, line.fewest, line.most)).add(line)


class Timeline:
    """A ``ranges.Observer``. Only ``finish`` waits for the device."""

    def __init__(self) -> None:
        self._device = devices.transfer_device() if dist.is_initialized() else torch.device("cpu")
        self._unread: deque[tuple[Any, Any, Callable[[float], None]]] = deque()
        self._threads = threading.local()
        self._in_steps, self._between_steps = Sheet(), Sheet()
        self._sheet = self._between_steps
        self._block = self._step = self._device, now(self._device)

    @contextmanager
    def call(self, call: SharedCall, plan: BackendPlan, layer: str, is_new: bool) -> Iterator[None]:
        line, outer, self._device = self._line(call, plan, layer, is_new), self._running, call.device
        name = f"mc2.{call.describe()}{', backward' * call.is_backward} [{plan}]"
        self._threads.line = line
        try:
            with record_function(name), self._timed(call.device, partial(_add_call, line, outer)):
                yield
        finally:
            self._threads.line = outer

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        with record_function("mc2." + name):
            if name == ranges.WAIT and (line := self._running):  # a check or tuning also waits, outside any call
                with self._timed(line.call.device, partial(_add_wait, line)):
                    yield
            else:
                yield

    def fell_back(self, call: SharedCall, layer: str) -> None:
        self._line(call, STOCK, layer, True)

    def note_experts(self, counts: Sequence[int]) -> None:
        if line := self._running:
            line.expert_rows = _added(line.expert_rows, counts)

    def begin_step(self) -> None:
        self._sheet, self._step = Sheet(), (self._device, now(self._device))

    def end_step(self) -> bool:
        """Whether its beginning was seen."""
        if self._sheet is self._between_steps:
            return False
        device, began = self._step
        self._unread.append((began, now(device), partial(self._add_step, self._sheet)))
        self._sheet = self._between_steps
        self._read_finished()
        return True

    def finish(self) -> Sheet:
        """The whole training steps or, if there was none, everything."""
        devices.synchronize(self._device)
        device, began = self._block
        self._unread.append((began, now(device), partial(setattr, self._between_steps, "ms")))
        while self._unread:
            self._unread[0][1].synchronize()
            self._read_oldest()
        if self._sheet is not self._between_steps:
            self._between_steps.add(self._sheet)
        return self._in_steps if self._in_steps.steps else self._between_steps

    @property
    def _running(self) -> Line | None:
        return getattr(self._threads, "line", None)

    def _line(self, call: SharedCall, plan: BackendPlan, layer: str, is_new: bool) -> Line:
        key, rows = (layer, plan, call.kind), call.rows
        if (line := self._sheet.lines.get(key)) is None:
            # Without the group, which a profile must not keep alive.
            line = self._sheet.lines[key] = Line(call._replace(group=None), rows, rows)  # type: ignore[arg-type]
        if is_new:
            sent = 0 if plan == STOCK else call.row_bytes * _rows_sent(call)
            line.add(Line(call, rows, rows, calls=1, rows=rows, bytes_sent=sent))
        return line

    @contextmanager
    def _timed(self, device: torch.device, take: Callable[[float], None]) -> Iterator[None]:
        start = now(device)
        yield
        self._unread.append((start, now(device), take))
        if len(self._unread) > _MOST_UNREAD:
            self._read_finished()

    def _read_finished(self) -> None:
        while self._unread and self._unread[0][1].query():
            self._read_oldest()

    def _read_oldest(self) -> None:
        start, end, take = self._unread.popleft()
        take(start.elapsed_time(end))

    def _add_step(self, step: Sheet, ms: float) -> None:
        """Intervals are read in order, so the step's own have been read."""
        self._in_steps.add(step)
        self._in_steps.steps += 1
        self._in_steps.ms += ms


def _add_call(line: Line, outer: Line | None, ms: float) -> None:
    line.ms += ms
    if outer is not None:
        outer.ms -= ms


def _add_wait(line: Line, ms: float) -> None:
    line.waiting_ms += ms


def _added(some: Sequence[int], others: Sequence[int]) -> list[int]:
    return [sum(pair) for pair in zip_longest(some, others, fillvalue=0)]


def _rows_sent(call: SharedCall) -> int:
    """By this rank, if the transport sends no more than it must."""
    own, world = call.shards[call.group.rank()], len(call.shards)
    if call.op in (DISPATCH, COMBINE):
        return own
    if call.op == ALL_REDUCE:
        return 2 * own * (world - 1) // world
    return own * (world - 1) if call.op == GATHER else call.rows - own


class _Instant:
    """The CPU's event."""

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_Instant") -> float:
        return (end._seconds - self._seconds) * 1e3


def now(device: torch.device) -> Any:
    """An event for the moment at which the device's current stream gets here."""
    if device.type == "cpu":
        return _Instant()
    event = torch.get_device_module(device.type).Event(enable_timing=True)
    event.record()
    return event

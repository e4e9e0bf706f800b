"""The order in which a rank starts transfers, multiplies and waits."""

import contextlib
from unittest import mock

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

_TRANSFERS = (
    *("all_to_all_single", "batch_isend_irecv", "all_reduce"),
    *("all_gather_single", "all_gather_into_tensor", "reduce_scatter_single", "reduce_scatter_tensor"),
)


class _Matmuls(TorchDispatchMode):
    def __init__(self, events, work, even_empty):
        super().__init__()
        self._events, self._work, self._even_empty = events, work, even_empty

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name().startswith(self._work) and (self._even_empty or (args[0].numel() and args[1].numel())):
            self._events.append("mm")
        return func(*args, **(kwargs or {}))


class _Awaited:
    def __init__(self, work, event, events):
        self._work, self._event, self._events = work, event, events

    def wait(self):
        if self._event not in self._events:  # a batch has several handles
            self._events.append(self._event)
        return self._work.wait()


@contextlib.contextmanager
def timeline(work=("aten::mm", "aten::addmm"), even_empty=True):
    """Yield a list of events: "mm" for a matmul or other ``work``, and "send3" and "wait3" for the fourth transfer."""
    events = []

    def traced(transfer):
        def call(*args, **kwargs):
            index = sum(event.startswith("send") for event in events)
            events.append(f"send{index}")
            works = transfer(*args, **kwargs)
            if works is None:
                events.append(f"wait{index}")
                return None
            if isinstance(works, list):
                return [_Awaited(work, f"wait{index}", events) for work in works]
            return _Awaited(works, f"wait{index}", events)

        return call

    replacements = {name: traced(getattr(dist, name)) for name in _TRANSFERS if hasattr(dist, name)}
    with mock.patch.multiple(dist, **replacements), _Matmuls(events, work, even_empty):
        yield events


def exposed(events):
    """The transfers with no matmul between their send and their wait."""
    count = sum(event.startswith("send") for event in events)
    return [i for i in range(count) if "mm" not in events[events.index(f"send{i}") : events.index(f"wait{i}")]]


def exposed_on_one_queue(events, groups=None):
    """The same where no kernel starts before an earlier one has, as after HCCL's AlltoAllV between machines too.

    A group's next transfer then holds later matmuls back until this one ends. ``groups`` has each transfer's.
    """
    sends = [index for index, event in enumerate(events) if event.startswith("send")]
    groups, found = groups or [None] * len(sends), []
    for number, send in enumerate(sends):
        later = [sends[i] for i in range(number + 1, len(sends)) if groups[i] == groups[number]]
        if "mm" not in events[send : min([events.index(f"wait{number}"), *later])]:
            found.append(number)
    return found

"""The tensor memory of one run."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _LiveTensors(TorchDispatchMode):
    """Counts each storage from the operator that makes it until it is freed. It cannot see gloo's own copies."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {id(storage) for storage in _storages((args, kwargs))}
        result = func(*args, **(kwargs or {}))
        for storage in _storages(result):
            if id(storage) not in given and id(storage) not in self.made:
                self.made[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.made.pop, id(storage))
        self.peak = max(self.peak, sum(list(self.made.values())))
        return result


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def measure_memory(run: Callable[[], object], device: torch.device) -> tuple[int, int]:
    """The most bytes that ``run`` holds at once, reusable buffers included, and those it saves for backward."""
    from megatron.core.parallel_state import get_global_memory_buffer

    get_global_memory_buffer().buffer.clear()
    saved: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        if device.type == "cpu":
            with _LiveTensors() as live:
                run()
            return live.peak, sum(saved.values())
        allocator = torch.get_device_module(device.type)
        allocator.reset_peak_memory_stats()
        before = allocator.memory_allocated()
        run()
        return allocator.max_memory_allocated() - before, sum(saved.values())

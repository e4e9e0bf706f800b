"""Staging memory that is reused from call to call.

A fresh CPU buffer costs a page fault for every 4 KiB that the transfer touches. An accelerator's allocator caches.
"""

import torch
from torch import Tensor

_idle: list[torch.UntypedStorage] = []


def borrow(like: Tensor, rows: int, columns: int) -> Tensor:
    if like.device.type != "cpu":
        return like.new_empty(rows, columns)
    size = rows * columns * like.element_size()
    storage = _idle.pop() if _idle else None
    if storage is None or storage.nbytes() < size:
        del storage
        storage = like.new_empty(size, dtype=torch.uint8).untyped_storage()
    # A new tensor over a bare storage, since one made under inference_mode could not be written outside it.
    return like.new_empty(0).set_(storage, 0, (rows, columns), (columns, 1))


def give_back(buffer: Tensor) -> None:
    """Call this only once no transfer can touch the buffer. After an error it is dropped instead."""
    if buffer.device.type == "cpu":
        _idle.append(buffer.untyped_storage())


def release() -> None:
    _idle.clear()

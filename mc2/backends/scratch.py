"""Staging memory that is reused from call to call.

A fresh CPU buffer costs a page fault for every 4 KiB that the transfer touches. An accelerator's allocator caches.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

_idle: list[torch.UntypedStorage] = []


@contextmanager
def blocks(like: Tensor, lengths: list[int], columns: int) -> Iterator[Sequence[Tensor]]:
    """Lend a matrix for each length. After an error the memory is dropped, since a transfer may still write to it."""
    if not like.is_cpu:
        yield like.new_empty(sum(lengths), columns).split_with_sizes(lengths)
        return
    size = sum(lengths) * columns * like.element_size()
    storage = _idle.pop() if _idle else None
    if storage is None or storage.nbytes() < size:
        del storage
        storage = like.new_empty(size, dtype=torch.uint8).untyped_storage()
    # A new tensor over a bare storage, since one made under inference_mode could not be written outside it.
    yield like.new_empty(0).set_(storage, 0, (sum(lengths), columns), (columns, 1)).split_with_sizes(lengths)
    _idle.append(storage)


def release() -> None:
    _idle.clear()

"""For ``mc2 estimate``: meta tensors, which have shapes and no memory, stand for those of a device that is not here.

mc2's own rules are told that they are on that device, so they decide as they would there.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from mc2.core.origin import caller
from mc2.core.patching import Feature, Patch, put

FEATURE = Feature("mc2 estimate")
_IS_META = vars(torch._C.TensorBase)["is_meta"]
_played: dict[str, Any] = {}


@functools.cache
def _device_of_type(device_type: str) -> str:
    """torch reads it as the name "meta", and mc2 reads its ``type``. It equals only itself."""
    identity = {name: vars(object)[name] for name in ("__eq__", "__ne__", "__hash__")}
    return type("Device", (str,), {"type": device_type, **identity})("meta")


@contextmanager
def playing(device_type: str, vendor: object) -> Iterator[None]:
    """``vendor`` answers for torch_npu."""
    _played.update(device=_device_of_type(device_type), is_meta=False, vendor=vendor)
    FEATURE.apply()
    try:
        yield
    finally:
        FEATURE.undo()
        _played.clear()


def _as_played(stock: Any) -> property:
    def read(tensor: torch.Tensor) -> Any:
        is_told = _IS_META.__get__(tensor) and caller().f_globals.get("__name__", "").startswith("mc2.")
        return _played[stock.__name__] if is_told else stock.__get__(tensor)

    return property(read)


@FEATURE.wraps("mc2.core.collectives:share", "the ranks that are not there vote as this one does")
def _share(stock: Callable[..., Any], value: Any, group: Any, device: Any) -> list[Any]:
    return [value] * dist.get_world_size(group)


@FEATURE.wraps("mc2.backends.ascend.limits:vendor", "the model answers for torch_npu", everywhere=True)
def _vendor(stock: Callable[..., Any]) -> Any:
    return _played["vendor"]


FEATURE.patches += [
    Patch("torch.cuda:current_device", put(lambda: "meta"), "Megatron allocates there"),
    *(Patch(f"torch:Tensor.{name}", _as_played, "mc2 sees the modelled device") for name in ("device", "is_meta")),
]

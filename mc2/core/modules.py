"""Running a package's own module with some of it replaced, for one call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn import Module


def copy_with(module: Any, **attributes: Any) -> Any:
    """A ``self`` for the module's own ``forward``. It shares the parameters, and a recomputation keeps it."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    return copy


@contextmanager
def with_forward(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if earlier is not None:
            vars(module)["forward"] = earlier


def call_as(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the module with another ``forward``. Its ``__call__`` and hooks run: DDP waits for the weights there."""
    with with_forward(module, forward):
        return module(*args, **kwargs)


def is_watched(module: Any) -> bool:
    """Whether other code expects to see the module's usual result, or has put a ``forward`` of its own on it."""
    own = vars(module)
    is_hooked = own["_forward_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    return bool(is_hooked or "forward" in own or type(module).__call__ is not Module.__call__)


class AsModule(Module):
    """A function in a module's place. Newer releases of Megatron call nothing else."""

    function: Any

    def __init__(self, function: Callable[..., Any]) -> None:
        vars(self)["function"] = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)
